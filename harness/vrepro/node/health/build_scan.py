"""What of a build the described GPU cannot serve, from a scan of its sources."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from vrepro.builds import prepare_build
from vrepro.builds.cache import Cache
from vrepro.node.health.checks import HealthCheck
from vrepro.node.health.hardware import allocate_gpus
from vrepro.node.server.launch import plan_launch
from vrepro.process.scratch import scratch_folder
from vrepro.process.tools import run_tool
from vrepro.scenario import parse_scenario


@dataclass(frozen=True)
class _Gap:
    check: str
    means: str
    """Follows the number of names."""
    breaks_runs: bool = False


_GAPS = {
    "broken_patches": _Gap(
        "patch targets", "are gone, so a run that imports their module is untestable", True
    ),
    "unused_patches": _Gap("patch targets", "are absent, and skipped: their code may have moved"),
    "aiter_without_rows": _Gap("AITER", "have no stand-in; a dry run gets past those that vLLM can fake"),
    "aiter_without_values": _Gap("AITER", "work only in a dry run"),
    "ops_without_shapes": _Gap("compiled ops", "work in no run, since what they return is unknown"),
    "ops_without_values": _Gap("compiled ops", "work only in a dry run"),
    "packages": _Gap("packages", "of its ROCm image are not here"),
}


def scan_build(spec: str, cache: Cache) -> dict[str, list[str]]:
    """The names in each kind of gap."""
    scenario = parse_scenario("{name: scan, model: any/model}").resolve("dry")
    with scratch_folder() as scratch:
        launch = plan_launch(
            scenario, prepare_build(spec, [], cache), allocate_gpus(scenario), cache, scratch
        )
        command = (launch.build.python, "-m", "vrepro_backends.emulation.scan")
        output = run_tool(command, f"scan {launch.build.spec}", cwd=scratch, env=launch.env)
        return json.loads(output.splitlines()[-1]) | {"packages": sorted(launch.modules.identity.absent)}


def findings_of(gaps: dict[str, list[str]]) -> Iterator[HealthCheck]:
    for kind, gap in _GAPS.items():
        if names := gaps[kind]:
            listed = textwrap.indent(textwrap.fill(" ".join(names), 100, break_long_words=False), " " * 4)
            says = f"{len(names)} {gap.means}:\n{listed}"
            yield HealthCheck(check=gap.check, level="error" if gap.breaks_runs else "warning", says=says)
