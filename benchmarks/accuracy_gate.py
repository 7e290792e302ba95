"""How soon the accuracy gate sees a drop, and how rarely it cries wolf. Seeded; exits 1 on a miss."""

import argparse
import random
import sys
from statistics import median

from vrepro.steps.flips import Flips

QUESTIONS, ACCURACY, FLIPPING = 1319, 0.95, 0.03


def night(generator: random.Random, drop: float) -> tuple[int | None, bool, int | None]:
    """At which question the test first saw a fall, whether it does at the end, and where the run would stop.

    3% of the answers flip, half each way, which leaves the accuracy as it was; `drop` comes on top.
    """
    baseline = {str(number): generator.random() < ACCURACY for number in range(QUESTIONS)}
    flips, seen = Flips(baseline), None
    for number, (key, was_right) in enumerate(baseline.items(), 1):
        chance = (FLIPPING / 2 + drop) / ACCURACY if was_right else FLIPPING / 2 / (1 - ACCURACY)
        is_flipped = generator.random() < chance
        flips.take(key, was_right != is_flipped)
        if is_flipped and flips.fell:
            seen = seen or number
            if flips.collapsed:
                return seen, True, number
    return seen, flips.fell, None


def measure(drop: float, trials: int) -> tuple[float, float | None, float | None]:
    """The share of nights that report it, and the median questions to see it and to stop."""
    generator = random.Random(f"drop {drop}")
    seen, reported, stops = zip(*(night(generator, drop) for _ in range(trials)), strict=True)
    at, stop_at = ([number for number in numbers if number] for numbers in (seen, stops))
    return sum(reported) / trials, *(
        median(found) if 2 * len(found) > trials else None for found in (at, stop_at)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    rows = {drop: measure(drop, parser.parse_args().trials) for drop in (0, 0.02, 0.05, 0.925)}
    for drop, (share, at, stop_at) in rows.items():
        print(
            f"drop of {drop * 100:g} points: reported {share:.2%}; median seen at {at}, stopped at {stop_at}"
        )
    sys.exit(not (rows[0][0] <= 0.005 and rows[0.05][0] >= 0.95 and (rows[0.925][2] or QUESTIONS) <= 15))
