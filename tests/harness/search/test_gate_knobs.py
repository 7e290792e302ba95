"""The settings that a gate reads from the name of changed code."""

import pytest

from tests.support.repositories import commit
from vrepro.search.gate.checkout import Checkout
from vrepro.search.gate.knobs import Knobs, stems_in

FILES = {
    "vllm/__init__.py": "",
    "vllm/envs.py": "VLLM_ROCM_USE_AITER_TRITON_ROPE: bool = False\n",
    "vllm/engine/arg_utils.py": "class EngineArgs:\n    moe_backend: MoEBackend\n",
    "vllm/config/cache.py": "CacheDType = Literal['auto', 'fp8', 'octave_k3v4']\n",
    "vllm/config/attention.py": "class AttentionConfig:\n    indexer_kv_dtype: Literal['fp8', 'mxfp4']\n",
    "vllm/config/kernel.py": (
        "Own = Literal['aiter_mega_moe', 'aiter_triton_mxfp4_bf16']\nMoEBackend = Own | str\n"
    ),
    "vllm/v1/attention/backends/registry.py": (
        "class AttentionBackendEnum:\n    ROCM_ATTN = 'vllm.v1.a.B'\n    ROCM_OCTAVE = 'vllm.v1.b.B'\n"
    ),
}


@pytest.fixture(scope="module")
def knobs(tmp_path_factory):
    commit(root := tmp_path_factory.mktemp("knobs") / "vllm", FILES)
    return Knobs(Checkout(root, "HEAD"))


@pytest.mark.parametrize(
    ("title", "body", "way"),
    [
        ("rocm.py _mxfp4_rows", "IndexerMetadata", {"flags.attention-config.indexer_kv_dtype": "mxfp4"}),
        ("rocm.py _mxfp4_rows", "weights", {}),
        ("aiter_mxfp4_w4a16_moe.py triton_forward", "", {"flags.moe-backend": "aiter_triton_mxfp4_bf16"}),
        ("rocm_aiter_moe.py AiterExperts.apply", "", {}),
        ("attention/ops.py fp8_logits_torch", "indexer", {}),
        (
            "attention/rocm_octave.py store",
            "",
            {"flags.attention-backend": "ROCM_OCTAVE", "flags.kv-cache-dtype": "octave_k3v4"},
        ),
    ],
)
def test_an_option_gets_the_value_that_the_code_is_named_for(knobs, title, body, way):
    assert knobs.values_named_in(stems_in(title), stems_in(body)) == way


def test_a_switch_comes_first_only_if_the_function_or_its_file_is_named_for_it(knobs):
    on = {"env.VLLM_ROCM_USE_AITER_TRITON_ROPE": "1"}
    assert knobs.switches_named_in("ops.py", "triton_rotary_embedding", []) == [on, {}]
    assert knobs.switches_named_in("ops.py", "forward", ["triton_rotary_embedding"]) == [{}, on]
    assert knobs.switches_named_in("ops.py", "forward", ["triton", "rope_dim"]) == [{}]
