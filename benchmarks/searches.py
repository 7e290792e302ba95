"""What warm starts and fewer runs save, side by side. Prints one JSON row a line.

searches.py sweep FOLDER...       a sweep of dry runs of the configs there, with warm starts and with cold
searches.py bisect OTHER ARG...   `vrepro bisect ARG...` by this vrepro and by the one at the path OTHER
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from dry_runs import scenario_of
from runs import VREPRO

from vrepro.paths import cache_root
from vrepro.search.driver import WARM_STARTS_VARIABLE

SWEEP_SPEED_UP, BISECT_SPEED_UP, MOST_BISECT_RUNS = 2.0, 2.5, 9


@dataclass(frozen=True)
class Timed:
    answer: dict[str, Any]
    seconds: float


def timed(command: list[str], **variables: str) -> Timed:
    """A whole command, with an empty store and a Ray of its own."""
    with tempfile.TemporaryDirectory() as store:
        started = time.monotonic()
        done = subprocess.run(
            [*command, "--json", "--results", store],
            stdout=subprocess.PIPE,
            env=os.environ | variables | {"RAY_ADDRESS": ""},
            check=False,
        )
        seconds = time.monotonic() - started
    if not done.stdout:
        sys.exit(f"{' '.join(command)} gave no answer")
    return Timed(json.loads(done.stdout), seconds)


def compare(name: str, ours: list[Timed], theirs: list[Timed], **more: object) -> float:
    """Prints the row, and returns the speed-up."""
    new, old = (mean(one.seconds for one in side) for side in (ours, theirs))
    seconds = {"ours": round(new, 1), "theirs": round(old, 1), "speed_up": round(old / new, 2)}
    print(json.dumps({"name": name, **more, "seconds": seconds}), flush=True)
    return old / new


def findings(sweep: Timed) -> dict[str, object]:
    """All that its runs found, less the times."""
    found = {}
    for run in sweep.answer["runs"]:
        own = {key: run[key] for key in ("verdict", "backends", "ops", "patched", "checks")}
        # Which of the indexer's kernels run depends on how concurrent requests happen to be batched.
        own["kernels"] = {job: names for job, names in run["kernels"].items() if job != "indexer"}
        own |= run["metrics"] | {"signature": run["failure"] and run["failure"]["signature"]}
        found |= {f"{run['scenario']} {key}": value for key, value in own.items() if key != "boot_seconds"}
    return found


def sweep(options: argparse.Namespace) -> bool:
    models = [file.parent for folder in options.folders for file in sorted(folder.rglob("config.json"))]
    warm, cold = [], []
    with tempfile.TemporaryDirectory() as folder:
        for number, model in enumerate(models):
            scenario = scenario_of(model) | {"name": f"dry-{number}"}
            Path(folder, f"{number}.yaml").write_text(json.dumps(scenario))
        for _ in range(options.pairs):
            command = [VREPRO, "sweep", folder, "--profile", "dry", "--parallel", str(options.parallel)]
            cold.append(timed(command, **{WARM_STARTS_VARIABLE: "0"}))
            warm.append(timed(command, **{WARM_STARTS_VARIABLE: "1"}))
    first, *others = map(findings, (*cold, *warm))
    differences = {
        key: [first.get(key), other.get(key)]
        for other in others
        for key in first | other
        if first.get(key) != other.get(key)
    }
    passed = sum(run["verdict"] == "pass" for run in warm[0].answer["runs"])
    speed_up = compare(
        f"a sweep of {len(models)} dry runs", warm, cold, passed=passed, differences=differences
    )
    return not differences and speed_up >= SWEEP_SPEED_UP


def bisect_with_no_tree_cached(vrepro: str, arguments: list[str]) -> Timed:
    """In a cache that holds only the environments of the usual one."""
    with tempfile.TemporaryDirectory() as cache:
        Path(cache, "environments").symlink_to(cache_root() / "environments")
        return timed([vrepro, "bisect", *arguments], VREPRO_CACHE=cache)


def bisect(options: argparse.Namespace) -> bool:
    ours, theirs = [], []
    for _ in range(options.pairs):
        theirs.append(bisect_with_no_tree_cached(options.other, options.arguments))
        ours.append(bisect_with_no_tree_cached(VREPRO, options.arguments))
    culprits = {one.answer["culprit"] for one in (*ours, *theirs)}
    runs = {"ours": len(ours[0].answer["runs"]), "theirs": len(theirs[0].answer["runs"])}
    speed_up = compare("a bisect", ours, theirs, culprits=list(culprits), runs=runs)
    is_same = len(culprits) == 1 and None not in culprits
    return is_same and runs["ours"] <= MOST_BISECT_RUNS and speed_up >= BISECT_SPEED_UP


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=1, help="how often each side runs, in turn")
    parts = parser.add_subparsers(required=True)
    (part := parts.add_parser("sweep")).set_defaults(measure=sweep)
    part.add_argument("folders", nargs="+", type=Path)
    part.add_argument("--parallel", type=int, default=1, help="runs at once, on both sides")
    (part := parts.add_parser("bisect")).set_defaults(measure=bisect)
    part.add_argument("other")
    part.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    return int(not options.measure(options))


if __name__ == "__main__":
    sys.exit(main())
