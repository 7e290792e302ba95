"""How often the bisect names the right commit, in how many runs, and whether its confidence is earned.

Seeded searches of simulated commits by the chooser of `vrepro bisect`. Exits 1 if a target is missed.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import mean

from vrepro.search.bisect.chooser import BisectVerdict, Chooser
from vrepro.search.bisect.priors import STEADY_ON_A_CPU, STEADY_ON_GPUS

COMMITS = 64
MAX_RUNS = 300  # the command's default
NODES = 4
# How often bad and good commits fail; the share that must be right, and the most runs on average.
# The shares leave room for the sampling error of 1,000 searches.
ROWS = [
    (1.0, 0.0, 1.0, 14),
    (0.5, 0.0, 0.984, 40),
    (0.3, 0.0, 0.984, 70),
    (0.5, 0.05, 0.984, 65),
    # These rates are not among those that the search expects.
    (0.8, 0.0, 0.984, 27),
    (0.3, 0.05, 0.90, 130),
]
MOST_RUNS_IF_STEADY = 11

Fails = Callable[[int], bool]


@dataclass(frozen=True)
class Search:
    named: int | None
    runs: int
    rounds: int = 0
    confidence: float = 0.0


def bayesian(fails: Fails, nodes: int, steady_odds: float = 1) -> Search:
    chooser, runs, rounds = Chooser([1.0] * COMMITS, steady_odds=steady_odds), 0, 0
    while not (conclusion := chooser.conclusion()) and runs < MAX_RUNS:
        running: list[int] = []
        while len(running) < nodes and (position := chooser.choose(running)) is not None:
            running.append(position)
        for position in running:
            chooser.observe(position, BisectVerdict.BAD if fails(position) else BisectVerdict.GOOD)
        runs, rounds = runs + len(running), rounds + 1
    if conclusion and conclusion.outcome == "found":
        return Search(conclusion.suspects[0], runs, rounds, conclusion.confidence)
    return Search(None, runs, rounds)


def halving(fails: Fails, repeats: int) -> Search:
    """As `git bisect run` does. Both ends are run, and then trusted whatever they showed."""
    runs = 0

    def is_bad(position: int) -> bool:
        nonlocal runs
        for _ in range(repeats):
            runs += 1
            if fails(position):
                return True
        return False

    good, bad = 0, COMMITS
    is_bad(good), is_bad(bad)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if is_bad(middle) else (middle, bad)
    return Search(bad, runs)


def simulate(
    search: Callable[[Fails, int], Search], size: int, p: float, q: float, count: int, seed: int
) -> list[tuple[bool, Search]]:
    done = []
    for number in range(count):
        dice = random.Random(f"{seed} {p} {q} {number}")
        culprit = dice.randint(1, COMMITS)
        result = search(lambda position: dice.random() < (p if position >= culprit else q), size)  # noqa: B023
        done.append((result.named == culprit, result))
    return done


def summary(done: list[tuple[bool, Search]]) -> tuple[float, float]:
    return mean(right for right, _ in done), mean(search.runs for _, search in done)


def seconds_to_choose(commits: int) -> float:
    """CPU time to take in 100 runs and fill a round."""
    started, chooser, running = time.process_time(), Chooser([1.0] * commits), []
    for position in range(0, commits + 1, commits // 100):
        chooser.observe(position, BisectVerdict.BAD if position > commits // 3 else BisectVerdict.GOOD)
    for _ in range(NODES):
        running.append(chooser.choose(running))
    return time.process_time() - started


def steady_looking(searches: int, seed: int) -> list[str]:
    """Failures that `priors.steady_odds` trusts, also flaky ones that it should not. Returns the misses."""
    print("\n| Looks steady | Bad fails | vrepro | Stated |\n|---|---|---|---|")
    missed = []
    places = {"on a CPU": STEADY_ON_A_CPU, "on real GPUs": STEADY_ON_GPUS}
    for place, p in product(places, (1.0, 0.8, 0.5)):
        done = simulate(partial(bayesian, steady_odds=places[place]), 1, p, 0.0, searches, seed)
        (right, runs), stated = summary(done), mean(one.confidence for _, one in done if one.named)
        print(f"| {place} | {p:g} | {right:.1%} / {runs:.1f} | {stated:.1%} |", flush=True)
        if p == 1 and (right < stated or runs > MOST_RUNS_IF_STEADY):
            missed.append(f"a steady failure {place}: wants {MOST_RUNS_IF_STEADY} runs")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=1000, help="for each row")
    parser.add_argument("--parallel-searches", type=int, default=200, help=f"for each row, on {NODES} nodes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    missed, named = [], []
    print(f"{COMMITS} commits, {options.searches} searches a row. Cells: right / mean runs, ends included.\n")
    print(
        f"| Bad fails, good fails | Plain | 5 repeats | vrepro | Stated | Right when stated | {NODES} nodes |"
    )
    print("|---|---|---|---|---|---|---|")
    for p, q, least_right, most_runs in ROWS:
        plain, repeated, ours = (
            simulate(search, size, p, q, options.searches, options.seed)
            for search, size in ((halving, 1), (halving, 5), (bayesian, 1))
        )
        parallel = simulate(bayesian, NODES, p, q, options.parallel_searches, options.seed)
        cut = mean(one.rounds for _, one in ours) / mean(one.rounds for _, one in parallel)
        found = [(right, one.confidence) for right, one in ours if one.named]
        named += found
        cells = [f"{right:.1%} / {runs:.1f}" for right, runs in map(summary, (plain, repeated, ours))]
        cells += [f"{mean(stated for _, stated in found):.1%}", f"{mean(right for right, _ in found):.1%}"]
        cells += [f"{summary(parallel)[0]:.1%}, {cut:.1f}× fewer rounds"]
        print(f"| {p:g}, {q:g} | {' | '.join(cells)} |", flush=True)
        right, runs = summary(ours)
        if right < least_right or runs > most_runs or cut < 2.5:
            missed.append(f"{p:g}, {q:g}: wants {least_right:.1%} in {most_runs} runs, and 2.5× fewer rounds")
    right, stated = mean(right for right, _ in named), mean(stated for _, stated in named)
    print(f"\nOf {len(named)} culprits named, {right:.1%} were right, at a stated {stated:.1%}.")
    missed += steady_looking(options.searches, options.seed)
    seconds = seconds_to_choose(10_000)
    print(f"\nChoosing {NODES} of 10,000 commits after 100 runs took {seconds:.2f} s of CPU.")
    missed += ["a stated 99% is right less than 98.5% of the time"] * (right < 0.985)
    missed += ["choosing takes over a second"] * (seconds > 1)
    for target in missed:
        print(f"MISSED {target}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
