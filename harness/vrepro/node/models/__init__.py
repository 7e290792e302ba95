"""The model that a run serves: fetched, generated or stood in for."""
