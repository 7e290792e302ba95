"""A report is a stranger's text. Only settings that can neither load code nor name a place are kept.

Values are judged by their shape, so that a flag or variable which is new to us is safe too.
"""

import re
from typing import Any

# A number or a word, or a list of them. It has no slash, and no dot or colon as in a module's name.
_PLAIN = re.compile(r"(?:[\w+,=\[\] -]|::|[.:](?=\d)|:(?=(?:True|False)\b)){0,400}", re.ASCII)
_ADDRESS = re.compile(r"\d+\.\d+\.\d+\.\d")
# vLLM imports a draft model whose name has a dot and no slash, as a class.
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}|\w[\w-]{0,95}", re.ASCII)
_SHAPES = dict.fromkeys(("model", "tokenizer", "spec-model"), _HUB_NAME) | {
    "served-model-name": re.compile(r"[\w./][\w./:-]{0,200}", re.ASCII)
}
_FAMILIES = re.compile(
    r"(?:VLLM|AITER|HIP|HSA|ROCM|ROCR|AMD|GPU|NCCL|RCCL|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|SAFETENSORS|OMP"
    r"|HIPBLASLT|ROCBLAS|FLASH_ATTENTION|MORI|CK)_[A-Z\d_]+"
)
_UNSAFE_WORDS = {
    *("path", "paths", "dir", "directory", "folder", "file", "filename", "root", "home", "dump", "save"),
    *("lib", "libs", "library", "so", "preload", "plugin", "plugins", "module", "cls", "class", "qualname"),
    *("url", "uri", "endpoint", "endpoints", "host", "hostname", "addr", "address", "ip", "port", "ifname"),
    *("server", "remote", "insecure", "trust", "usage", "modelscope", "ray", "repo", "profiler", "ssl"),
    *("compiler", "cmd", "command", "flags", "options", "exec", "tunableop", "net", "passes"),
}
_UNSAFE_NAMES = re.compile(
    r".*(?:CACHE_MANAGER|WEIGHTS_ONLY|_MEDIA_CACHE|_ASSETS_CACHE|_REBUILD|_LOG|_TRACE|_CC|_CXX|_TOOLS\w*)(?:_LOAD)?"
    r"|auto_map|inductor_compile_config"
)
# Also by any start of the name, since vLLM's parser completes one.
_UNSAFE_FLAGS = (
    *("trust-remote-code", "trust-request-chat-template", "config", "middleware", "logits-processors"),
    *("worker-cls", "worker-extension-cls", "scheduler-cls", "model-class-overrides", "lora-modules"),
    *("tool-parser-plugin", "reasoning-parser-plugin", "io-processor-plugin", "tool-server", "chat-template"),
    *(
        "kv-transfer-config",
        "kv-events-config",
        "ec-transfer-config",
        "ec-events-config",
        "ec-manager-config",
    ),
    *("weight-transfer-config", "profiler-config", "logging-config", "log-config-file", "download-dir"),
    *("otlp-traces-endpoint", "master-addr", "data-parallel-address", "data-parallel-backend", "uds", "host"),
    *(
        "port",
        "nnodes",
        "node-rank",
        "headless",
        "grpc",
        "model-loader-extra-config",
        "kv-offloading-backend",
    ),
    *("distributed-executor-backend", "allowed-local-media-path", "hf-config-path", "model"),
)
_SAFE = {"reasoning-parser": None, "distributed-executor-backend": ("mp", "uni")}
_CHOSEN_BY_THE_RUN = ("host", "port")
_SAFE_TASKS = ("gsm8k",)


def _has_a_safe_name(name: str) -> bool:
    words = re.split(r"[_.-]", name.lower())
    return (
        bool(_PLAIN.fullmatch(name)) and _UNSAFE_WORDS.isdisjoint(words) and not _UNSAFE_NAMES.fullmatch(name)
    )


def _is_plain(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return all(_has_a_safe_name(key) and _is_plain(key, item) for key, item in value.items())
    if isinstance(value, list):
        return all(_is_plain(name, item) for item in value)
    shape = _SHAPES.get(name, _PLAIN)
    return not isinstance(value, str) or (bool(shape.fullmatch(value)) and not _ADDRESS.search(value))


def _is_safe_flag(name: str, value: Any) -> bool:
    if name.startswith("no-") and value is True:
        return True
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, str) and re.match(r"\s*-(?![\d.]+$)", item) for item in items):
        return False  # It would be read as a flag of its own.
    if name in _SAFE:
        return _is_plain(name, value) and value in (_SAFE[name] or [value])
    is_listed = any(unsafe.startswith(name) for unsafe in _UNSAFE_FLAGS)
    return not is_listed and _has_a_safe_name(name) and _is_plain(name, value)


def _is_safe_step(step: dict[str, Any]) -> bool:
    """A test or an evaluation task may run a model's code, or a data set's."""
    if task := step.get("eval"):
        return task["task"] in _SAFE_TASKS and _is_plain("", task)
    return step.keys() <= {"requests", "bench"}


def guarded(scenario: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """An imported scenario without what is unsafe, and the names of what was left out."""
    flags: dict[str, Any] = {}
    left_out = []
    for name, value in scenario.get("flags", {}).items():
        if isinstance(value, dict) and _is_safe_flag(name, {}):
            unsafe = [key for key, item in value.items() if not _is_plain("", {key: item})]
            left_out += [f"--{name}.{key}" for key in unsafe]
            flags |= {name: rest} if (rest := {key: value[key] for key in value if key not in unsafe}) else {}
        elif _is_safe_flag(name, value):
            flags[name] = value
        elif name not in _CHOSEN_BY_THE_RUN:
            left_out.append(f"--{name}")
    env = {
        name: value
        for name, value in scenario.get("env", {}).items()
        if _FAMILIES.fullmatch(name) and _has_a_safe_name(name) and _is_plain(name, value)
    }
    left_out += [name for name in scenario.get("env", {}) if name not in env]
    steps = list(filter(_is_safe_step, scenario.get("steps", [])))
    left_out += [f"the {next(iter(step))} step" for step in scenario.get("steps", []) if step not in steps]
    kept: dict[str, Any] = scenario | {"flags": flags, "env": env, "steps": steps}
    if str(kept.get("build")).startswith("image:"):
        left_out.append(f"the image {kept.pop('build').removeprefix('image:')}")
    if "@" in kept.get("build", ""):
        del kept["build"]  # The commit may be a fork's. It is tried only if `--repo` has it on a branch.
    if not re.fullmatch(r"[\w./~@+-]*", kept.get("model", ""), re.ASCII):
        left_out.append(f"the model {kept.pop('model')}")
    return {key: value for key, value in kept.items() if value}, left_out
