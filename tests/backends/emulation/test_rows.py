"""Every shape rule against the function that computes its values."""

import pytest
import torch

from vrepro_backends.emulation.aiter import names, package
from vrepro_backends.emulation.aiter.table import FP4, FP8
from vrepro_backends.emulation.rows import Support
from vrepro_backends.emulation.vllm_ops import library

ROWS = [row for row in (*package.AITER, *library.OPS) if row.support is Support.VALUES]


def x(*shape, dtype=torch.bfloat16):
    return torch.ones(shape).to(dtype)


def fp8(*shape):
    return x(*shape, dtype=FP8)


def f32(*shape):
    return torch.ones(shape)


def u8(*shape):
    return torch.full(shape, 127, dtype=torch.uint8)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def call(*args, **kwargs):
    return args, kwargs


LISTS = (ints(0, 1, 2), ints(0, 2, 3), ints(0, 1, 2), ints(1, 1), 1)
STARTS = (ints(0, 3), ints(0, 5))
ROUTES = (f32(3, 2), torch.zeros(3, 2, dtype=torch.int32))
PAGES = {
    "seqused_k": ints(5),
    "softmax_scale": 1,
    "causal": True,
    "window_size": (-1, -1),
    "block_table": ints([0]),
}
BLOCKS = (fp8(3, 256), fp8(128, 256), f32(3, 2), f32(1, 2))
NORM = (x(3, 256), x(256), 1e-6)
# The calls of each row that returns something, by the name of its function.
CALLS = {
    "mla_decode_fwd": [
        call(x(2, 16, 64), x(4, 1, 1, 64), x(2, 16, 32), *LISTS, return_lse=lse) for lse in (False, True)
    ],
    "flash_attn_varlen_func": [
        call(x(3, 4, 16), x(5, 2, 16), x(5, 2, 8), *STARTS, return_lse=lse) for lse in (False, True)
    ],
    "unified_attention": [call(x(3, 4, 8), x(1, 8, 2, 8), x(1, 8, 2, 8), x(3, 4, 8), STARTS[0], **PAGES)],
    "paged_attention_v1": [
        call(
            x(1, 4, 8),
            None,
            x(1, 4, 8),
            *[x(1, 8, 2, 8)] * 2,
            1,
            ints([0]),
            None,
            ints(5),
            8,
            None,
            "auto",
            "NHD",
            0,
            1,
            1,
        )
    ],
    "fp8_mqa_logits": [call(fp8(1, 16, 128), fp8(8, 128), f32(8), f32(1, 16), ints(2), ints(5))],
    "mm": [call(x(2, 3, 8), x(5, 8)), call(x(3, 8), x(5, 8), otype=torch.float32)],
    "gemm_a8w8": [call(fp8(3, 32), fp8(16, 32), f32(3, 1), f32(16, 1), None, torch.half)],
    "gemm_a8w8_bpreshuffle": [call(fp8(3, 32), fp8(16, 32), f32(3, 1), f32(16, 1), None, torch.half)],
    "gemm_a8w8_blockscale": [call(*BLOCKS, dtype=torch.half)],
    "gemm_a8w8_blockscale_bpreshuffle": [call(*BLOCKS)],
    "gemm_afp4wfp4": [call(u8(3, 32), u8(16, 32), u8(3, 2), u8(16, 2))],
    "gemm_a4w4": [call(u8(3, 128), u8(32, 128), u8(256, 8), u8(256, 8))],
    "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant": [
        call(x(2, 3, 128), fp8(2, 5, 128), f32(1), transpose_bm=flip) for flip in (False, True)
    ],
    "batched_gemm_a16wfp4": [call(x(2, 3, 64), u8(2, 5, 32), u8(2, 5, 2), transpose_bm=True)],
    "shuffle_weight": [call(x(2, 32, 64))],
    "shuffle_weight_a16w4": [call(u8(2, 64, 64), 16, True)],
    "shuffle_scale": [call(u8(40, 3)), call(u8(64, 3), 2, True, True), call(f32(3, 3))],
    "shuffle_scale_a16w4": [call(u8(64, 9), 2, False)],
    "per_group_quant": [call(x(3, 256), quant_dtype=FP8, transpose_scale=True)],
    "per_token_quant_hip": [call(x(3, 40), quant_dtype=FP8)],
    "per_tensor_quant_hip": [call(x(3, 40), quant_dtype=FP8), call(x(3, 40), f32(1), quant_dtype=FP8)],
    "dynamic_mxfp4_quant": [call(x(3, 64))],
    "per_1x32_f4_quant_hip": [call(x(3, 64), shuffle=shuffle, quant_dtype=FP4) for shuffle in (False, True)],
    "rms_norm": [call(*NORM)],
    "fused_rms_fp8_group_quant": [call(*NORM), call(*NORM, x(3, 8), x(8), 1e-6, res1=x(3, 256))],
    "fused_rms_fp8_per_tensor_static_quant": [call(*NORM, f32(1), res1=x(3, 256))],
    "act_mul_and_fp8_group_quant": [call(x(3, 512), "silu", 128)],
    "fused_add_rmsnorm_pad": [call(*NORM, x_pad_to_multiple=96), call(*NORM, x(3, 256))],
    "_fused_qk_rmsnorm": [call(q=x(3, 8), q_weight=x(8), q_eps=1e-6, k=x(3, 4), k_weight=x(4), k_eps=1e-6)],
    "fused_moe": [
        call(x(3, 64), x(2, 64, 64), x(2, 64, 32), *ROUTES, dtype=torch.half),
        call(
            fp8(3, 64),
            x(2, 64, 64),
            x(2, 64, 32),
            *ROUTES,
            a1_scale=f32(3, 1),
            dtype=torch.bfloat16,
            num_local_tokens=ints(2),
        ),
    ],
    "asm_moe_tkw1": [
        call(x(3, 64), fp8(2, 64, 64), fp8(2, 64, 32), *ROUTES, fc1_scale=f32(2, 64), fc2_scale=f32(2, 64))
    ],
    "fused_sigmoid_mul": [call(x(3, 8), x(3, 8))],
    "q_rope_mxfp4_quant": [call(x(2, 4, 128), ints(0, 1), f32(2, 64), x(2, 4), 0.5)],
    "causal_conv1d_split_qkv_triton_tile_fn": [
        call(x(20, 3), f32(20, 4), None, x(2, 20, 3), ints(0, 3), 8, 4, cache_indices=ints(1))
    ],
    "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert": [
        call(x(2, 8, 512), x(2, 512), u8(1, 4 * 584), ints(0, 1), ints(0, 1), f32(2, 64), 16, 1e-6, 4)
    ],
    "wvSplitK": [call(x(5, 8), x(2, 8), None, 256)],
    "_scaled_mm": [call(fp8(3, 32), fp8(16, 32).T, f32(1), f32(1), out_dtype=torch.half)],
    "weak_ref_tensor": [call(x(2, 3))],
    "get_cuda_view_from_cpu_tensor": [call(x(2, 3))],
}


