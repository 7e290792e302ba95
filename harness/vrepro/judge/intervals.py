"""How sure a measured share or mean is."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median, variance


def share_interval(count: float, total: int) -> tuple[float, float]:
    """Wilson's 95% interval, which stays honest at 0 of N and N of N."""
    from scipy.stats import binomtest  # It takes half a second to import.

    return tuple(binomtest(round(count), total).proportion_ci(method="wilson")) if total else (0.0, 1.0)


def timing_noise(before: Sequence[float], after: Sequence[float], nights: Sequence[float] = ()) -> float:
    """The largest gap between two runs' means that chance explains, from their rounds and earlier nights.

    Rounds miss what differs from boot to boot, so the usual step between nights counts too. Its median is
    not moved by the real changes among those nights.
    """
    from scipy.special import stdtrit

    error = math.sqrt(variance(before) / len(before) + variance(after) / len(after))
    steps = [abs(later - earlier) for earlier, later in pairwise(nights)]
    between_nights = 5 * median(steps) if len(steps) >= 3 else 0.0  # 3.4 standard deviations
    return max(float(stdtrit(len(before) + len(after) - 2, 0.995)) * error, between_nights)
