"""How well and how fast `vrepro gate` judges edits of the pinned release: `python -m benchmarks.gate ...`.

    CONFIGS index [--max-time 30m]  fills the index; prints the share of ROCm's lines that it reaches
    CONFIGS crashes [--count 40]    plants a crash before random statements of ROCm's files
    CONFIGS time                    times a one-function diff, with no index and with a warm one

CONFIGS is a folder of ORG--NAME folders. --work keeps the checkout and the results between calls.
"""

import argparse
import ast
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

import vrepro
from tests.support.checkouts import edit, pinned_checkout
from vrepro.api.gate import fill_index
from vrepro.builds.cache import Cache
from vrepro.builds.spec import PINNED_RELEASE
from vrepro.process.tools import git
from vrepro.search.gate.index import LineIndex, marks_of
from vrepro.search.lines.source import Source, first_line, is_inert

FILES = {"named for ROCm or AITER": r"rocm|aiter", "those and the amd/ folders": r"rocm|aiter|/amd/"}
MOE = "vllm/model_executor/layers/fused_moe/experts/rocm_aiter_moe.py"
FUSED_BRANCH = "total_topk_weights = total_topk_weights[:token]"


def statements(root, pattern):
    """Each executable statement that starts a line, as its source and its node."""
    for file in filter(re.compile(pattern).search, git(root, "ls-files", "vllm/*.py").splitlines()):
        source = Source(file, (root / file).read_text())
        lines = source.text.split("\n")
        for node in dict.fromkeys(source.statements.values()):
            is_alone = not lines[node.lineno - 1][: node.col_offset].strip()
            is_elif = lines[node.lineno - 1].lstrip().startswith("elif")
            is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
            if (
                is_alone
                and not (is_inert(node) or is_elif or is_future)
                and node.lineno in source.with_bytecode
            ):
                yield source, node


def index(root, options, arguments):
    fill_index(root, None, arguments.max_time, arguments.parallel, options)
    with Cache() as cache:
        entries = [entry for entry in LineIndex(cache, PINNED_RELEASE).entries.values() if entry.passed]
    entries = [entry for entry in entries if entry.base == git(root, "rev-parse", "HEAD")]
    reached = {int(mark) for entry in entries for mark in entry.marks}
    print(f"{len(entries)} set-ups: {dict(Counter(entry.setup.profile for entry in entries))}")
    for name, pattern in FILES.items():
        hits = [
            marks_of(one.file, one.text)[node.lineno] in reached for one, node in statements(root, pattern)
        ]
        print(f"files {name}: {sum(hits)} of {len(hits)} statements, {sum(hits) / len(hits):.0%}")


def crashes(root, options, arguments):
    population = list(statements(root, FILES["named for ROCm or AITER"]))
    drawn, outcomes = random.Random(arguments.seed).sample(population, arguments.count), Counter()
    for number in arguments.only or range(len(drawn)):
        source, node = drawn[number]
        lines, line = source.text.split("\n"), first_line(node)
        lines.insert(line - 1, " " * node.col_offset + "planted_crash()")
        (root / source.file).write_text("\n".join(lines))
        limits = {"parallel": arguments.parallel, "max_time": arguments.max_time}
        found = vrepro.gate(root, progress=True, **limits, **options)
        (root / source.file).write_text(source.text)
        is_listed = line in found.not_executed.get(source.file, ())
        outcome = "caught" if found.outcome == "worse" else "listed as never run" if is_listed else "MISSED"
        outcomes[outcome] += 1
        where = f"{source.file}:{line} {source.scope_of(node)}"
        print(
            f"{number:2} {outcome} ({found.outcome}), {len(found.runs)} runs, {found.seconds:.0f} s: {where}",
            flush=True,
        )
    print(dict(outcomes))
    return outcomes["MISSED"] or outcomes["caught"] < 0.7 * outcomes.total()


def times(root, options, arguments):
    def timed(name, bound, fresh):
        git(root, "checkout", "--quiet", ".")
        edit(root, MOE, FUSED_BRANCH, FUSED_BRANCH.replace("[:", f"[0 * {time.time_ns()} :"))
        started = time.monotonic()
        found = vrepro.gate(root, parallel=arguments.parallel, progress=True, fresh=fresh, **options)
        seconds = time.monotonic() - started
        print(f"{name}: {found.outcome} in {seconds:.0f} s, of at most {bound}", flush=True)
        return found.outcome != "no_worse" or seconds > bound

    parts = [("no index", 600, True), ("warm index, base cached", 120, False)]
    return sum(timed(*parts[number]) for number in arguments.only or range(len(parts)))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("configs")
    parser.add_argument("what", choices=(parts := {"index": index, "crashes": crashes, "time": times}))
    parser.add_argument("--work", type=Path, default=Path("results/gate-benchmark"))
    parser.add_argument("--max-time")
    parser.add_argument("--parallel", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--only", type=int, nargs="+", help="The numbers of the cases to run, from 0.")
    arguments = parser.parse_args()
    root = arguments.work.resolve() / "vllm"
    if not root.exists():
        pinned_checkout(root)
    git(root, "checkout", "--quiet", ".")
    options = {"hf_config": arguments.configs, "results": arguments.work / "results"}
    sys.exit(bool(parts[arguments.what](root, options, arguments)))


if __name__ == "__main__":
    main()
