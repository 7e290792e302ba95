"""A stand-in tokenizer of one token a byte, with every marker that the build's code for the model names."""

import json
import re
from argparse import Namespace
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vrepro_backends import events
from vrepro_backends.emulation import inventions

from .folder import read_config

_REAL_ONES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "*.tiktoken",
    "tiktoken.model",
)
_MARKER = re.compile(r"<[|｜][^\s<>{}\"'\\]{1,40}[|｜]>|</?[a-z_]{1,30}(?::[a-z_]{1,30})?>|\[[A-Z_/]{3,20}\]")
# As in `image_token = "<|image_pad|>"`, or in a parameter's default.
_NAMED_MARKER = re.compile(rf"(\w+)_(?i:token|placeholder)\b[^\n\"]{{0,30}}=[\s(]*\"({_MARKER.pattern})\"")
_SIBLING = re.compile(r"^from \.(\w+) import", re.MULTILINE)
_OWN_PROCESSOR = re.compile(r"vllm\.transformers_utils\.processors\.(\w+)")
_ID_KEY = re.compile(r"(\w+_token)_(?:id|index)")
# Written with the content's parts, so that vLLM puts its own placeholder in the text for each image.
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def _package(name: str) -> Path:
    return Path(next(iter(find_spec(name).submodule_search_locations)))  # type: ignore[union-attr,arg-type]


def _processors_of(files: list[Path]) -> Iterator[Path]:
    """Those of vLLM's own processors that the model's files import, or the models that they build on."""
    files = list(filter(Path.is_file, files))
    siblings = (file.with_name(f"{name}.py") for file in files for name in _SIBLING.findall(file.read_text()))
    for file in filter(Path.is_file, [*siblings, *files]):
        for name in _OWN_PROCESSOR.findall(file.read_text()):
            yield _package("vllm") / "transformers_utils" / "processors" / f"{name}.py"


def _sources(config: dict[str, Any], args: Namespace) -> Iterator[Path]:
    """The code that may look a marker up: the model's in vLLM, its processor's, and the parsers'."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
    from vllm.model_executor.models.registry import ModelRegistry

    for architecture in config.get("architectures") or ():
        if module := getattr(ModelRegistry.models.get(architecture), "module_name", None):
            path = _package("vllm").joinpath(*module.split(".")[1:])
            own = list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
            yield from (*_processors_of(own), *own)
    if processor := PROCESSOR_MAPPING_NAMES.get(config.get("model_type")):
        files = _package("transformers").glob("models/*/processing_*.py")
        yield from (
            file
            for file in files
            if file.stem.replace("_", "")
            == f"processing{processor.removesuffix('Processor').replace('_', '').lower()}"
        )
    if getattr(args, "reasoning_parser", None) or getattr(args, "tool_call_parser", None):
        for parsers in ("reasoning", "tool_parsers", "parser"):
            yield from (_package("vllm") / parsers).rglob("*.py")


def _named_ids(config: dict[str, Any]) -> dict[str, int]:
    """Such as `{"image_token": 151655}`."""
    ids: dict[str, int] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            ids = _named_ids(value) | ids
        elif (match := _ID_KEY.fullmatch(key)) and isinstance(
            first := value[0] if isinstance(value, list) and value else value, int
        ):
            ids[match[1]] = first
    return ids


def _vocabulary(config: dict[str, Any], code: str, size: int) -> tuple[list[str], dict[str, str], list[str]]:
    """All tokens by id, the markers that have a role, and all markers."""
    from tokenizers.pre_tokenizers import ByteLevel

    markers, named = (
        sorted(set(_MARKER.findall(code))),
        {stem.lower(): text for stem, text in _NAMED_MARKER.findall(code)},
    )
    placed: dict[int, str] = {}
    roles = {}
    for role, number in _named_ids(config).items():
        stem = role.removesuffix("_token")
        text = named.get(stem) or next((one for one in markers if one.strip("<|｜>") == stem), f"<|{stem}|>")
        if 0 <= number < size and text not in placed.values():
            roles[role] = placed.setdefault(number, text)
    roles.setdefault("eos_token", "<|eos|>")
    free = [number for number in range(size) if number not in placed]
    placed |= zip(free, sorted(ByteLevel.alphabet()), strict=False)
    unplaced = sorted({*markers, *roles.values()} - set(placed.values()))
    placed |= zip(reversed(free[256:]), unplaced, strict=False)
    # Each id needs a text, since the sampler may give any.
    tokens = [placed.get(number, f"t{number}") for number in range(size)]
    return tokens, roles, sorted({*markers, *roles.values()} & set(placed.values()))


def provide(model: Path, args: Namespace) -> None:
    """Unless the folder has a tokenizer."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    if any(file for pattern in _REAL_ONES for file in model.glob(pattern)):
        return
    config = read_config(model)
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    size = max(
        (one["vocab_size"] for one in sections if isinstance(one.get("vocab_size"), int)), default=1024
    )
    code = "\n".join(file.read_text() for file in _sources(config, args) if file.is_file())
    tokens, roles, markers = _vocabulary(config, code, size)
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(model / "tokenizer.json"))
    usual = {role: text for role, text in roles.items() if role in ("bos_token", "eos_token", "pad_token")}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE, **usual}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    inventions.note_file("tokenizer")
    events.deviation("The model's tokenizer is not at hand; a stand-in made one token of each byte.")
