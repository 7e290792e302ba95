"""Every tensor is made on its input's device.

These watch every call of torch for a tensor that names no device, or the wrong one. A machine without a
GPU still has two devices to tell apart, `cpu` and `meta`.
"""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from vrepro_backends.ops import experts, index_cache, indexer, key_pools, paging, routing, sparse_mla


def devices_in(values):
    return {leaf.device.type for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}


class Devices(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if devices_in(result) and not devices_in((args, kwargs)) and "device" not in kwargs:
            self.seen.add(f"the default device, in {function.__name__}")
        self.seen |= devices_in(result)
        return result


@contextlib.contextmanager
def only_on(device):
    with Devices() as devices:
        yield
    assert devices.seen == {device}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_ops(device):
    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=device)

    q, weights, workspace, matrices = zeros(4, 2, 128), zeros(4, 2), zeros(4, 32), zeros(3, 128, 128)
    cache, table = zeros(2, 16, 132, dtype=torch.uint8), zeros(4, 2, dtype=torch.int32)
    counts, out = torch.arange(4, device=device), table.clone()

    with only_on(device):
        keys, scales = index_cache.quantize(q[:, 0])
        index_cache.write_keys(cache, counts, keys, scales, True)
        indexer.indexer_logits(q, keys, scales, weights, counts * 0, counts)
        indexer.indexer_topk(q, keys, scales, weights, counts * 0, counts, out)
        indexer.paged_indexer_topk(q.to(keys.dtype), cache, weights, counts, table, workspace, out, True)
        sparse_mla.sparse_mla(q, matrices, paging.slots_of(out, table, counts, 128), 1.0, 64)
        paging.padded_rows(counts, counts)
        members = key_pools.pool_members(counts, q[:, 0], matrices, counts, 2)
        key_pools.pooled_keys(members, members, q[0])
        key_pools.remember(q[:, 0], matrices[:, :2], counts)
        key_pools.tokens_of_pools(out, counts, 2)
        routed = routing.grouped_topk(weights, 1, 1, 1, bias=weights[0], shared_experts=1)
        experts.expert_mlps(q[:, 0], matrices, matrices[..., :64], *routed)


def one_prefill(config, backend, tokens):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    starts = torch.tensor([0, tokens], dtype=torch.int32)
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=starts[1:],
        num_reqs=1,
        num_actual_tokens=tokens,
        max_query_len=tokens,
        max_seq_len=tokens,
        block_table_tensor=torch.ones(1, 1, dtype=torch.int32),
        slot_mapping=torch.arange(16, 16 + tokens),
    )
    with Devices() as devices:
        batch = backend.get_builder_cls()(None, [], config, starts.device).build(0, common)
    assert devices.seen <= {"cpu"}  # Dense attention and plain MLA make no tensor at all.
    return batch


@pytest.mark.parametrize("model", ["deepseek", "glm-dsa"])
def test_the_mla_and_moe_layers(build, model):
    from vllm.config import get_current_vllm_config

    modules = list(build(model).modules())
    layer = next(module for module in modules if hasattr(module, "impl"))
    router = next(module.router for module in modules if hasattr(module, "router"))
    batch = one_prefill(get_current_vllm_config(), layer.attn_backend, 3)
    q, cache = torch.randn(3, 16, 576).bfloat16(), torch.zeros(2, 16, 576).bfloat16()
    if layer.impl.is_sparse:
        layer.impl.topk_indices_buffer.zero_()

    with only_on("cpu"):
        layer.impl.do_kv_cache_update(q[:, 0, :512], q[:, :1, 512:], cache, batch.slot_mapping, "auto", None)
        layer.impl.forward_mqa((q[..., :512], q[..., 512:]), cache, batch, layer)
        router.select_experts(q, q[:, 0, :8])


def test_the_dense_layer(configure):
    config = configure("deepseek")
    from vrepro_backends.bundled.dense import DenseBackend, DenseImpl

    batch, impl = one_prefill(config, DenseBackend, 3), DenseImpl(2, 8, 1.0, 2, None, 2, "auto")
    layer = SimpleNamespace(_k_scale=None, _v_scale=None, _k_scale_float=1.0, _v_scale_float=1.0)
    q, cache = torch.randn(3, 2, 8), torch.zeros(2, 2, 16, 16)

    with only_on("cpu"):
        impl.forward(layer, q, q, q, cache, batch, q.clone())


@pytest.mark.parametrize("model", ["glm", "glm-dsa"])
def test_the_indexer_layers(build, model):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    layer = [module for module in build(model).modules() if hasattr(module, "decode_logits_shape")][-1]
    layer.k_cache.kv_cache = torch.zeros(2, 16, 132, dtype=torch.uint8)
    q, k, numbers = torch.randn(4, 16, 128).to(torch.float8_e4m3fn), torch.randn(4, 128), torch.arange(4)
    table = torch.ones(1, 1, dtype=torch.int32)
    decode = SimpleNamespace(seq_lens=numbers[None, 1:3], decode_lens=numbers[2:3], block_table=table)
    chunk = SimpleNamespace(
        token_start=2, token_end=4, total_seq_lens=2, skip_kv_gather=False, block_table=table
    )
    chunk.cu_seq_lens, chunk.cu_seqlen_ks, chunk.cu_seqlen_ke = numbers[:2] * 2, numbers[:2] * 0, numbers[1:3]
    step = SimpleNamespace(
        num_decodes=1, num_decode_tokens=2, decode=decode, num_prefills=1, seq_lens=numbers
    )
    step.prefill, step.slot_mapping = SimpleNamespace(chunks=[chunk]), numbers + 16
    steps, pooling = {layer.k_cache.prefix: step}, {}
    if model == "glm":
        layer.tail_cache.kv_cache, steps[layer.tail_cache.prefix] = torch.zeros(6, 2, 4, 128), step
        pooling = {"gate_score": k, "compress_ape": k, "index_kpool": 4, "positions": numbers}

    with set_forward_context(steps, get_current_vllm_config()):
        layer._decode_logits()
        # Called directly: the check cannot see inside a custom op.
        with only_on("cpu"):
            if pooling:
                layer(k, q, k, k[:, :16], **pooling)
            else:
                layer.run(q, k, k[:, :16], layer.topk_indices_buffer)
