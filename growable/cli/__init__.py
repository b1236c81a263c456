"""The `growable` command-line interface."""
