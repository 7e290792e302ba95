"""The indexer layer: cache this step's keys, then leave each query's best positions in the top-k buffer.

vLLM's model computes the queries and keys, and vLLM's metadata builder splits the batch into decodes
and prefill chunks. Scoring and selection are ours.
"""

import functools
import itertools
import weakref
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.worker.workspace import current_workspace_manager

from vrepro_backends.bundled.dispatch import hand_back, kernel
from vrepro_backends.events import replaced
from vrepro_backends.ops import index_cache
from vrepro_backends.ops.paging import owners, slots_of

OP = "indexer"
_PREFILL_SCRATCH_BYTES = 512 << 20  # tiles of logits, beside the gathered keys

# Settings of vLLM's layer that we do not implement, with the value that means "off".
_NOT_OURS = {
    "use_fp4_cache": (False, "its keys are MXFP4"),
    "compress_ratio": (1, "its keys are compressed"),
    "candidate_block_size": (0, "it selects in two levels"),
    "cache_layout": (None, "its cache has a layout of its own"),
}

# An op of torch's takes no module as an argument, so it finds its layer here by number.
_layers: "weakref.WeakValueDictionary[int, Indexer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def decode_rows(config: Any) -> int:
    """The most decode tokens in one step. The batch's token budget bounds that too, but far too loosely."""
    speculative = config.speculative_config
    return config.scheduler_config.max_num_seqs * (
        1 + (speculative.num_speculative_tokens if speculative else 0)
    )


