"""A regression-reproduction harness for vLLM on AMD GPUs. Never imports torch or vLLM."""

__version__ = "0.1.0"
