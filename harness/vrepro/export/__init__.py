"""A stored run becomes something to hand to others: a plain script, or a bug report."""
