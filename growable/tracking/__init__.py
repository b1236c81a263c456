"""`growable.Tracker`: a watched policy, a history and rollback, for a training loop of the user's own."""
