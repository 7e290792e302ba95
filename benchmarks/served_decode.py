"""Tokens a second of the DeepSeek miniature with graphs on this machine's GPU: bundled against TRITON_MLA.

Both servers run at once and take turns on the card. Exits with 1 if the bundled one is slower.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from graph_modes import BACKENDS, HERE, MINIATURE, Case, run_case

from vrepro.gpus import local_gpus
from vrepro.records import Result
from vrepro.report import figures
from vrepro.steps import Step
from vrepro.store.folders import read_records

SETTINGS = ("flags.attention-backend=TRITON_MLA",)  # which the bundled backend replaces


def serve(backend: str, settings: list[str], turns: Path, store: Path) -> Result:
    script = {"path": str(HERE / "timed_decode.py"), "server": True, "args": [str(turns), backend, *BACKENDS]}
    case = Case(backend, SETTINGS, scenario=MINIATURE, steps=(Step(name="decode", script=script),))
    try:
        return run_case(case, backend, settings, store)
    finally:
        (turns / f"{backend}.ended").touch()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both runs")
    parser.add_argument("--results", type=Path, default=Path("results"))
    options = parser.parse_args()
    if not local_gpus().count:
        parser.error("this machine has no GPU, and a CPU has no graphs")
    with tempfile.TemporaryDirectory() as turns, ThreadPoolExecutor() as pool:
        results = list(
            pool.map(lambda name: serve(name, options.set, Path(turns), options.results), BACKENDS)
        )

    print(results[0].hardware)
    medians = []
    for result in results:
        if result.failure:
            sys.exit(f"{result.backend} ({result.id}): {figures.cause(result)}")
        rounds = read_records(options.results / result.id / "step-decode.log")
        rates = {size: sorted(round(one[size]) for one in rounds) for size in rounds[0]}
        medians.append([median(values) for values in rates.values()])
        print(f"{result.backend}, {figures.graphs(result.metrics)}, by batch size: {json.dumps(rates)}")
    ratios = [ours / theirs for ours, theirs in zip(*medians, strict=True)]
    print("bundled over upstream:", ", ".join(f"{ratio:.2f}" for ratio in ratios))
    return 0 if min(ratios) >= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
