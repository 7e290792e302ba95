"""A run of several servers or nodes. Each part is one server on one node, and the first runs the steps."""
