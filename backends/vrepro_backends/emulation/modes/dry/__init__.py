"""A model at its real size, for its shapes alone: only indices are computed, and one process is one rank.

`model` makes a folder to serve from a `config.json`. `tensors` and `operations` give the worker a GPU whose
large tensors are never touched. `custom_ops` and `triton_kernels` skip the kernels, `collectives` and
`executor` stand for the other ranks, and `compilation` runs torch.compile's passes.
"""
