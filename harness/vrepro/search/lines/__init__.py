"""Which lines a diff changes, and which of them a run executed."""
