"""Times whole commands by this vrepro and by the one at the path OTHER, in turn. Prints one JSON row a line.

searches.py sweep OTHER ARG...           `vrepro sweep ARG...`
searches.py edit OTHER CHECKOUT ARG...   `vrepro run ARG... --build CHECKOUT`, after an edit that it undoes
searches.py bisect OTHER ARG...          `vrepro bisect ARG...`, with no tree cached
"""

import argparse
import contextlib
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

import psutil
from runs import VREPRO

from vrepro.paths import cache_root

SWEEP_SPEED_UP, EDIT_SPEED_UP, BISECT_SPEED_UP, MOST_BISECT_RUNS = 2.0, 2.0, 2.5, 9
EDITED_FILE = "vllm/platforms/rocm.py"


@dataclass(frozen=True)
class Timed:
    answer: dict[str, Any]
    seconds: float
    cpu_seconds: float


def cpu_until_done(process: subprocess.Popen) -> float:
    """Sampled, since Ray does not wait for its jobs, and so `getrusage` leaves them out."""
    used: dict[psutil.Process, float] = {}
    first = psutil.Process(process.pid)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for one in (first, *first.children(recursive=True)):
                used[one] = sum(one.cpu_times()[:2])
        time.sleep(0.1)
    return sum(used.values())


def timed(command: list[str], **variables: str) -> Timed:
    """A whole command, with an empty store and a Ray of its own."""
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryFile() as output:
        started, env = time.monotonic(), os.environ | variables | {"RAY_ADDRESS": ""}
        cpu = cpu_until_done(
            subprocess.Popen([*command, "--json", "--results", store], stdout=output, env=env)
        )
        seconds = time.monotonic() - started
        output.seek(0)
        if not (answer := output.read()):
            sys.exit(f"{' '.join(command)} gave no answer")
    return Timed(json.loads(answer), seconds, cpu)


def compare(name: str, ours: list[Timed], theirs: list[Timed], **more: object) -> float:
    """Prints the row, and returns the speed-up."""
    new, old = (mean(one.seconds for one in side) for side in (ours, theirs))
    seconds = {"ours": round(new, 1), "theirs": round(old, 1), "speed_up": round(old / new, 2)}
    sides = {"ours": ours, "theirs": theirs}
    cpu = {side: round(mean(one.cpu_seconds for one in runs), 1) for side, runs in sides.items()}
    print(json.dumps({"name": name, **more, "seconds": seconds, "cpu_seconds": cpu}), flush=True)
    return old / new


def sweep(options: argparse.Namespace) -> bool:
    ours, theirs = [], []
    for _ in range(options.pairs):
        theirs.append(timed([options.other, "sweep", *options.arguments]))
        ours.append(timed([VREPRO, "sweep", *options.arguments]))
    answers = (one.answer for one in ours + theirs)
    first, *others = ({run["scenario"]: run["verdict"] for run in answer["runs"]} for answer in answers)
    is_same = all(other == first for other in others)
    speed_up = compare(f"a sweep of {len(first)} scenarios", ours, theirs, same_verdicts=is_same)
    return is_same and speed_up >= SWEEP_SPEED_UP


def run_after_an_edit(vrepro: str, checkout: Path, arguments: list[str]) -> Timed:
    file = checkout / EDITED_FILE
    original = file.read_bytes()
    try:
        file.write_bytes(original + b"# %d\n" % time.time_ns())
        return timed([vrepro, "run", *arguments, "--build", str(checkout)])
    finally:
        file.write_bytes(original)


def edit(options: argparse.Namespace) -> bool:
    ours, theirs = [], []
    for _ in range(1 + options.pairs):  # The first pair only fills the caches.
        theirs.append(run_after_an_edit(options.other, options.checkout, options.arguments))
        ours.append(run_after_an_edit(VREPRO, options.checkout, options.arguments))
    verdicts = sorted({one.answer["verdict"] for one in ours + theirs})
    speed_up = compare("from an edit to its verdict", ours[1:], theirs[1:], verdicts=verdicts)
    return verdicts == ["pass"] and speed_up >= EDIT_SPEED_UP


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
    for measure in (sweep, edit, bisect):
        part = parts.add_parser(measure.__name__)
        part.set_defaults(measure=measure)
        part.add_argument("other")
        if measure is edit:
            part.add_argument("checkout", type=Path)
        part.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    return int(not options.measure(options))


if __name__ == "__main__":
    sys.exit(main())
