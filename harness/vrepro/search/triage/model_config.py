"""A model's config, and the GPUs that it needs. Asking once spares each run from finding out by itself."""

import json
import os
from pathlib import Path

from vrepro_backends.gpus import GPUS, GPUS_IN_NODE
from vrepro_backends.miniature.config import EXPERT_KEYS, Config, first_of, quantization_of

_TIMEOUT_SECONDS = 10
_ROOM_FOR_A_CACHE = 1.25


def config_in(path: Path) -> Config:
    """Empty if the file is none. The run then says what is wrong with it."""
    try:
        config = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def architectures_of(config: Config) -> list[str]:
    names = config.get("architectures")
    return list(map(str, names)) if isinstance(names, list) else []


def find_config(source: str) -> Config | None:
    """`source` is a folder, a file or a Hub name. None if it has no config within reach."""
    from huggingface_hub import errors, hf_hub_download

    if os.path.exists(source):  # noqa: PTH110 - never raises
        return config_in(Path(source))
    try:
        return config_in(Path(hf_hub_download(source, "config.json", etag_timeout=_TIMEOUT_SECONDS)))
    except (OSError, ValueError, errors.HfHubHTTPError):
        return None


def gpus_for(config: Config, gpu: str) -> int:
    """The fewest that hold the weights, by a rough count. A run that lacks memory then doubles them."""
    hidden, experts = first_of(config, "hidden_size"), first_of(config, *EXPERT_KEYS)
    width = first_of(config, "moe_intermediate_size" if experts else "", "intermediate_size")
    layer = 4 * hidden * hidden + 3 * hidden * width * (experts or 1)
    quantization = json.dumps(quantization_of(config)).lower()
    has_4_bits = any(sign in quantization for sign in ("fp4", "int4", 'bits": 4'))
    weight_bytes = 0.55 if has_4_bits else 1 if quantization_of(config) else 2
    needed = first_of(config, "num_hidden_layers") * layer * weight_bytes * _ROOM_FOR_A_CACHE
    return next((count for count in (1, 2, 4) if needed <= count * GPUS[gpu].memory_bytes), GPUS_IN_NODE)
