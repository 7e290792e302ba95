"""A report is a stranger's text. Only settings that are known to be plain switches, numbers or choices run.

The build says which of its flags, JSON keys and variables have such a type. The other libraries have no
such list, so theirs is here. Free text never gets through, but for the few kinds in `_TEXT`.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from vrepro.importer.settings import Settings, flags_of, settings_of, spelled, variables_of, with_settings
from vrepro.importer.vocabulary import Values, Vocabulary

_NUMBERS = (
    *(
        "AITER_CUSTOM_AR_MAX_SIZE",
        "AITER_ENABLE_VSKIP",
        "AITER_KSPLIT",
        "AITER_LOG_MORE",
        "AITER_ONLINE_TUNE",
    ),
    *("AITER_MXFP4_INTERMEDIATE", "AITER_UNIFIED_ATTN_SHORT_QUERY_3D", "AITER_USE_FLYDSL_MOE_SORTING"),
    *("AITER_BYPASS_TUNE_CONFIG", "AITER_LOG_TUNED_CONFIG", "AITER_MLA_PERSISTENT", "AITER_USE_NT"),
    *("AMD_LOG_LEVEL", "AMD_SERIALIZE_COPY", "AMD_SERIALIZE_KERNEL", "AMDGCN_USE_BUFFER_OPS"),
    *("GPU_MAX_HW_QUEUES", "HIP_FORCE_DEV_KERNARG", "HIP_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING"),
    *("HSA_ENABLE_IPC_MODE_LEGACY", "HSA_ENABLE_SDMA", "HSA_FORCE_FINE_GRAIN_PCIE", "HSA_NO_SCRATCH_RECLAIM"),
    *("HSA_XNACK", "NCCL_CUMEM_ENABLE", "NCCL_IB_DISABLE", "NCCL_MAX_NCHANNELS", "NCCL_MIN_NCHANNELS"),
    *("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "RCCL_MSCCL_ENABLE", "RCCL_MSCCLPP_ENABLE", "OMP_NUM_THREADS"),
    *(
        "SAFETENSORS_FAST_GPU",
        "TORCH_BLAS_PREFER_HIPBLASLT",
        "TORCH_NCCL_BLOCKING_WAIT",
        "ROCBLAS_USE_HIPBLASLT",
    ),
    *("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "FLASH_ATTENTION_TRITON_AMD_ENABLE"),
)
_NAME = r"[A-Za-z]\w{0,60}"  # of something that vLLM looks up in a table of its own
# vLLM imports a draft model whose name has a dot and no slash, as a class.
_HUB_NAME = r"\w[\w.-]{0,95}/\w[\w.-]{0,95}|\w[\w-]{0,95}"
_OP = r"[+-]?\w{1,80}(?:::\w{1,80})?"
_TEXT = {
    name: re.compile(pattern, re.ASCII)
    for pattern, names in {
        _NAME: (
            *(
                "--reasoning-parser",
                "--tool-call-parser",
                "--tokenizer-mode",
                "--chat-template-content-format",
            ),
            *("--spec-method", "--speculative-config.quantization", "--kv-cache-dtype-skip-layers"),
            *("VLLM_ATTENTION_BACKEND", "VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE", "NCCL_ALGO", "NCCL_PROTO"),
        ),
        _HUB_NAME: ("--tokenizer", "--spec-model", "--speculative-config.model"),
        _OP: ("--compilation-config.custom_ops", "--compilation-config.splitting_ops"),
        r"(?i)debug|info|warn(?:ing)?|error|version": ("VLLM_LOGGING_LEVEL", "NCCL_DEBUG"),
        r"auto|dummy|hf|mistral|vllm|(?:fast)?safetensors": ("--load-format", "--config-format"),
        r"auto|vllm": ("--generation-config", "--max-model-len"),
        r"[\w./][\w./:-]{0,200}": ("--served-model-name",),
        r"\d{1,2}\.\d\.\d{1,2}": ("HSA_OVERRIDE_GFX_VERSION",),
        r"\d{1,3}(?:,\d{1,3}){0,63}": ("VLLM_PP_LAYER_PARTITION",),
        r"expandable_segments:(?:True|False)": tuple(
            f"PYTORCH_{of}ALLOC_CONF" for of in ("", "HIP_", "CUDA_")
        ),
    }.items()
    for name in names
}
# Their keys are the model's and not vLLM's. A key may hold a number, a switch, or more such keys.
_OPEN_JSON = (
    *("--hf-overrides", "--limit-mm-per-prompt", "--mm-processor-kwargs", "--default-chat-template-kwargs"),
    "--override-generation-config",
)
_IN_OPEN_JSON = re.compile(r"-?[\d.e-]{1,30}|True|False|None|yarn|linear|dynamic|default")
_PLAIN = Values(is_switch=True, is_number=True)
# A switch or a number that has one of these words in its name trusts, opens, joins or writes something.
_POWERS = {
    *("trust", "insecure", "remote", "usage", "track", "modelscope", "ray", "grpc", "ssl", "headless"),
    *(
        "port",
        "nnodes",
        "node",
        "external",
        "lb",
        "elastic",
        "profiler",
        "dump",
        "save",
        "precompiled",
    ),
    *("runtime", "dev", "redirects", "rust", "clean", "trace", "traces", "credentials"),
}
_OTHER_MACHINES = re.compile(r"(?:.*-(?:transfer|events|manager|share)-config|kv-offloading-backend)\b.*")
_ON_THIS_MACHINE = ("mp", "uni")
_CHOSEN_BY_THE_RUN = re.compile(r"--(?:host|port)|(?:HIP|CUDA|ROCR)_VISIBLE_DEVICES")
_TRANSFER_CHOICES = re.compile(
    r"True|False|true|false|-?[\d.]{1,20}|fail|recompute|kv_both|cuda|cpu|rdma|xgmi|UCX|pull|push"
)
_SAFE_TASKS = ("gsm8k",)


@dataclass
class Guarded:
    settings: Settings = field(default_factory=dict)
    withheld: list[str] = field(default_factory=list)
    """What only `--trust` lets run."""
    unknown: list[str] = field(default_factory=list)
    """What the build does not have, or does not take."""


def _has_a_power(name: str, value: Any) -> bool:
    if re.match(r"--no-(?!disable-)", name) and value is True:
        return False
    if name.endswith("-executor-backend") or name == "--data-parallel-backend":
        return value not in _ON_THIS_MACHINE
    return bool(_OTHER_MACHINES.fullmatch(name[2:]) or _POWERS.intersection(re.split(r"[_.-]", name.lower())))


def _is_open_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(key.isidentifier() and _is_open_json(item) for key, item in value.items())
    return (
        all(map(_is_open_json, value))
        if isinstance(value, list)
        else bool(_IN_OPEN_JSON.fullmatch(str(value)))
    )


def _allowed(name: str, value: Any, values: Values | None, guarded: Guarded) -> Any:
    """The part of the value that may run, or None."""
    if values is None and name not in _TEXT:
        is_of_the_build = name.startswith(("--", "VLLM_"))
        (guarded.unknown if is_of_the_build else guarded.withheld).append(name)
        return None
    values = values or Values()
    if _has_a_power(name, value):
        guarded.withheld.append(name)
        return None
    if isinstance(value, dict) and name in _OPEN_JSON:
        kept = {key: item for key, item in value.items() if _is_open_json({key: item})}
        guarded.withheld += [f"{name}.{key}" for key in value if key not in kept]
        return kept or None
    if isinstance(value, dict) and values.keys:
        items = ((key, _allowed(f"{name}.{key}", value[key], values.keys.get(key), guarded)) for key in value)
        return {key: item for key, item in items if item is not None} or None
    texts = map(str, value if isinstance(value, list) else [value])
    if values.takes(value) or (name in _TEXT and all(map(_TEXT[name].fullmatch, texts))):
        return value
    if values == Values() or not re.fullmatch(r"[\w-]*", str(value)):
        guarded.withheld.append(name)
    else:
        guarded.unknown.append(spelled(name, value))
    return None


def guarded_settings(settings: Settings, vocabulary: Vocabulary) -> Guarded:
    guarded = Guarded()
    for written, value in settings.items():
        name = f"--{vocabulary.whole_name(written[2:])}" if written.startswith("--") else written
        if _CHOSEN_BY_THE_RUN.fullmatch(name):
            continue
        if name.startswith("--"):
            values = vocabulary.flag(name[2:])
        else:
            is_vllms = name.startswith("VLLM_")
            values = vocabulary.variables.get(name) if is_vllms else _PLAIN if name in _NUMBERS else None
        if (allowed := _allowed(name, value, values, guarded)) is not None:
            guarded.settings[name] = allowed
    return guarded


def _is_safe_step(step: dict[str, Any]) -> bool:
    """A test or an evaluation task may run a model's code, or a data set's."""
    if task := step.get("eval"):
        return task["task"] in _SAFE_TASKS and _is_open_json(
            {key: task[key] for key in task if key != "task"}
        )
    return step.keys() <= {"requests", "bench"}


def _with_guarded_servers(
    scenario: dict[str, Any], vocabulary: Vocabulary, guarded: Guarded
) -> dict[str, Any]:
    """They hold no address, since a run chooses those, and a router gets only a known policy."""
    servers = {}
    for name, server in scenario["servers"].items():
        own = guarded_settings(settings_of(server), vocabulary)
        guarded.withheld += own.withheld
        guarded.unknown += own.unknown
        kept = server | {"flags": flags_of(own.settings), "env": variables_of(own.settings)}
        servers[name] = {key: value for key, value in kept.items() if value}
    options = {}
    for name, value in scenario["transfer"].get("options", {}).items():
        is_plain = all(
            map(_TRANSFER_CHOICES.fullmatch, map(str, value if isinstance(value, list) else [value]))
        )
        if is_plain and not (_has_a_power(name, value) or re.search(r"path|dir|module|host|\bip", name)):
            options[name] = value
        else:
            guarded.withheld.append(f"transfer.options.{name}")
    transfer = {key: value for key, value in (scenario["transfer"] | {"options": options}).items() if value}
    return scenario | {"servers": servers, "transfer": transfer}


def guarded_scenario(scenario: dict[str, Any], vocabulary: Vocabulary) -> tuple[dict[str, Any], Guarded]:
    guarded, steps = guarded_settings(settings_of(scenario), vocabulary), scenario.get("steps", [])
    guarded.withheld += [f"the {next(iter(step))} step" for step in steps if not _is_safe_step(step)]
    if "servers" in scenario:
        scenario = _with_guarded_servers(scenario, vocabulary, guarded)
    kept = with_settings(scenario | {"steps": list(filter(_is_safe_step, steps))}, guarded.settings)
    if str(kept.get("build")).startswith("image:"):
        guarded.withheld.append(f"the image {kept.pop('build').removeprefix('image:')}")
    if "@" in kept.get("build", ""):
        del kept["build"]  # The commit may be a fork's. It is tried only if `--repo` has it on a branch.
    if not re.fullmatch(r"[\w./~@+-]*", kept.get("model", ""), re.ASCII):
        guarded.withheld.append(f"the model {kept.pop('model')}")
    return kept, guarded
