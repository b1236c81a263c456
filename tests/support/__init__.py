"""Test data, reference implementations and drivers."""
