"""Gathers a model's small files, from a folder or from the Hub, and never its weights."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from vrepro_backends import events
from vrepro_backends.emulation import inventions
from vrepro_backends.model_files import (
    CODE,
    HEADERS,
    SMALL_FILES,
    WEIGHT_INDEXES,
    headers_in,
    is_small_file,
    stored_headers,
    with_few_experts,
)
from vrepro_backends.patching import Function

FIX = "give a folder that holds its config.json with --hf-config"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def _download(name: str, revision: str | None, *, with_code: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    left_out = [WEIGHT_INDEXES, "*/*", *([] if with_code else [CODE])]
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=list(SMALL_FILES), ignore_patterns=left_out
            )
        )
    except errors.GatedRepoError:
        raise events.untestable(f"{name} is gated; accept its terms and set HF_TOKEN, or {FIX}") from None
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        raise events.untestable(f"cannot get the config of {name} from the Hub; {FIX}\n{error}") from None


def _headers_on_hub(name: str, commit: str) -> str:
    """As JSON. They take a request for each shard, so they are kept."""
    from huggingface_hub import cached_assets_path, get_safetensors_metadata

    try:
        if (kept := cached_assets_path("vrepro", name, commit) / HEADERS).exists():
            return kept.read_text()
        files = get_safetensors_metadata(name, revision=commit).files_metadata.values()
        headers = {key: (one.dtype, one.shape) for file in files for key, one in file.tensors.items()}
        (draft := kept.with_suffix(f".{os.getpid()}")).write_text(json.dumps(with_few_experts(headers)))
        return draft.replace(kept).read_text()
    except Exception as error:  # The library has many kinds, and the model's definition may still serve.
        events.deviation(f"The Hub gave no safetensors headers of {name} ({type(error).__name__}).")
        return "{}"


def gather(source: str, revision: str | None = None, *, trusted: bool, loads: bool) -> Path:
    """A new folder with the small files of `source`: a folder, a config file or a Hub name."""
    found = Path(source)
    if not found.exists():
        if not _HUB_NAME.fullmatch(source):
            raise events.untestable(f"the model {source} is not on this machine; {FIX}")
        found = _download(source, revision, with_code=trusted)
    # vLLM tells some models by their name, so the folder keeps it.
    folder = Path(tempfile.mkdtemp(), (found.parent if found.is_file() else Path(source)).name or "model")
    folder.mkdir()
    if found.is_file():
        shutil.copyfile(found, folder / "config.json")
    for file in found.glob("*") if found.is_dir() else ():
        if file.is_file() and is_small_file(file.name) and (trusted or not file.match(CODE)):
            shutil.copyfile(file, folder / file.name)
    config = read_config(folder, source)
    if not loads:
        (folder / HEADERS).unlink(missing_ok=True)
    elif not (folder / HEADERS).exists():
        is_local = Path(source).exists()
        headers = json.dumps(headers_in(found)) if is_local else _headers_on_hub(source, found.name)
        (folder / HEADERS).write_text(headers)
    quantization = config.get("quantization_config") or {}
    if quantization.get("quant_method") == "gptq" and not stored_headers(folder):
        # Only the headers say which modules are quantized, and older builds would take none to be.
        quantization["modules_in_block_to_quantize"] = quantization.get("modules_in_block_to_quantize") or [
            ""
        ]
    if trusted and "auto_map" in config and not any(folder.glob(CODE)):
        events.deviation(
            f"The remote code of {source} is not at hand, so vLLM's own config classes were used."
        )
        inventions.note_file(inventions.REMOTE_CODE)
        config = _without_remote_code(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def params_metadata(usual: Function, model: str, **options: Any) -> dict[str, Any]:
    if not (headers := stored_headers(Path(model))):
        return usual(model, **options)
    return {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in headers.items()}


def read_config(folder: Path, source: str = "the model") -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except FileNotFoundError:
        raise events.untestable(f"{source} has no config.json; {FIX}") from None
    except ValueError as error:
        raise events.untestable(f"the config.json of {source} is no valid JSON ({error}); {FIX}") from None
    if not isinstance(config, dict):
        raise events.untestable(f"the config.json of {source} is no mapping; {FIX}")
    return config


def _without_remote_code(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_remote_code(value) for key, value in config.items() if key != "auto_map"}