class Indexer:
    """Mixed into vLLM's layer class, whose constructor sets the attributes declared here."""

    k_cache: Any
    topk_indices_buffer: torch.Tensor
    topk_tokens: int
    head_dim: int
    scale_fmt: str | None
    skip_k_cache_insert: bool

    @classmethod
    def replace(cls, vllms_layer: type) -> None:
        """Make vLLM build this class wherever a model asks for `vllms_layer`."""
        mixed = type(f"Bundled{vllms_layer.__name__}", (cls, vllms_layer), {"_vllms_layer": vllms_layer})
        CustomOp.register_oot(mixed, name=vllms_layer.__name__)
        initialize = vllms_layer.__init__  # type: ignore[misc]

        # vLLM replaces by exact name. A model's subclass has a cache or kernels of its own, which we lack.
        @functools.wraps(initialize)
        def initialize_on_the_record(layer: Any, *args: Any, **kwargs: Any) -> None:
            initialize(layer, *args, **kwargs)
            if not isinstance(layer, Indexer):
                hand_back(OP, f"the model has a layer of its own, {type(layer).__name__}")

        vllms_layer.__init__ = initialize_on_the_record  # type: ignore[misc]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The config is at hand only now. Looking it up in a forward pass, and guessing when that failed,
        # once cost vLLM 32 GiB of KV cache.
        config = get_current_vllm_config()
        longest = getattr(self, "max_pool_len", None) or self.max_model_len  # type: ignore[attr-defined]
        self.decode_logits_shape = (decode_rows(config), longest)
        self._not_ours = [why for name, (off, why) in _NOT_OURS.items() if getattr(self, name, off) != off]
        parallel = config.parallel_config
        if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
            self._not_ours.append("the context is split over ranks")
        if not self._not_ours:
            replaced(self._vllms_layer.__name__)  # type: ignore[attr-defined]
        self._is_warm = False
        self._number = next(_numbers)
        _layers[self._number] = self

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Attention that was itself handed back can ask for sharded queries, after we were built.
        sharded = ["the queries are split over ranks"] if getattr(self.k_cache, "use_shardq", False) else []
        if reasons := self._not_ours + sharded:
            hand_back(OP, ", ".join(reasons))
            return self._vllms_layer.forward_hip(self, hidden_states, *args, **kwargs)  # type: ignore[attr-defined]
        self._launch(*args, **kwargs)
        return self.topk_indices_buffer

    forward_hip = forward_native = forward  # some models call these directly

    def _launch(self, q_quant: torch.Tensor, k: torch.Tensor | None, weights: torch.Tensor) -> None:
        torch.ops.vllm.vrepro_indexer(q_quant, k, weights, self.topk_indices_buffer, self._number)

    def run(self, q: torch.Tensor, k: torch.Tensor | None, weights: torch.Tensor, out: torch.Tensor) -> None:
        step = self._step(self.k_cache)
        if step is None:
            self._reserve(q.device)
            return
        if k is not None and not self.skip_k_cache_insert:
            self._cache_keys(k, step.slot_mapping, q.dtype)
        out[: len(q)] = -1
        self._select(q, weights, step, out[:, : self.topk_tokens])

    @staticmethod
    def _step(cache_layer: Any) -> Any:
        """vLLM's metadata for a cache in this step; None while it measures memory."""
        steps = get_forward_context().attn_metadata
        return steps[cache_layer.prefix] if isinstance(steps, dict) else None

    @property
    def _shuffled(self) -> bool:
        return self.k_cache.kv_cache.shape[1] > 1

    def _decode_logits(self) -> torch.Tensor:
        return current_workspace_manager().get_simultaneous((self.decode_logits_shape, torch.float32))[0]

    def _reserve(self, device: torch.device) -> None:
        """Show vLLM what a step can need, before it gives the rest to the KV cache."""
        self._decode_logits()
        gathered_keys = self.decode_logits_shape[1] * self.head_dim * 5  # as fp8 and as fp32
        torch.empty(_PREFILL_SCRATCH_BYTES + gathered_keys, dtype=torch.uint8, device=device)

    def _cache_keys(self, keys: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype) -> None:
        keys, scales = index_cache.quantize(keys, dtype, power_of_two=self.scale_fmt == "ue8m0")
        index_cache.write_keys(self.k_cache.kv_cache, slots, keys, scales, self._shuffled)

    def _warm_up(self, q: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Compile both paths at the first step. vLLM's warm-up may hold only decodes, or only prefills."""
        cache, zero = self.k_cache.kv_cache, out.new_zeros(1)
        kernel(OP, "indexer.paged_indexer_topk")(
            q, cache, weights, zero + 1, zero[None], self._decode_logits(), out, self._shuffled
        )
        keys, scales = index_cache.read_keys(cache, zero, self._shuffled, q.dtype)
        kernel(OP, "indexer.indexer_topk")(q, keys, scales, weights, zero, zero + 1, out)
        self._is_warm = True

    def _select(self, q: torch.Tensor, weights: torch.Tensor, step: Any, out: torch.Tensor) -> None:
        """Fill `out` with the best cached keys of each query, by their place in its sequence."""
        cache = self.k_cache.kv_cache
        if cache.is_cuda and not self._is_warm:
            self._warm_up(q[:1], weights[:1], out[:1].clone())
        if step.num_decodes:
            rows = slice(step.num_decode_tokens)
            lengths, block_table = _one_row_a_token(step.decode, step.num_decode_tokens)
            kernel(OP, "indexer.paged_indexer_topk")(
                q[rows],
                cache,
                weights[rows],
                lengths,
                block_table,
                self._decode_logits(),
                out[rows],
                self._shuffled,
            )
        for chunk in step.prefill.chunks if step.num_prefills else ():
            if not chunk.skip_kv_gather:  # else it has more queries for the keys of the chunk before
                keys, scales = index_cache.read_keys(
                    cache, _key_slots(chunk, cache.shape[1]), self._shuffled, q.dtype
                )
            rows = slice(chunk.token_start, chunk.token_end)
            kernel(OP, "indexer.indexer_topk")(
                q[rows], keys, scales, weights[rows], chunk.cu_seqlen_ks, chunk.cu_seqlen_ke, out[rows]
            )


def _one_row_a_token(decode: Any, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Context lengths and block tables of the decode tokens. vLLM has a row a request, if it speculates."""
    lengths = decode.seq_lens.reshape(len(decode.decode_lens), -1)
    if lengths.shape == (tokens, 1) and not decode.requires_padding:
        return lengths[:, 0], decode.block_table[:tokens]
    starts = torch.nn.functional.pad(decode.decode_lens.cumsum(0), (1, 0))
    requests = owners(starts, tokens)
    # A request's last token has the last column. Tokens that only pad a graph see nothing.
    from_end = starts[requests + 1] - torch.arange(tokens, device=starts.device)
    own = lengths[requests, (lengths.shape[1] - from_end).clamp_(0, lengths.shape[1] - 1)]
    return own.masked_fill_(from_end <= 0, 0), decode.block_table[requests]


def _key_slots(chunk: Any, block_size: int) -> torch.Tensor:
    """The slots of all keys of a chunk's requests, laid end to end."""
    requests = owners(chunk.cu_seq_lens, chunk.total_seq_lens)
    positions = torch.arange(len(requests), device=requests.device) - chunk.cu_seq_lens[requests]
    return slots_of(positions[:, None], chunk.block_table, requests, block_size)[:, 0].clamp_(min=0)


@eager_break_during_capture
def _run(
    q: torch.Tensor, k: torch.Tensor | None, weights: torch.Tensor, out: torch.Tensor, layer: int
) -> None:
    _layers[layer].run(q, k, weights, out)


# As an op it is opaque to torch.compile, which must not trace what depends on the batch.
direct_register_custom_op("vrepro_indexer", _run, mutates_args=["out"], fake_impl=lambda *_: None)
