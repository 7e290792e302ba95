"""Rotary position embedding."""

import torch


def rotated(heads: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """`heads [T, H, D]` in fp32, with its first R dims turned by `cos_sin [T, R]`: cosines, then sines."""
    width = cos_sin.shape[-1]
    cos, sin = cos_sin.float()[:, None].chunk(2, dim=-1)
    result = heads.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if interleaved:
        torch.view_as_complex(result[..., :width].unflatten(-1, (-1, 2))).mul_(torch.complex(cos, sin))
    else:
        first, second = result[..., :width].chunk(2, dim=-1)
        result[..., :width] = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return result


def with_rotated_end(heads: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    """As `rotated`, but for neighbouring pairs in the last R dims."""
    plain = heads.shape[-1] - cos_sin.shape[-1]
    return torch.cat([heads[..., :plain].float(), rotated(heads[..., plain:], cos_sin, True)], dim=-1)
