"""The GPU under torch and vLLM, on a host that has none. A function has the name of the one it replaces."""
