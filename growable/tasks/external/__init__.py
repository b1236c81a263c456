"""The parts of a `growable.Tracker` run that do not need the user's model."""

TASK_NAME = "tracked"
