"""AITER in a dry run: a table of its names by default, or its own Python above the native layer (`real`)."""
