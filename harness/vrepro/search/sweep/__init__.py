"""Runs many scenarios, and says what changed since the sweeps before."""
