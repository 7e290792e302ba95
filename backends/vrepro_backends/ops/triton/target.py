"""The GPU that Triton compiles for, and the tile sizes that suit it.

Tiles come from a table because autotuning would compile and time kernels in the middle of serving.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

INTERPRETED = triton.knobs.runtime.interpret  # as `triton.jit` sees it while the kernels are imported


class UnsupportedInputError(NotImplementedError, ValueError):
    """Valid inputs that a kernel does not take. The bundled backend then uses the torch op."""


@dataclass(frozen=True)
class Tile:
    keys: int  # keys in one step of a kernel's loop
    warps: int
    stages: int  # depth of the software pipeline; each stage costs shared memory


@dataclass(frozen=True)
class LatentTile(Tile):
    piece: int  # dims of the latent in one load
    resident: int  # programs that a compute unit runs at once
    ahead: bool = False  # read the table's next entries a step early
    step: int = 1  # 2 reads fp8 values in pairs, with NVIDIA's instructions


@dataclass(frozen=True)
class DenseTile(Tile):
    rows: int  # tokens × heads that share each key
    row_bytes: int  # the widest head that fits; for wider ones the tile shrinks
    resident: int = 1
    ahead: bool = False


@dataclass(frozen=True)
class Tuning:
    latent: LatentTile
    latent_without_rope: LatentTile
    latent_fp8: LatentTile
    mla_decode: LatentTile
    mla_prefill: DenseTile
    dense_decode: DenseTile
    dense_prefill: DenseTile
    logits: Tile
    logits_columns: int  # queries × heads that share each key, in fp8
    topk: Tile
    split_topk: Tile  # for the fewest rows, each of which is split between programs
    group_topk: Tile  # for the rows of a larger decode step, with a compute unit each


# Timed on H100 and H200. Never pair 64 keys or more with one stage: Triton 3.6's ptxas miscompiles that.
_HOPPER = Tuning(
    latent=LatentTile(keys=64, warps=4, stages=2, piece=128, resident=1, ahead=True),
    latent_without_rope=LatentTile(keys=64, warps=4, stages=3, piece=128, resident=1, ahead=True),
    latent_fp8=LatentTile(keys=64, warps=4, stages=3, piece=128, resident=2, step=2),
    mla_decode=LatentTile(keys=32, warps=4, stages=3, piece=128, resident=2, ahead=True),
    mla_prefill=DenseTile(keys=64, warps=8, stages=2, rows=64, row_bytes=1024, ahead=True),
    dense_decode=DenseTile(keys=64, warps=4, stages=3, rows=64, row_bytes=256, resident=2, ahead=True),
    dense_prefill=DenseTile(keys=64, warps=8, stages=3, rows=128, row_bytes=256, ahead=True),
    logits=Tile(keys=64, warps=4, stages=3),
    logits_columns=256,
    topk=Tile(keys=1024, warps=4, stages=1),
    split_topk=Tile(keys=2048, warps=4, stages=1),
    group_topk=Tile(keys=2048, warps=8, stages=1),
)
# Chosen to fit gfx942's 64 KiB of shared memory without spilling registers. Not timed on an AMD GPU.
_PORTABLE = Tuning(
    latent=LatentTile(keys=32, warps=4, stages=2, piece=128, resident=1),
    latent_without_rope=LatentTile(keys=32, warps=4, stages=2, piece=128, resident=1),
    latent_fp8=LatentTile(keys=32, warps=4, stages=2, piece=128, resident=1),
    mla_decode=LatentTile(keys=32, warps=4, stages=2, piece=128, resident=1),
    mla_prefill=DenseTile(keys=16, warps=4, stages=1, rows=64, row_bytes=1024),
    dense_decode=DenseTile(keys=64, warps=4, stages=2, rows=16, row_bytes=256, resident=2),
    dense_prefill=DenseTile(keys=32, warps=4, stages=2, rows=128, row_bytes=256),
    logits=Tile(keys=64, warps=4, stages=2),
    logits_columns=128,
    topk=Tile(keys=1024, warps=4, stages=1),
    split_topk=Tile(keys=2048, warps=4, stages=1),
    group_topk=Tile(keys=2048, warps=8, stages=1),
)
_HOPPER_SHARED_BYTES = 227 << 10
_INTERPRETER_UNITS = 4


@cache
def _properties() -> dict[str, int]:
    if INTERPRETED:
        return {"max_shared_mem": 0, "multiprocessor_count": _INTERPRETER_UNITS}
    driver = triton.runtime.driver.active
    return driver.utils.get_device_properties(driver.get_current_device())


def tuning() -> Tuning:
    return _HOPPER if _properties()["max_shared_mem"] >= _HOPPER_SHARED_BYTES else _PORTABLE


def compute_units() -> int:
    return _properties()["multiprocessor_count"]


def dot_type(dtype: torch.dtype) -> tl.dtype:
    """The type in which to multiply matrices of `dtype`. The interpreter has no bf16 or fp8 arithmetic."""
    if INTERPRETED:
        return tl.float32
    return {
        torch.float32: tl.float32,
        torch.float16: tl.float16,
        torch.bfloat16: tl.bfloat16,
        torch.float8_e4m3fn: tl.float8e4nv,
        torch.float8_e4m3fnuz: tl.float8e4b8,
    }[dtype]


def is_tile_size(size: int) -> bool:
    """Whether `tl.dot` takes a side of this length."""
    return size >= 16 and size & (size - 1) == 0


def split_scale(scale: torch.Tensor | float) -> tuple[torch.Tensor | None, float]:
    """A scale as two factors: one that the kernel loads, if any, and one known on the host."""
    return (scale, 1.0) if isinstance(scale, torch.Tensor) else (None, float(scale))


def require_dense_rows(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.numel() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
            raise UnsupportedInputError(
                f"The last dimension of `{name}` has stride {tensor.stride(-1)}, and the Triton kernels "
                "need 1. Pass a contiguous tensor."
            )
