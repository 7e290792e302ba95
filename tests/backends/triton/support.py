"""Where the kernels run in this process, and inputs that several tests share."""

import pytest
import torch

from vrepro_backends.ops.triton.target import INTERPRETED

ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = "cuda" if ON_GPU else "cpu"
_GFX942 = ON_GPU and getattr(torch.cuda.get_device_properties(0), "gcnArchName", "").startswith("gfx942")
FP8 = torch.float8_e4m3fnuz if _GFX942 else torch.float8_e4m3fn
POISON = -77  # no index is this

runs_kernels = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="needs a GPU or TRITON_INTERPRET=1")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a real GPU: the interpreter cannot do this")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan if dtype.is_floating_point else POISON, dtype=dtype, device=DEVICE)


def assert_rows_close(actual, expected, tolerance, smallest_norm=0.0):
    """Each row on its own, so that one wrong row cannot hide among many. NaN never passes."""
    assert actual.shape == expected.shape
    error = (actual.double() - expected).flatten(1).norm(dim=1)
    allowed = tolerance * expected.flatten(1).norm(dim=1).clamp(min=smallest_norm)
    assert (error <= allowed).all(), f"errors {error[~(error <= allowed)][:5]} over {tolerance} of the norm"


def assert_best_columns(out, logits, starts, tolerance=0.0):
    """`out` holds each row's best finite `logits`, rising, counted from its start, then -1."""
    for chosen, row, start in zip(out.cpu(), logits.cpu(), starts.tolist(), strict=True):
        finite = row[row != -torch.inf]
        count = min(len(finite), len(chosen))
        assert (chosen[count:] == -1).all()
        if count:
            columns = chosen[:count].long()
            assert columns[0] >= 0
            assert (columns.diff() > 0).all()
            slack = tolerance * finite.abs().max() if tolerance else 0
            best, taken = finite.topk(count).values, row[start + columns].sort(descending=True).values
            assert (taken >= best - slack).all()
