"""Runs one scenario with several knobs varied, and counts the failures of each setting."""
