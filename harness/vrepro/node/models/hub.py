"""The files that a server would fetch from Hugging Face's hub, and which of them this node lacks."""

import json
import re
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from vrepro.errors import Origin, UntestableError
from vrepro.paths import model_cache
from vrepro.scenario import Scenario
from vrepro.syntax.flags import as_mapping

_NAME = re.compile(r"(?!mini/)\w[\w.-]*/[\w.-]+")
_SMALL_FILES = (".json", ".py", ".txt", ".model", ".tiktoken", ".jinja")
# The formats that vLLM's default loader reads. The others fetch their own files, or none.
_READS_WEIGHTS = ("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor")
_CONSOLIDATED = "consolidated"
_PAUSES, _LONGEST_PAUSE = (1, 4, 15, 40), 300  # seconds

T = TypeVar("T")


class DownloadError(UntestableError):
    def __init__(self, says: str, fix: str) -> None:
        super().__init__(f"{says}; {fix}")
        self.says, self.fix = says, fix


class FullDiskError(DownloadError):
    origin = Origin.NODE


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str | None = None
    load_format: str = "auto"
    download_dir: str | None = None

    def cache(self, env: Mapping[str, str]) -> Path:
        return Path(self.download_dir or env.get("HF_HUB_CACHE") or model_cache(env) / "hub")

    def hub_options(self, env: Mapping[str, str]) -> dict[str, Any]:
        """The library itself sees only the node's variables, and not the scenario's."""
        options = {
            "revision": self.revision,
            "token": env.get("HF_TOKEN"),
            "endpoint": env.get("HF_ENDPOINT"),
        }
        return options | {"repo_id": self.name, "cache_dir": self.cache(env)}


def hub_models(scenario: Scenario) -> list[HubModel]:
    """The model and its draft model, if they are given by their names on the hub."""
    flags = scenario.flags
    if scenario.dry or not scenario.needs_server or scenario.env.get("VLLM_USE_MODELSCOPE"):
        return []
    named = [(scenario.model, flags.get("revision"))]
    if draft := as_mapping(flags.get("speculative-config")):
        named.append((draft.get("model"), draft.get("revision")))
    load_format, folder = str(flags.get("load-format", "auto")), flags.get("download-dir")
    return [
        HubModel(name, revision and str(revision), load_format, folder and str(folder))
        for name, revision in named
        if isinstance(name, str) and _NAME.fullmatch(name)
    ]


def _weights_among(names: Iterable[str], load_format: str) -> list[str]:
    """vLLM reads only one of the formats that a repository has, in this order."""
    names = list(names) if load_format in _READS_WEIGHTS else []
    tensors = [name for name in names if name.endswith(".safetensors")]
    mistrals = [name for name in tensors if name.startswith(_CONSOLIDATED)]
    formats = [mistrals] if load_format in ("auto", "mistral") else []
    formats += [[name for name in tensors if name not in mistrals]]
    formats += [[name for name in names if name.endswith(suffix)] for suffix in (".bin", ".pt")]
    return next(filter(None, formats), [])


def _is_whole_in_cache(model: HubModel, env: Mapping[str, str]) -> bool:
    """Judged with no hub, by the index that lists the shards."""
    from huggingface_hub import try_to_load_from_cache

    configs = (
        try_to_load_from_cache(model.name, name, model.cache(env), model.revision)
        for name in ("config.json", "params.json")
    )
    if not (config := next((found for found in configs if isinstance(found, str)), None)):
        return False
    folder = Path(config).parent
    weights = _weights_among((path.name for path in folder.iterdir() if path.exists()), model.load_format)
    if model.load_format not in _READS_WEIGHTS:
        return True
    for index in folder.glob("*.index.json"):
        if (shards := set(json.loads(index.read_bytes())["weight_map"].values())) & set(weights):
            return all((folder / shard).exists() for shard in shards)
    return bool(weights) and not any(re.search(r"\d+-of-\d+", name) for name in weights)


def _busy_answer(error: BaseException | None) -> Any:
    """The Hub's response, if it is one that a later try may not get."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None and (response.status_code == 429 or response.status_code >= 500):
            return response
        error = error.__cause__
    return None


def patiently(ask: Callable[[], T]) -> T:
    """Asks again while the Hub is busy, after the pause that it names."""
    for pause in _PAUSES:
        try:
            return ask()
        except Exception as error:
            if (response := _busy_answer(error)) is None:
                raise
            asked = response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause)
    return ask()


def _ask_hub(model: HubModel, env: Mapping[str, str]) -> dict[str, int]:
    import huggingface_hub as hub

    if env.get("HF_HUB_OFFLINE", "0") not in ("", "0"):
        raise hub.errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
    api = hub.HfApi(env.get("HF_ENDPOINT"), env.get("HF_TOKEN"))
    files = api.model_info(model.name, revision=model.revision, timeout=30).siblings or []
    names = [file.rfilename for file in files if "/" not in file.rfilename]
    wanted = [name for name in names if name.endswith(_SMALL_FILES)] + _weights_among(
        names, model.load_format
    )
    found = (hub.hf_hub_download(filename=name, dry_run=True, **model.hub_options(env)) for name in wanted)
    return {file.filename: file.file_size or 0 for file in found if file.will_download}


def missing_files(model: HubModel, env: Mapping[str, str]) -> dict[str, int]:
    """Their sizes by name. Raises `DownloadError` if they cannot be had, or would not fit."""
    from huggingface_hub import errors

    if Path(model.name).exists():
        return {}
    is_whole = _is_whole_in_cache(model, env)
    try:
        missing = _ask_hub(model, env) if is_whole else patiently(lambda: _ask_hub(model, env))
    except (errors.HTTPError, OSError, ValueError) as error:
        if is_whole:
            return {}
        if (response := _busy_answer(error)) is not None:
            says = f"the hub is busy, and keeps answering {response.status_code} for {model.name}"
            raise DownloadError(says, "run again later; with HF_TOKEN set, it allows more requests") from None
        if isinstance(error, errors.HfHubHTTPError):
            says = f"the hub refuses {model.name} with status {error.response.status_code}"
            raise DownloadError(says, "check its name and licence, and HF_TOKEN") from None
        says = f"{model.name} is not whole in {model.cache(env)}, and cannot be fetched ({error})"
        raise DownloadError(says, f"run `hf download {model.name}` there, from a machine that can") from None
    folder = model.cache(env).absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if (needed := sum(missing.values())) > free:
        says = f"{model.name} needs {needed / 1e9:.1f} GB more, and {folder} has {free / 1e9:.1f} GB free"
        raise FullDiskError(says, "free some space, or point HF_HOME at a larger disk")
    return missing
