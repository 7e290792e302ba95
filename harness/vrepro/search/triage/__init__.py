"""From a stranger's report to the release or commit: reading it, reproducing it, searching, shrinking."""
