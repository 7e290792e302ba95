"""Which of a model's layers a miniature keeps: the first of each kind."""

from collections.abc import Callable
from typing import Any

from .config import Config

# Keys that say of how many first layers something holds.
_COUNTS = ("first_k_dense_replace", "num_hash_layers", "index_skip_topk_offset", "max_window_layers")
# Keys that single out every nth layer, each with the first such layer.
_PERIODS: dict[str, Callable[[Config, int], int]] = {
    "full_attention_interval": lambda config, n: n - 1,
    "sliding_window_pattern": lambda config, n: n - 1,
    "no_rope_layer_interval": lambda config, n: n - 1,
    "interleave_moe_layer_step": lambda config, n: n - 1,
    "decoder_sparse_step": lambda config, n: n - 1,
    "moe_layer_freq": lambda config, n: 0,
    "index_topk_freq": lambda config, n: config.get("index_skip_topk_offset", 2) - 1,
}
_COUNTED_FROM_ONE = ("full_attn_layers", "kda_layers")
_LISTS_OF_NUMBERS = ("mlp_only_layers", "moe_layers", "_layer_ids", "_layer_indices", *_COUNTED_FROM_ONE)
_FEWEST = 2  # so that one layer takes another's output


def _names_layers(key: str, value: Any) -> bool:
    if isinstance(value, int):
        return key.endswith("_layer_id") and value >= 0
    return isinstance(value, list) and key.endswith(_LISTS_OF_NUMBERS)


def _named(key: str, value: int | list[int]) -> list[int]:
    return [value] if isinstance(value, int) else [one - key.endswith(_COUNTED_FROM_ONE) for one in value]


def _is_by_layer(config: Config, key: str) -> bool:
    value = config[key]
    fits = isinstance(value, list) or (isinstance(value, str) and key.endswith("_pattern"))
    is_long = fits and len(value) >= config["num_hidden_layers"]
    return is_long and not key.endswith(("token_id", "architectures", *_LISTS_OF_NUMBERS))


def keys_about_layers(config: Config) -> list[str]:
    return [
        key
        for key, value in config.items()
        if _names_layers(key, value)
        or _is_by_layer(config, key)
        or (key in (*_COUNTS, *_PERIODS) and isinstance(value, int) and value > 0)
    ]


def _kinds(config: Config, keys: list[str]) -> list[str]:
    def trait(key: str, layer: int) -> object:
        value = config[key]
        if _names_layers(key, value):
            return layer in _named(key, value)
        if not isinstance(value, int):
            return value[layer]
        if key in _COUNTS:
            return layer < value
        return max(layer - _PERIODS[key](config, value), -1) % value == 0

    return [repr([trait(key, layer) for key in keys]) for layer in range(config["num_hidden_layers"])]


def _with_only(config: Config, keys: list[str], kept: list[int], *, renumbered: bool) -> Config:
    changes: Config = {"num_hidden_layers": len(kept)}
    for key in keys:
        value = config[key]
        if _names_layers(key, value):
            first = key.endswith(_COUNTED_FROM_ONE)
            numbers = [kept.index(layer) + first for layer in _named(key, value) if layer in kept]
            changes[key] = numbers if isinstance(value, list) else next(iter(numbers), value)
        elif not isinstance(value, int):
            # What follows the last layer's entry is for the draft layers.
            entries = [*(value[layer] for layer in kept), *value[config["num_hidden_layers"] :]]
            changes[key] = "".join(entries) if isinstance(value, str) else entries
        elif key in _COUNTS:
            changes[key] = sum(layer < value for layer in kept)
        elif renumbered:
            changes[key] = min(value, 2)
    return config | changes


def with_one_layer_of_each_kind(config: Config) -> tuple[Config, list[int]]:
    """The config, and the real numbers of its layers."""
    keys = keys_about_layers(config)
    kinds = _kinds(config, keys)
    kept = sorted({kinds.index(kind) for kind in kinds})
    if len(kept) >= _FEWEST:
        smaller = _with_only(config, keys, kept, renumbered=True)
        if _kinds(smaller, keys) == [kinds[layer] for layer in kept]:
            return smaller, kept
    # The config's rules cannot describe those layers alone, so all that come before them stay too.
    kept = list(range(min(len(kinds), max(kept[-1] + 1, _FEWEST))))
    return _with_only(config, keys, kept, renumbered=False), kept
