"""The job's tie to its client: its order, its lease, and the channel that evidence leaves by."""
