"""What runs inside the job. It needs no Ray: `python -m vrepro.node ORDER` prints its evidence."""
