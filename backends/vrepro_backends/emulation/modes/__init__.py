"""The three ways to emulate a GPU: `cpu` and `cuda` compute values, and `dry` computes only indices."""
