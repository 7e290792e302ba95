"""Turns the arguments of `vllm serve` into those of a dry run, once vLLM has parsed them as given."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vrepro_backends import events
from vrepro_backends.emulation.blame import reported_as_untestable
from vrepro_backends.emulation.config import config
from vrepro_backends.patching import change

from . import folder, processor, tokenizer

_FILES_OF_THE_REPORTER = ("tokenizer", "hf_config_path", "chat_template", "generation_config")
_SPREAD_OVER_PROCESSES = (
    "data_parallel_rank",
    "data_parallel_start_rank",
    "data_parallel_size_local",
    "data_parallel_external_lb",
    "data_parallel_hybrid_lb",
    "model_loader_extra_config",
)
_READ_SAFETENSORS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
_is_dry = False


def _drop(args: Namespace, name: str, why: str, default: object = None) -> None:
    events.deviation(f"--{name.replace('_', '-')} was left out: {why}.")
    setattr(args, name, default)


def _make_dry(args: Namespace) -> None:
    name = getattr(args, "model_tag", None) or args.model
    source, trusted = config().hf_config or name, bool(args.trust_remote_code)
    if not (loads := args.load_format in _READ_SAFETENSORS):
        events.unchecked(f"The weights were dummies, since the load format is {args.load_format}.")
    model = folder.gather(source, args.revision if source == name else None, trusted=trusted, loads=loads)
    if source != name:
        events.deviation(f"The config of {name} was read from {source}.")
    for flag in _FILES_OF_THE_REPORTER:
        value = getattr(args, flag, None)
        if value and value.startswith(("/", "./")) and not Path(value).exists():
            _drop(
                args, flag, f"{value} is not on this machine", "auto" if flag == "generation_config" else None
            )
    for flag in _SPREAD_OVER_PROCESSES:
        if getattr(args, flag, None) not in (None, False, {}):
            _drop(
                args,
                flag,
                "a dry run is one process with no weights",
                {} if flag.endswith("config") else None,
            )
    args.served_model_name = args.served_model_name or [name]
    args.model = args.model_tag = str(model)
    args.load_format, args.api_server_count, args.revision = "dummy", 1, None
    draft = (args.speculative_config or {}).get("model")
    if draft == name:
        args.speculative_config["model"] = args.model
    elif draft and "/" in draft:
        args.speculative_config["model"] = str(folder.gather(draft, trusted=trusted, loads=loads))
    if not args.tokenizer:
        tokenizer.provide(model, args)
    processor.provide(model, args)


def serve(command: Callable[[Namespace], Any], args: Namespace) -> Any:
    global _is_dry
    with reported_as_untestable():
        if not _is_dry:
            _is_dry = True
            _make_dry(args)
        return command(args)


def one_engine(create_config: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    vllm_config = create_config(*args, **kwargs)
    parallel = vllm_config.parallel_config
    vars(parallel)["dry_data_parallel_size"] = parallel.data_parallel_size
    for name in ("data_parallel_size", "data_parallel_size_local"):
        change(parallel, name, 1, "only the worker knows of other replicas.")
    return vllm_config
