"""Scaled fp8 and MXFP4, to and from fp32."""

import torch
import torch.nn.functional as F

MX_GROUP = 32
Block = tuple[int, int]

E8M0_BIAS = 127
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def spread(scales: torch.Tensor, shape: torch.Size, block: Block | None = None) -> torch.Tensor:
    """A scale for each element of matrices of `shape`. By default the blocks are as large as fits."""
    grid = scales.float() if scales.dim() >= 2 else scales.float().reshape(-1, 1)
    for axis in (-2, -1):
        if grid.shape[axis] > 1:
            size = block[axis] if block else -(-shape[axis] // grid.shape[axis])
            grid = grid.repeat_interleave(size, dim=axis).narrow(axis, 0, shape[axis])
    return grid


def dequantize(values: torch.Tensor, scales: torch.Tensor, block: Block | None = None) -> torch.Tensor:
    """`scales` is one number, one a row, or a grid of blocks."""
    return values.float() * spread(scales, values.shape, block)


def block_maxima(matrix: torch.Tensor, block: Block) -> torch.Tensor:
    rows, columns = block
    padded = F.pad(matrix.float().abs(), (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax(dim=(1, 3))


def quantize_fp8(
    matrix: torch.Tensor, block: Block, dtype: torch.dtype, *, power_of_two: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values, and a grid of fp32 scales."""
    limit = torch.finfo(dtype).max
    scales = block_maxima(matrix, block).clamp_(min=1e-10) / limit
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    return (matrix.float() / spread(scales, matrix.shape, block)).clamp_(-limit, limit).to(dtype), scales


def quantize_mxfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes that each hold two E2M1 values, the first in the low half, and an E8M0 byte for each 32."""
    groups = values.float().unflatten(-1, (-1, MX_GROUP))
    # A largest value from 1.75 times a power of two on takes the next scale, or it would be clipped.
    exponents = (groups.abs().amax(dim=-1) / 1.75).log2().floor().sub(1).clamp_(-E8M0_BIAS, E8M0_BIAS)
    sizes = (groups.abs() / exponents.exp2()[..., None]).nan_to_num_()
    # The steps are 0.5 up to 2, then 1 up to 4, then 2. Ties go to the even code.
    codes = torch.where(sizes < 2, sizes * 2, torch.where(sizes < 4, sizes + 2, sizes / 2 + 4))
    nibbles = (codes.round_().clamp_(max=7) + 8 * groups.signbit()).to(torch.uint8).flatten(-2)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4, (exponents + E8M0_BIAS).to(torch.uint8)


def dequantize_mxfp4(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], device=packed.device)
    pairs = torch.cartesian_prod(table, table).flip(1)
    values = F.embedding(packed.view(torch.uint8).int(), pairs).flatten(-2).unflatten(-1, (-1, MX_GROUP))
    factors = (scales.view(torch.uint8).float() - E8M0_BIAS).exp2()
    return (values * factors[..., None]).flatten(-2)


def rounded_to_fp8(
    values: torch.Tensor, group_size: int, dtype: torch.dtype, *, power_of_two: bool = False
) -> torch.Tensor:
    """In fp32, as a kernel sees activations that it quantizes in groups along the last axis."""
    block = (1, group_size)
    quantized = quantize_fp8(values.reshape(-1, values.shape[-1]), block, dtype, power_of_two=power_of_two)
    return dequantize(*quantized, block).view(values.shape)


def rounded_to_mxfp4(values: torch.Tensor) -> torch.Tensor:
    return dequantize_mxfp4(*quantize_mxfp4(values))
