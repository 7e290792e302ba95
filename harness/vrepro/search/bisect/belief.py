"""What the runs so far say about where a failure begins, and how often it shows. Pure statistics.

Builds stand at positions 0 (the good end) to n (the bad end). Hypothesis k says that positions from k on
fail at a rate p, and those before at a lower rate q. So 1..n name a culprit; 0 and n + 1 deny one.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Prior chances of each rate. Most failures are steady, but these lean to flaky ones, so that the stated
# confidence holds for those too. benchmarks/bisect_calibration.py shows what a change here does.
_BAD_RATES = {1.0: 0.35, 0.75: 0.03, 0.5: 0.35, 0.3: 0.27, 0.15: 0.02}
# A good build's rate is a share of a bad one's.
_SHARES_IF_STEADY = {0.0: 0.97, 0.05: 0.03}
_SHARES_IF_FLAKY = {0.0: 0.545, 0.1: 0.45, 0.3: 0.005}
_NO_CULPRIT = 0.01
_MOST_BRANCHES = 16
_FOR_THE_LIKELIEST = 0.4  # The weight of confirming the best hypothesis, beside a run's information.

_P, _Q, _RATE_PRIOR = np.array(
    [
        (p, p * share, p_chance * q_chance)
        for p, p_chance in _BAD_RATES.items()
        for share, q_chance in (_SHARES_IF_STEADY if p == 1 else _SHARES_IF_FLAKY).items()
    ]
).T
_IS_STEADY = (_P == 1) & (_Q == 0)


def _entropy(chance: Floats) -> Floats:
    chance = np.clip(chance, 1e-12, 1 - 1e-12)
    return -(chance * np.log2(chance) + (1 - chance) * np.log2(1 - chance))


_MOMENTS = np.stack([np.ones_like(_P), _P, _Q, _entropy(_P), _entropy(_Q)], axis=1)


def _after(joint: Floats, position: int, failed: bool) -> Floats:
    """Not normalised: its sum is the chance of that outcome."""
    after = joint.copy()
    after[: position + 1] *= _P if failed else 1 - _P
    after[position + 1 :] *= _Q if failed else 1 - _Q
    return after


def _bits_of_proof(part: Floats, whole: Floats) -> Floats:
    """The evidence for one hypothesis over all others in bits, weighted by its probability mass."""
    return -part * np.log2(np.maximum(1 - part / (whole + 1e-300), 1e-4))


def _information(joint: Floats) -> Floats:
    """The bits that a run at each position is worth, times the sum of `joint`.

    Entropy alone sees little to gain once a hypothesis leads, though proving it takes most of the runs.
    """
    mass, as_bad, as_good, noise_as_bad, noise_as_good = (joint @ _MOMENTS).T
    total = mass.sum()
    fails = np.cumsum(as_bad - as_good)[:-1] + as_good.sum()
    noise = np.cumsum(noise_as_bad - noise_as_good)[:-1] + noise_as_good.sum()
    told = total * _entropy(fails / (total + 1e-300)) - noise
    best = mass.argmax()
    best_fails = np.where(np.arange(len(fails)) >= best, as_bad[best], as_good[best])
    proof = _bits_of_proof(best_fails, fails) + _bits_of_proof(mass[best] - best_fails, total - fails)
    return np.maximum(told + _FOR_THE_LIKELIEST * (proof - _bits_of_proof(mass[best], total)), 0)


class Belief:
    def __init__(self, weights: Sequence[float], *, steady_odds: float = 1) -> None:
        """`weights` says how likely each of the n changes is to be the culprit, on any scale.

        A failure that always shows is `steady_odds` times likelier than usual.
        """
        culprits = np.asarray(weights, dtype=float)
        prior = np.concatenate([[_NO_CULPRIT], culprits / culprits.sum(), [_NO_CULPRIT]])
        self._joint = np.outer(prior, _RATE_PRIOR * np.where(_IS_STEADY, steady_odds, 1))
        self._joint /= self._joint.sum()

    def observe(self, position: int, failed: bool) -> None:
        self._joint = _after(self._joint, position, failed)
        self._joint /= self._joint.sum()

    @property
    def chances(self) -> Floats:
        """Of each hypothesis, 0 to n + 1."""
        return self._joint.sum(axis=1)

    @property
    def rates(self) -> tuple[float, float]:
        """How often bad and good builds are expected to fail."""
        _, bad, good, *_ = self._joint.sum(axis=0) @ _MOMENTS
        return float(bad), float(good)

    def gains(self, running: Sequence[int] = ()) -> Floats:
        """The bits that a run at each position is expected to add to those of the runs under way."""
        branches = [self._joint]
        for position in running:
            branches = [_after(joint, position, failed) for joint in branches for failed in (True, False)]
            if len(branches) > _MOST_BRANCHES:
                branches = sorted(branches, key=np.sum)[-_MOST_BRANCHES:]
        return np.sum([_information(joint) for joint in branches], axis=0)
