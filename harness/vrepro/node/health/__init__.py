"""Whether a node is fit to run: `vrepro doctor`, and its quick form before each run."""
