"""`python -m vrepro_backends.miniature SOURCE DEST`"""

import argparse
import json
import shutil
from pathlib import Path

from safetensors.torch import save_file

from .tokenizer import VOCABULARY_SIZE, write_tokenizer
from .weights import ARCHITECTURES, random_weights


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vrepro_backends.miniature", description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with a config.json")
    parser.add_argument("dest", type=Path, help="the folder to write the model into")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    path = arguments.source / "config.json"
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        if config["architectures"][0] not in ARCHITECTURES:
            parser.error(f"{path}: the architecture must be one of {', '.join(ARCHITECTURES)}.")
        if config["vocab_size"] < VOCABULARY_SIZE:
            parser.error(f"{path}: vocab_size must be at least {VOCABULARY_SIZE}, for the byte tokenizer.")
        weights = random_weights(config, arguments.seed)
    except (OSError, json.JSONDecodeError) as error:
        parser.error(f"cannot read {path}: {error}")
    except KeyError as key:
        parser.error(f"{path} lacks {key}: a miniature's config must spell out every size.")

    arguments.dest.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, arguments.dest / path.name)
    save_file(weights, arguments.dest / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(arguments.dest, config["vocab_size"])


if __name__ == "__main__":
    main()
