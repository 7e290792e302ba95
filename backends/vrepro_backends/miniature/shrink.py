"""A real model's config, made small enough for a CPU. What decides the code path stays."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from .config import (
    EXPERT_KEYS,
    LONGEST_CONTEXT,
    Config,
    UnsupportedModelError,
    flattened,
    quantization_of,
    text_part,
    towers,
)
from .layers import with_one_layer_of_each_kind

_VOCABULARY = 512
_EXPERTS = 32
_TILE = 128  # A size keeps its remainder by this, which decides whether kernels pad or refuse it.
_SMALLEST_GROUP = 32
_BLOCK_KEYS = ("weight_block_size", "block_structure", "block_size", "group_size", "q_group_size")
_WIDTHS = ("hidden_size", "q_lora_rank", "o_lora_rank", "routed_expert_hidden_size")
_SPLIT_WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "dense_intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
)
_HEADS = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_attn_config.num_heads",
    "o_groups",
)
# Outside MLA, an indexer has a head for each head of keys, and is split with them.
_INDEX_HEADS = ("index_n_heads", "sparse_attention_config.sparse_num_index_heads")
# Counts of blocks of keys or of layers, of which a short prompt and a few layers must reach a second.
_PAIRS = ("index_topk_blocks", "sparse_attention_config.sparse_topk_blocks", "attn_res_block_size")
_NGRAM_BUCKETS = 256
_DISTINCT_TOKENS = 483  # of the byte tokenizer's, once case and kinds of space are ignored
# A short prompt must reach past these, and one key more or less must show in the output.
SPANS = ("sliding_window", "attention_chunk_size", "index_topk")
_LONGEST_SPAN = 128
_OTHER_SIZES = ("num_hidden_layers", "vocab_size", "max_position_embeddings", "head_dim")
SIZES = (*_WIDTHS, *_SPLIT_WIDTHS, *_HEADS, *_INDEX_HEADS, *_PAIRS, *SPANS, *EXPERT_KEYS, *_OTHER_SIZES)
_TOWER_DEPTHS = ("depth", "num_hidden_layers", "vt_num_hidden_layers", "encoder_layers")
TOKEN_KEY = re.compile(r"\w+_token_(id|index)")
_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d+\b|(?<=layers\\\.)\d+\b")


def _narrowed(size: int, target: int) -> int:
    return min(size, target + size % _TILE)


def _scale_block(config: Config) -> int:
    """The most rows or columns of a matrix that share a scale, if the checkpoint has scales in blocks."""

    def sizes(settings: Any) -> Iterator[int]:
        for key, value in settings.items() if isinstance(settings, dict) else ():
            if key in _BLOCK_KEYS:
                yield from (
                    size for size in (value if isinstance(value, list) else [value]) if isinstance(size, int)
                )
            yield from sizes(value)

    return max((size for size in sizes(quantization_of(config)) if size > _SMALLEST_GROUP), default=0)


def _sizes(text: Config, real_ranks: int, ranks: int, block: int) -> Config:
    real = {key: value for key, value in text.items() if isinstance(value, int) and value > 0}
    sizes = {key: _narrowed(real[key], 2 * _TILE) for key in _WIDTHS if key in real}
    for key in real.keys() & _SPLIT_WIDTHS:
        # A multiple of 32 holds whole groups of every 4-bit format. A checkpoint of whole blocks stays one.
        unit = block if block and real[key] % block == 0 else _SMALLEST_GROUP
        whole = _narrowed(-(-real[key] // real_ranks), _TILE) * ranks
        sizes[key] = min(real[key], -(-whole // unit) * unit)
    for key in real.keys() & _HEADS:
        is_copied = key == "num_key_value_heads" and real_ranks % real[key] == 0
        if real[key] % real_ranks and not is_copied:
            raise UnsupportedModelError(
                f"its {key}, {real[key]}, does not split over {real_ranks} ranks; "
                "--profile dry shows what vLLM makes of that"
            )
        sizes[key] = max(1, real[key] * ranks // real_ranks)
    for key in real.keys() & _INDEX_HEADS:
        if "q_lora_rank" not in real and real[key] == real.get("num_key_value_heads"):
            sizes[key] = sizes["num_key_value_heads"]
    # Each group needs a few experts, and each token a choice.
    groups = real.get("n_group", real.get("num_expert_group", 1))
    chosen = real.get("num_experts_per_tok", real.get("num_experts_per_token", 1))
    experts = max(_EXPERTS // groups, 4, -(-2 * chosen // real.get("topk_group", groups))) * groups
    limits = dict.fromkeys(EXPERT_KEYS, experts) | dict.fromkeys(SPANS, _LONGEST_SPAN)
    limits |= dict.fromkeys(_PAIRS, 2) | {"max_position_embeddings": LONGEST_CONTEXT}
    limits |= {"dspark_n_routed_experts": experts, "engram_vocab_size": _NGRAM_BUCKETS}
    sizes |= {key: min(real[key], limit) for key, limit in limits.items() if key in real}
    if "head_dim" not in real and "num_attention_heads" in real:
        head, heads = real["hidden_size"] // real["num_attention_heads"], sizes["num_attention_heads"]
        if "kv_lora_rank" not in real and not head * heads % (block or 1):
            sizes["hidden_size"] = head * heads  # Such a model's code may read no head_dim.
        elif "kv_lora_rank" not in real or sizes["hidden_size"] // heads % 2:
            sizes["head_dim"] = head  # MLA does not use it, but an odd one is refused.
    return sizes | {"vocab_size": _VOCABULARY}


def _ngram_tables(text: Config) -> Config:
    """Each head of each n-gram takes the next prime number of rows. The last is under 4 times the first."""
    if not (layers := text.get("engram_layer_ids")):
        return {}
    rows = 4 * _NGRAM_BUCKETS * text["engram_n_heads"] * (text["engram_max_ngram_size"] - 1)
    return {"engram_num_embeddings": [rows] * len(layers), "engram_compressed_vocab_size": _DISTINCT_TOKENS}


def _renumbered(value: Any, numbers: dict[int, int]) -> Any:
    """A quantization config that names the kept layers by their new numbers, and no other layer."""

    def stays(name: Any) -> bool:
        return (
            not (isinstance(name, str) and (found := _LAYER_NUMBER.search(name))) or int(found[0]) in numbers
        )

    if isinstance(value, dict):
        return {_renumbered(key, numbers): _renumbered(value[key], numbers) for key in filter(stays, value)}
    if isinstance(value, list):
        return [_renumbered(item, numbers) for item in filter(stays, value)]
    if isinstance(value, str) and stays(value):
        return _LAYER_NUMBER.sub(lambda found: str(numbers[int(found[0])]), value, count=1)
    return value


def _fit_to_tokenizer(section: Config) -> None:
    section.pop("auto_map", None)
    for place, key in enumerate(sorted(filter(TOKEN_KEY.fullmatch, section)), 1):
        if section[key] is not None:
            section[key] = {"bos": 0, "eos": 1, "pad": 1}.get(key[:3], _VOCABULARY - place)


def kept_layers(real: Config) -> list[int]:
    return with_one_layer_of_each_kind(flattened(text_part(real)))[1]


def shrink(real: Config, real_ranks: int = 1, ranks: int = 1) -> tuple[Config, list[str]]:
    """The miniature's config, and a sentence for each thing that it leaves out.

    Each of `ranks` tensor-parallel ranks gets as many heads as one of the real model's `real_ranks`.
    """
    config = copy.deepcopy(real)
    text, real_text = text_part(config), flattened(text_part(real))
    depth = text["num_hidden_layers"]
    layers, kept = with_one_layer_of_each_kind(flattened(text))
    block = _scale_block(config)
    sizes = _sizes(real_text, real_ranks, ranks, block)
    for path, value in (layers | sizes | _ngram_tables(layers)).items():
        outer, _, key = path.rpartition(".")
        (text[outer] if outer else text)[key] = value
    drafts = range(text.get("num_nextn_predict_layers") or 0)
    numbers = {old: new for new, old in enumerate([*kept, *(depth + draft for draft in drafts)])}
    notes = [f"The miniature keeps the layers {', '.join(map(str, kept))} of the model's {depth}."]
    changes = [
        f"{key} {size:,} for {real_text[key]:,}"
        for key, size in sorted(sizes.items())
        if real_text.get(key) not in (size, None)
    ]
    notes += [f"The miniature has {', '.join(changes)}."] if changes else []
    notes += [
        f"The model's ranks split blocks of scales along {key}, and the miniature's do not."
        for key in _SPLIT_WIDTHS
        if block and key in sizes and real_text[key] // real_ranks % block and not sizes[key] // ranks % block
    ]
    if "auto_map" in config:
        notes.append("The model's remote code did not run: vLLM's own config classes were used.")
    for section in [config] if text is config else [config, text]:
        _fit_to_tokenizer(section)
        if "quantization_config" in section:
            section["quantization_config"] = _renumbered(section["quantization_config"], numbers)
    for name in towers(config):
        config[name] |= {key: 1 for key in _TOWER_DEPTHS if key in config[name]}
        config[name] |= {key: [] for key in config[name] if key.endswith("_indexes")}
        notes.append(f"The miniature takes only text: it has no weights for its {name}.")
    return config, notes
