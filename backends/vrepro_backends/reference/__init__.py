"""Compares a running server with a reference on the same weights.

`traffic` sends the requests. On a described GPU the worker's `tracer` meanwhile writes a `trace` of each
layer's attention and MLP. The reference, transformers' `model` or vLLM's `plain` paths, runs the same tokens
and is made to `follow` that trace, and `compare` judges. Keep this
file free of imports: the server's processes load it too.
"""
