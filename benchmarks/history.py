"""Runs the reported bugs on the releases that had them and on those that did not, and prints the table.

Exits 1 if any verdict or cause is not the one that the report calls for.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from vrepro.cluster.cluster import Cluster
from vrepro.paths import shipped_scenarios
from vrepro.report import figures, markdown
from vrepro.runs import Runner, plan_run
from vrepro.scenario import load_scenario


@dataclass(frozen=True)
class Row:
    scenario: str
    build: str
    fails_with: str | None = None
    """What the cause must say; None for a pass."""
    patches: tuple[str, ...] = ()


BOOT_FIX, TAIL_FIX = "declare-topk-hook.patch", "skip-tail-slot-mapping.patch"
ROWS = [
    Row("glm-boot", "0.30.0", "has no attribute 'record_logical_topk_ready'"),
    Row("glm-boot", "0.31.0"),
    Row("glm-boot", "0.30.0", patches=(BOOT_FIX, TAIL_FIX)),
    Row("glm-prefill-16k", "0.30.0", "_compute_slot_mappings_kernel", patches=(BOOT_FIX,)),
    Row("glm-prefill-16k", "0.30.0", patches=(BOOT_FIX, TAIL_FIX)),
    Row("glm-prefill-16k", "0.31.0"),
    Row("indexer-kv-size", "0.31.0", "kv_cache_gib"),
    Row("indexer-kv-size", "0.32.0"),
    Row("device-placement", "0.21.0", "cuda"),
    Row("device-placement", "0.23.0"),
    Row("block-size-validation", "0.17.1"),
    Row("block-size-validation", "0.18.0", "TRITON_MLA"),
    Row("block-size-validation", "0.19.0"),
    Row("shared-expert-routing", "0.13.0"),
    Row("shared-expert-routing", "0.14.0"),
]


def run_row(row: Row, runner: Runner) -> list[str]:
    patches = [shipped_scenarios() / "patches" / name for name in row.patches]
    file = load_scenario(row.scenario)
    profile = "mini" if "mini" in file.profiles else None
    plan = plan_run(
        file, runner.cluster, profile=profile, backend="upstream", build=row.build, patches=patches
    )
    result = runner.run(plan)
    title = result.failure.title if result.failure else ""
    is_right = (
        result.verdict == "fail" and row.fails_with in title if row.fails_with else result.verdict == "pass"
    )
    build = " + ".join([row.build, *result.build.patches])
    shows = title or figures.kv_cache(result.metrics) or ""
    cells = [row.scenario, build, result.verdict, shows, f"{result.seconds:.0f}", "yes" if is_right else "NO"]
    print(*cells, f"[{result.hardware}]", sep="  ", file=sys.stderr)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="only these")
    parser.add_argument("--results", type=Path, default=Path("results"))
    arguments = parser.parse_args()
    rows = [row for row in ROWS if not arguments.scenarios or row.scenario in arguments.scenarios]
    if not rows:
        parser.error(f"choose from: {', '.join(dict.fromkeys(row.scenario for row in ROWS))}")
    with Cluster() as cluster:
        table = [run_row(row, Runner(cluster, arguments.results)) for row in rows]
    print(markdown.table(["Scenario", "Build", "Verdict", "Shows", "Seconds", "As reported"], table))
    sys.exit(any(cells[-1] == "NO" for cells in table))


if __name__ == "__main__":
    main()
