"""Rows for vLLM's compiled ops, and for the few of its Triton kernels that torch stands in for."""
