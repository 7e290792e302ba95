"""What sweeps have found, and how tonight compares. History labels a failure, and never excuses it."""
