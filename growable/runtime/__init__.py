"""A run's single owner, `RunController`, with its snapshots, events, policy file, requests, status and locks."""
