"""How many runs go at once, unless `--parallel` says."""

from collections.abc import Iterable
from fractions import Fraction

from vrepro.cluster.cluster import Cluster
from vrepro.cluster.nodes import in_words
from vrepro.errors import UntestableError
from vrepro.node.health.host_memory import free_bytes, usable_cores
from vrepro.runs import Plan

_BYTES_OF_A_SMALL_RUN = 4 << 30
_WIDEST_SEARCH = 8  # Wider rounds save little time, and waste many runs.
_WIDEST_SWEEP = 64


def _takes_one_core(plan: Plan) -> bool:
    """True for a dry run and for a probe, which is mostly imports. A timed run must have its node alone."""
    scenario = plan.scenario
    is_probe = scenario.describe and not scenario.needs_server and all(step.script for step in scenario.steps)
    is_timed = scenario.is_timed or plan.hints.is_timed
    return bool(scenario.dry or is_probe) and not scenario.needs.gpus and not is_timed


def room_for(cluster: Cluster, plan: Plan) -> int:
    """How many such runs fit at once. On a CPU, one that needs more than a core takes a node."""
    if not _takes_one_core(plan):
        return max(1, cluster.room_for(plan.needs))
    sizes: list[tuple[float, float]] = [(usable_cores(), free_bytes())]
    if not cluster.is_embedded:
        sizes = [(node.cpus, node.memory) for node in cluster.workers()]
    return max(1, sum(max(1, int(min(cores, memory / _BYTES_OF_A_SMALL_RUN))) for cores, memory in sizes))


def search_width(cluster: Cluster, plan: Plan) -> int:
    return min(room_for(cluster, plan), _WIDEST_SEARCH)


class SweepRoom:
    """Fills every kind of node. The queue holds back runs that lack GPUs, and this those that lack cores."""

    def __init__(self, cluster: Cluster, width: int | None = None) -> None:
        """A `width` is the user's, and replaces all counting."""
        self._cluster, self._width = cluster, width
        self._rooms: dict[tuple[str, bool], int] = {}

    def _room_for(self, plan: Plan) -> int:
        """Asked once for each size of run, since the memory that is free falls as runs start."""
        size = (in_words(plan.needs), _takes_one_core(plan))
        if size not in self._rooms:
            try:
                self._rooms[size] = room_for(self._cluster, plan)
            except UntestableError:  # Each run will say so, and the night is reported as untested.
                self._rooms[size] = 1
        return self._rooms[size]

    def width(self, plans: Iterable[Plan]) -> int:
        if self._width:
            return self._width
        widest: dict[str, int] = {}
        for plan in plans:
            kind = in_words(plan.needs)
            widest[kind] = max(widest.get(kind, 1), self._room_for(plan))
        combine = max if self._cluster.is_embedded else sum
        return min(_WIDEST_SWEEP, combine(widest.values()))

    def admits(self, plan: Plan, running: Iterable[Plan]) -> bool:
        if self._width or plan.needs.gpus:
            return True
        on_cpus = [one for one in (plan, *running) if not one.needs.gpus]
        return sum(Fraction(1, self._room_for(one)) for one in on_cpus) <= 1
