"""Searches choose runs and read their results. They share one driver and one journal."""
