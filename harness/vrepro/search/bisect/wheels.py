"""Which commits of a range get their compiled code from a ROCm wheel, and so need no compile."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from vrepro.builds.borrowing import lenders
from vrepro.builds.wheels import find_wheel
from vrepro.search.bisect.build_range import BuildRange

_REQUESTS_AT_ONCE = 16


def builds_with_wheels(build_range: BuildRange, settings: Mapping[str, str]) -> frozenset[str]:
    """Asks the index once for each stretch of builds that share their compiled code."""

    def can_borrow(commit: str) -> bool:
        assert build_range.clone
        return any(find_wheel(name, settings) for name in lenders(build_range.clone, commit, settings))

    stretches = list(accumulate((change.native for change in build_range.changes), initial=0))
    samples = dict(zip(stretches, build_range.builds, strict=True))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        found = dict(zip(samples, pool.map(can_borrow, samples.values()), strict=True))
    return frozenset(build for build, key in zip(build_range.builds, stretches, strict=True) if found[key])
