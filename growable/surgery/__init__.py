"""Edits of a model's state, and the importance of its nodes."""