def metadata(result):
    if isinstance(result, tuple):
        return tuple(map(metadata, result))
    return None if result is None else (result.shape, result.dtype)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.kind}-{row.name}")
def test_a_shape_rule_gives_the_shapes_and_types_of_the_values(row):
    if not row.shape:
        assert row.code.__annotations__["return"] is None, "a row that returns something needs a shape rule"
        return
    for args, kwargs in CALLS[row.code.__name__]:
        assert metadata(row.shapes(*args, **kwargs)) == metadata(row.values(*args, **kwargs))


def test_a_builds_names_of_aiter_come_from_its_own_code(tmp_path):
    (tmp_path / "ops.py").write_text(
        "from aiter.ops import quant as q\n"
        "def run():\n"
        "    import aiter\n"
        "    find_spec('aiter.old.place'), hasattr(aiter, 'new'), q.scaled()\n"
        "    try: from aiter import fast; fast.run()\n"
        "    except ImportError: pass\n"
    )
    (tmp_path / "broken.py").write_text("import aiter(")
    expected = dict.fromkeys(("aiter.new", "aiter.fast", "aiter.fast.run"), False)
    expected |= dict.fromkeys(("aiter", "aiter.old.place", "aiter.ops.quant", "aiter.ops.quant.scaled"), True)
    for _ in ("parsed", "kept"):
        assert names.used_by(tmp_path, tmp_path / "cache") == expected
