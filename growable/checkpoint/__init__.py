"""A run's snapshots: the zarr store, their metadata and the retention rules."""
