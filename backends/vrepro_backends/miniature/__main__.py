"""`python -m vrepro_backends.miniature SOURCE DEST`"""

import argparse
import contextlib
import copy
import json
import shutil
from pathlib import Path

from safetensors.torch import save_file

from .checkpoint import quantized, settings_of
from .config import (
    MANIFEST,
    MODELOPT_FILE,
    REAL_FOLDER,
    WEIGHTS_FILE,
    Config,
    UnsupportedModelError,
    first_of,
    overridden,
    text_part,
    towers,
)
from .definition import UndefinedModelError, parsed
from .layers import keys_about_layers
from .processor import processor_settings
from .shrink import SIZES, TOKEN_KEY, kept_layers, shrink
from .tokenizer import VOCABULARY_SIZE, write_tokenizer
from .weights import random_weights

# transformers renamed this kind of layer. It still reads the old name, and older ones read no other.
_PUBLISHED_NAMES = {"indexed_attention": "deepseek_sparse_attention"}


def _spelled_out(config: Config) -> Config:
    """With the sizes and the kinds of layers that the file leaves to the architecture's defaults."""
    text = defaults = text_part(config := copy.deepcopy(config))
    with contextlib.suppress(UndefinedModelError):
        settings = parsed(config)
        defaults = settings.get_text_config().to_dict()
        for section, values in ((config, settings.to_dict()), (text, defaults)):
            section |= {
                key: values[key] for key in values.keys() - section.keys() if TOKEN_KEY.fullmatch(key)
            }
    if "num_hidden_layers" not in defaults:
        raise UnsupportedModelError("vrepro does not know what this architecture calls its sizes")
    if kinds := defaults.get("layer_types"):
        defaults["layer_types"] = [_PUBLISHED_NAMES.get(kind, kind) for kind in kinds]
    keys = [key for key in (*SIZES, *keys_about_layers(defaults)) if defaults.get(key)]
    # vLLM has its own names for some kinds of layers, and works those out itself.
    keys = [key for key in keys if not (key == "layer_types" and len(set(defaults[key])) == 1)]
    # transformers derives an MLA model's head_dim, and vLLM would take it for the file's.
    keys = [key for key in keys if not (key == "head_dim" and defaults.get("kv_lora_rank"))]
    text.update({key: defaults[key] for key in keys if text.get(key) in (None, [])})
    return config


def generate(source: Path, dest: Path, seed: int, ranks: list[int] | None, overrides: Config) -> None:
    config = json.loads((source / "config.json").read_text(encoding="utf-8-sig"))
    if not isinstance(config, dict):
        raise UnsupportedModelError("it is no mapping")
    config = real = overridden(config, overrides)
    notes: list[str] = []
    layers: list[int] = []
    if ranks:
        layers = kept_layers(spelled := _spelled_out(real))
        config, notes = shrink(spelled, *ranks)
    for key in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if not first_of(config, key):
            raise UnsupportedModelError(
                f"it lacks '{key}', and a miniature's config must spell out every size"
            )
    if first_of(config, "vocab_size") < VOCABULARY_SIZE:
        raise UnsupportedModelError(f"vocab_size must be at least {VOCABULARY_SIZE}, for the byte tokenizer")
    try:
        weights = quantized(random_weights(config, seed), settings_of(source, config), seed)
    except UndefinedModelError as error:
        weights = {}
        if ranks and first_of(real, "num_hidden_layers"):  # vLLM's own class reads it, with other defaults.
            layers, (config, notes) = kept_layers(real), shrink(real, *ranks)
        notes.append(f"The miniature's tensors were derived from vLLM's own modules, since {error}.")

    dest.mkdir(parents=True, exist_ok=True)
    (dest / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if source != dest and (source / MODELOPT_FILE).is_file():
        shutil.copyfile(source / MODELOPT_FILE, dest / MODELOPT_FILE)
    if towers(config) and (settings := processor_settings(config.get("model_type", ""))):
        (dest / "preprocessor_config.json").write_text(json.dumps(settings))
        notes.append("The settings of the miniature's image processor are made up.")
    if ranks:
        (dest / REAL_FOLDER).mkdir(exist_ok=True)
        real.pop("auto_map", None)
        if (source / MODELOPT_FILE).is_file():
            shutil.copyfile(source / MODELOPT_FILE, dest / REAL_FOLDER / MODELOPT_FILE)
        (dest / REAL_FOLDER / "config.json").write_text(json.dumps(real))
    manifest = {"leaves_out": notes, "seed": seed, "real_ranks": ranks and ranks[0], "layers": layers}
    (dest / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    if weights:
        save_file(weights, dest / WEIGHTS_FILE, metadata={"format": "pt"})
    write_tokenizer(dest, first_of(config, "vocab_size"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vrepro_backends.miniature", description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with a config.json")
    parser.add_argument("dest", type=Path, help="the folder to write the model into")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--shrink",
        type=int,
        nargs=2,
        metavar=("REAL_RANKS", "RANKS"),
        help="shrink a real model's config, from one tensor-parallel size to another",
    )
    parser.add_argument("--overrides", type=json.loads, default={}, help="changes to the config, as JSON")
    arguments = parser.parse_args()
    path = arguments.source / "config.json"
    try:
        generate(arguments.source, arguments.dest, arguments.seed, arguments.shrink, arguments.overrides)
    except (OSError, json.JSONDecodeError) as error:
        parser.exit(2, f"cannot read {path}: {error}\n")
    except UnsupportedModelError as error:
        parser.exit(2, f"{' '.join(str(error).split())}\n")


if __name__ == "__main__":
    main()
