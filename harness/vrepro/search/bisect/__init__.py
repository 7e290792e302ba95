"""Finds the release or commit at which a scenario changed."""
