"""vLLM's Triton attention kernels are slow to interpret, so most batches get a torch form in their place.

The kernel itself runs too: for the first small batch of each kind, and for those that a reference will judge,
up to a budget. Once it has differed from the torch form by more than rounding, its own result stands.
"""

import functools
import inspect
import math
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.patching import Function
from vrepro_backends.reference.protocol import is_tracing

from .. import steps
from ..device import graphs
from . import attention

_MOST_QUERIES, _MOST_KEYS = 256, 1024
_FEW_QUERIES = 16
_BUDGET = 1 << 29  # in keys times outputs; that takes about ten seconds
_ROUNDING = 0.1  # of the largest value; a kernel may round its queries and its scores to fp8


def _kind(arguments: dict[str, Any], queries: int) -> tuple[Any, ...]:
    """Decode or prefill, one sequence or several, with a context or without, and which options are on."""
    has_context = arguments.get("max_seq_len", 0) > arguments.get("max_query_len", 0)
    is_decode, sequences = arguments.get("max_query_len") == 1, len(arguments.get("seq_lens", ()))
    options = (getattr(value, "dtype", None) or bool(value) for value in arguments.values())
    return queries > 1, queries > _FEW_QUERIES, has_context, is_decode, sequences > 1, *options


def _most_keys(arguments: dict[str, Any], queries: int) -> float:
    lengths = arguments.get("b_seq_len", arguments.get("seq_lens", arguments.get("topk_length")))
    if (starts := arguments.get("ragged_indptr")) is not None:
        lengths = starts[: queries + 1].diff()
    return math.inf if lengths is None or not queries else int(lengths.max())


class _Kernel:
    def __init__(self, quick: Function, kernel: Function) -> None:
        self._quick, self._kernel = quick, kernel
        self._seen: set[tuple[Any, ...]] = set()
        self._differs, self._spent = False, 0.0

    def run(self, *args: Any, **kwargs: Any) -> None:
        known = inspect.signature(self._quick).parameters
        if not all(name in known or value is None or value is False for name, value in kwargs.items()):
            self._kernel(*args, **kwargs)  # The torch form lacks an option.
            return
        self._quick(*args, **kwargs)
        arguments = inspect.signature(self._kernel).bind(*args, **kwargs).arguments
        out = arguments.get("output", arguments.get("o"))
        if not steps.is_serving or out is None:
            return
        if len(out) > _MOST_QUERIES or (keys := _most_keys(arguments, len(out))) > _MOST_KEYS:
            events.unchecked("vLLM's Triton attention was not interpreted for long prompts: torch stood in.")
            return
        kind = _kind(arguments, len(out))
        if kind in self._seen and not (self._differs or (is_tracing() and self._spent < _BUDGET)):
            return
        self._spent += keys * out.numel() * is_tracing()
        self._seen.add(kind)
        quick = out.clone()
        self._kernel(*args, **kwargs)
        # Padding holds whatever it held.
        apart = (out.float() - quick).abs().nan_to_num(torch.inf).masked_fill(~quick.isfinite(), 0)
        self._differs |= bool(apart.max() > _ROUNDING * quick.nan_to_num(0, 0, 0).abs().max())
        if not (self._differs or is_tracing()):  # The same request then gives the same tokens every time.
            out.copy_(quick)


def _beside(quick: Function, kernel: Function) -> Function:
    run = _Kernel(quick, kernel).run
    return functools.wraps(kernel)(functools.partial(graphs.launch, run))


chunked_prefill_paged_decode = functools.partial(_beside, attention.chunked_prefill_paged_decode)
rocm_sparse_attn = functools.partial(_beside, attention.rocm_sparse_attn)
decode_attention_fwd = functools.partial(_beside, attention.decode_attention_fwd)
