"""torch modules for users' own training loops: `growable.LSTM`, and the models that `growable.load` returns."""
