"""Task-independent discovery and reading of users' files, as text or as tables."""
