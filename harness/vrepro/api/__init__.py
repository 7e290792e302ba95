"""The commands as typed functions that return records. `vrepro` itself exports them."""
