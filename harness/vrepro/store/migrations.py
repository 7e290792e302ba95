"""Fills in what the records of earlier releases lack. No other module knows of those."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from vrepro.errors import InputError, Origin
from vrepro.records import Phase, Result
from vrepro.scenario import dump_yaml
from vrepro.scenario.load import FULL
from vrepro_backends.emulation.config import Config

# How the first release began its titles. These texts are frozen: today's messages may differ freely.
_OLD_TITLES = {
    ("the job was stopped", "interrupted", "stopped before another node"): Origin.CANCELLED,
    ("the node is unfit", "only node "): Origin.NODE,
    ("the Ray job ended", "the job was silent", "the lease ended"): Origin.CLUSTER,
    ("cannot reach Ray", "Ray at "): Origin.CLUSTER,
}


def with_profile(scenario: str, profile: str) -> str:
    """The first release left the profile out of a stored scenario."""
    is_named = profile == FULL or re.search("(?m)^profile:", scenario)
    return scenario if is_named else scenario + dump_yaml({"profile": profile})


def with_sweep_fields(sweep: dict[str, Any], stored: Callable[[str], Result]) -> dict[str, Any]:
    if "standing" in sweep:
        return sweep
    for gap in sweep.get("untestable", ()):
        gap["is_excused"] = sweep["outcome"] != "untested"
    for change in sweep.get("changes", ()):
        if change.get("culprit") and not (change.get("bisect_note") or "").startswith(
            ("It was ", "Tonight's")
        ):
            change["bisect_note"] = f"The first build that shows it is {change['culprit']}."
    for cell in (cell for cell in sweep["cells"] if "verdict" not in cell):
        runs = []
        for run in cell["runs"]:
            with contextlib.suppress(InputError):
                runs.append(stored(run))
        verdicts = {run.verdict for run in runs} - {"untestable"}
        cell["verdict"] = (
            "flaky" if len(verdicts) > 1 else next(iter(verdicts), "untestable" if runs else None)
        )
        by_spec = (asked for asked, spec in sweep["builds"].items() if spec == cell["build"])
        cell["asked"] = next(
            iter([*(run.night.build for run in runs if run.night), *by_spec, *sweep["builds"]]), None
        )
    return sweep


def with_result_fields(result: Result) -> Result:
    result = _with_emulation(result)
    if (night := result.night) and "is_branch" not in night.model_fields_set:
        night.is_branch = "@" in night.build and not re.search("[~^]|HEAD$", night.build.rpartition("@")[2])
    if not (failure := result.failure) or "origin" in failure.model_fields_set:
        return result
    has_run = any(step.name == failure.step and step.seconds is not None for step in result.steps)
    phases = {phase.value: phase for phase in Phase if not has_run}
    failure.phase = phases.get(failure.step, Phase.STEP) if failure.step else None
    if result.verdict == "untestable":
        origins = (origin for starts, origin in _OLD_TITLES.items() if failure.title.startswith(starts))
        failure.origin = next(origins, Origin.CLUSTER if failure.phase is Phase.CLUSTER else Origin.BUILD)
    return result


def _with_emulation(result: Result) -> Result:
    """Earlier releases told the described GPU what to do through variables, which `env` still holds."""
    env: dict[str, Any] = result.env
    if result.emulation or not result.hardware.described:
        return result
    dry = json.loads(env.get("VREPRO_DRY", "{}"))
    result.emulation = Config(
        gpu=result.hardware.described,
        mode="dry" if "VREPRO_DRY" in env else "cuda" if result.hardware.gpus else "cpu",
        memory_check=env.get("VREPRO_MEMORY_CHECK") != "0",
        compile=dry.get("compile", env.get("VREPRO_TORCH_COMPILE") == "1"),
        rank=dry.get("rank"),
        hf_config=env.get("VREPRO_HF_CONFIG"),
        op_sources=env.get("VREPRO_OP_SOURCES"),
        aiter=env.get("VREPRO_AITER"),
    )
    return result
