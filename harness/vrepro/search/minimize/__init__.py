"""Shrinks a scenario while the same failure still shows."""
