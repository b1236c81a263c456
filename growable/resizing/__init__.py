"""In-place edits of a user's own model that contains torch's recurrent modules or a `growable.LSTM`."""
