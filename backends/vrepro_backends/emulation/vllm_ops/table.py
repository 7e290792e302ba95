"""The tables of rows. A compiled op's module is its namespace in `torch.ops`."""

from ..rows import Table

OPS = Table("compiled_op")
# The manifest of patches says which of vLLM's kernels each of these replaces. A dry run skips those instead.
TRITON = Table("triton")
