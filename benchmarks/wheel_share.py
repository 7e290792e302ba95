"""How many runs of a commit bisect on AMD GPUs need a compile, on a real history of vLLM.

It assumes one ROCm wheel a night, of the day's last commit, and a steady failure with a random culprit.
The other side is a search that knows nothing of wheels, and borrows only from the 19 commits before.
"""

import argparse
import random
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import numpy as np

from vrepro.builds.trees import needs_own_build
from vrepro.process.tools import git
from vrepro.search.bisect import priors
from vrepro.search.bisect.belief import Floats
from vrepro.search.bisect.build_range import Revision
from vrepro.search.bisect.chooser import BisectVerdict, Chooser
from vrepro.search.bisect.history import commit_range
from vrepro.search.bisect.plan import COMPILE_COST, UNKNOWN_COST, WHEEL_COST

LOOK_BACK = 19
ALSO_NATIVE = ("rust/", "csrc/", "cmake/", "vllm/_custom_ops.py", "vllm/_cpu_ops.py")


def stretches(changes: Sequence[Revision]) -> list[int]:
    """For each build, a number that it shares with those that have the same compiled code."""
    return list(accumulate((change.native for change in changes), initial=0))


def search(
    changes: Sequence[Revision], has_wheel: Sequence[bool], cost: Floats | float, culprit: int
) -> tuple[int, int]:
    """The runs, and the compiles among them. Compiled code, once there, serves its whole stretch."""
    chooser, stretch = Chooser([1.0] * len(changes)), stretches(changes)
    tried: list[int] = []
    compiles = 0
    while not chooser.conclusion():
        at = chooser.choose(costs=priors.costs(changes, {0, len(changes), *tried}, cost))
        assert at is not None
        compiles += not has_wheel[at] and stretch[at] not in {stretch[other] for other in tried}
        tried.append(at)
        chooser.observe(at, BisectVerdict.BAD if at >= culprit else BisectVerdict.GOOD)
    return len(tried), compiles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo", type=Path)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--searches", type=int, default=200, help="for each row")
    options = parser.parse_args()
    history = commit_range(str(options.repo), options.repo, options.old, options.new, "culprit")
    log = git(options.repo, "log", "--first-parent", "--format=%cs %H", f"{history.builds[0]}..{options.new}")
    last_of_day = set(dict(map(str.split, reversed(log.splitlines()))).values())
    nightlies = [at for at, name in enumerate(history.builds) if name in last_of_day]
    ours = history.changes
    plain = [
        Revision(
            one.name, native=any(needs_own_build(path) or path.startswith(ALSO_NATIVE) for path in one.files)
        )
        for one in ours
    ]
    wide, narrow, builds = stretches(ours), stretches(plain), range(len(history.builds))
    borrows = [any(wide[night] == wide[at] for night in nightlies) for at in builds]
    looks_back = [
        any(narrow[night] == narrow[at] and 0 <= at - night <= LOOK_BACK for night in nightlies)
        for at in builds
    ]
    print(f"{len(ours)} commits in {len(nightlies)} nights.")
    print(
        f"Builds that find a wheel: {fmean(looks_back):.0%} looking back, {fmean(borrows):.0%} in vrepro.\n"
    )
    print("| Between nightlies | Looking back: runs, compiles, share | vrepro |\n|---|---|---|")
    for nights in (1, 7, 14):
        dice, theirs, own = random.Random(nights), [], []
        for _ in range(options.searches):
            first = dice.randrange(len(nightlies) - nights)
            good, bad = nightlies[first], nightlies[first + nights]
            culprit, window = dice.randint(1, bad - good), slice(good, bad + 1)
            theirs.append(search(plain[good:bad], looks_back[window], UNKNOWN_COST, culprit))
            cost = np.where(borrows[window], WHEEL_COST, COMPILE_COST)
            own.append(search(ours[good:bad], borrows[window], cost, culprit))
        means = (np.mean(side, axis=0) for side in (theirs, own))
        cells = (f"{runs:.1f}, {compiles:.1f}, {compiles / runs:.0%}" for runs, compiles in means)
        print(f"| {nights} nights apart | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
