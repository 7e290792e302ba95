"""Embedded or existing Ray: submitting a run as a job, following it and collecting its evidence."""
