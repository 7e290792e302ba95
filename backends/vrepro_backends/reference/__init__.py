"""Compares a running server with transformers on the same weights.

`traffic` sends the requests. On a described GPU the worker meanwhile keeps a `trace` of each layer's
attention and MLP output. `model` runs transformers on the same tokens, and `compare` judges. Keep this
file free of imports: the server's processes load it too.
"""
