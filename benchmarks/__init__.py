"""Benchmarks. Run each alone on a quiet machine, as `python -m benchmarks.NAME`."""
