"""Counts the mutations of the pinned vLLM that the comparison with a reference catches, and its false alarms.

    vrepro python --describe MI355X benchmarks/reference_check/calibrate.py CONFIGS [PATTERN ...]

CONFIGS holds published configs, each as ORG--NAME/config.json. A PATTERN, such as 'rotary*' or 'healthy*',
picks cases by name. Exits 1 on a false alarm, or on a mutation that is missed or placed wrongly.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

sys.path.append(str(Path(__file__).parent))

from cases import HEALTHY, MUTATED
from forked_servers import Case, compare


def cases(seeds: list[int]) -> Iterator[tuple[str, Case]]:
    yield from MUTATED.items()
    for seed in seeds:
        yield from ((f"healthy {name}, seed {seed}", replace(HEALTHY[name], seed=seed)) for name in HEALTHY)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2], help="of the healthy runs")
    parser.add_argument(
        "--logs", type=Path, default=Path("results/calibrate"), help="a folder for the servers' logs"
    )
    options = parser.parse_args()
    logs, wrong = options.logs, 0
    logs.mkdir(parents=True, exist_ok=True)
    for name, case in cases(options.seeds):
        if not any(fnmatch(name, pattern) for pattern in options.patterns):
            continue
        started, log = time.monotonic(), logs / f"{name}.log"
        report = compare(options.configs, case, log)
        if case.mutation and case.mutation.shows_in:
            is_right = (report.failure or "").endswith(case.mutation.shows_in)
        else:
            is_right = bool(report.reference and not report.failure)
        wrong += not is_right
        said = report.failure or report.untestable or " ".join(report.unchecked)
        seconds = time.monotonic() - started
        print(
            "ok   " if is_right else "WRONG",
            f"{name}: score {report.score}, {seconds:.0f} s;",
            said,
            flush=True,
        )
        with log.open("a") as file:
            print(*report.lines, sep="\n", file=file)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
