"""The trainer: its step, optimizers, schedule, guards, autopilot, races and ranks, for any `Task`."""
