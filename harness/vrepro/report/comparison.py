"""Two runs side by side, as the Markdown for a pull request."""

import json
from collections.abc import Iterator
from typing import Any

from vrepro.judge.gates import StoredRun, kernel_gates
from vrepro.records import Result
from vrepro.report import figures, markdown

_NOT_MEASURED = "–"
_DIFFERENT_IN_EVERY_RUN = (
    "VLLM_CACHE_ROOT",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTHONPATH",
    "VREPRO_OP_SOURCES",
)


def _outcome(result: Result) -> dict[str, str | None]:
    setting = {
        "vLLM": str(result.build),
        "verdict": result.verdict,
        "cause": figures.cause(result),
    }
    return setting | figures.measured(result) | {"hardware": str(result.hardware)}


def _setting(result: Result) -> dict[str, Any]:
    chosen = {job: ", ".join(names) for job, names in result.kernels.items()} or result.backends
    return {
        "backend": result.backend,
        "model": result.model,
        **figures.versions(result.build),
        **{f"--{name}": value for name, value in result.flags.items()},
        **{name: value for name, value in result.env.items() if name not in _DIFFERENT_IN_EVERY_RUN},
        **{f"chosen for {role}": name for role, name in chosen.items()},
        **{f"ran {op}": ", ".join(names) for op, names in result.ops.items()},
    }


def differences(before: Result, after: Result) -> dict[str, tuple[Any, Any]]:
    old, new = _setting(before), _setting(after)
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}


def _cell(value: Any) -> str:
    return _NOT_MEASURED if value is None else value if isinstance(value, str) else json.dumps(value)


def _changes(before: Result, after: Result) -> Iterator[str]:
    old, new = before.metrics, after.metrics
    runs = [StoredRun(result, lambda _: []) for result in (before, after)]
    if old.kv_cache_gib and new.kv_cache_gib and old.kv_cache_gib != new.kv_cache_gib:
        share = new.kv_cache_gib / old.kv_cache_gib - 1
        yield f"KV cache {new.kv_cache_gib - old.kv_cache_gib:+.2f} GiB ({share:+.1%})."
    shifts = (gate.shift(*runs) for gate in kernel_gates(*runs) if all(map(gate.is_measured, runs)))
    yield from (f"{markdown.plain(shift.title)}." for shift in shifts if shift)
    if old.accuracy is not None and new.accuracy is not None and old.accuracy != new.accuracy:
        yield f"Accuracy {new.accuracy - old.accuracy:+.4f}."


def comparison_markdown(before: Result, after: Result, commands: list[str]) -> str:
    old, new = _outcome(before), _outcome(after)
    rows = [[name, _cell(old[name]), _cell(new[name])] for name in old if old[name] or new[name]]
    differing = [[name, *map(_cell, pair)] for name, pair in differences(before, after).items()]
    unchecked = dict.fromkeys([*before.hardware.unchecked, *after.hardware.unchecked])
    parts = [
        f"### {markdown.plain(f'{after.scenario} ({after.profile}): {before.verdict} → {after.verdict}')}",
        markdown.table(["", "Before", "After"], rows),
        " ".join(_changes(before, after)),
        markdown.table(["What differs", "Before", "After"], differing)
        if differing
        else "Versions, flags, environment and chosen backends are otherwise the same.",
        markdown.code_block("\n".join(commands), "sh"),
        markdown.plain(" ".join(unchecked)),
    ]
    return "\n\n".join(filter(None, parts))
