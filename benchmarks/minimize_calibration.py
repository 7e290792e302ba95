"""How often, and in how many runs, `minimize` finds the 2 knobs of 12. Seeded; exits 1 on a miss."""

import argparse
import random
import sys
from statistics import mean

from vrepro.search.minimize.shrinker import Axis, Seen, Shrinker

KNOBS, LONGEST, MAX_RUNS = 12, 20_000, 200  # the last is the command's default


def trial(generator: random.Random, rate: float, *, has_length: bool) -> tuple[bool, int]:
    """Whether the answer is right, with a length within 10%, and the runs that it took."""
    needed, length = set(generator.sample(range(KNOBS), 2)), generator.randrange(100, LONGEST)
    axes = [Axis(str(number)) for number in range(KNOBS)]
    shrinker = Shrinker([*axes, *[Axis("length", LONGEST, 1, is_number=True)] * has_length])
    runs, has_failed = 0, False
    while runs < MAX_RUNS and (point := shrinker.choose() if has_failed else shrinker.start):
        is_enough = all(point[number] for number in needed) and (not has_length or point[-1] >= length)
        fails = is_enough and generator.random() < rate
        shrinker.observe(point, Seen.FAILURE if fails else Seen.PASS)
        runs, has_failed = runs + 1, has_failed or fails
    kept = {number for number in range(KNOBS) if shrinker.best[number]}
    return kept == needed and (not has_length or shrinker.best[-1] <= 1.1 * length), runs


def measure(rate: float, has_length: bool, trials: int) -> tuple[float, float, int]:
    generator = random.Random(f"{rate} {has_length}")
    right, runs = zip(*(trial(generator, rate, has_length=has_length) for _ in range(trials)), strict=True)
    return mean(right), mean(runs), max(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    cases = [(rate, has_length) for has_length in (False, True) for rate in (1.0, 0.5, 0.3)]
    rows = {case: measure(*case, parser.parse_args().trials) for case in cases}
    for (rate, has_length), (right, usual, most) in rows.items():
        case = f"shows {rate:.0%}" + ", and a length" * has_length
        print(f"{case}: right {right:.1%}, {usual:.1f} runs, at most {most}")
    sys.exit(not (rows[1.0, False][0] == 1 and rows[1.0, False][2] <= 30 and rows[0.5, False][0] >= 0.95))
