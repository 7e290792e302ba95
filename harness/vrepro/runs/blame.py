"""Tells a bad node from a bad build, by running the same plan on other nodes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection

from vrepro.cluster.cluster import Cluster
from vrepro.cluster.nodes import Node
from vrepro.errors import Origin, UntestableError
from vrepro.records import Result
from vrepro.scenario.schema import Needs

_MOST_NODES_TRIED = 3
_AVOIDED_SECONDS = 600
# With these counts, a bug that shows half the time on every node is blamed on one node once in 128.
_RUNS_ELSEWHERE, _MORE_RUNS_THERE = 4, 3

RunOn = Callable[[Collection[str] | None], Result]
"""Runs the plan on one of the named nodes, or on any."""


def _signature(result: Result) -> str | None:
    return result.failure.signature if result.failure else None


class Blame:
    """Shared by the runs of one command."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lock = threading.Lock()
        self._failed_on: dict[tuple[str | None, str | None], set[str | None]] = defaultdict(set)
        self._can_pass: set[tuple[str | None, str | None]] = set()
        self._confirmed: set[tuple[str, str]] = set()

    def _nodes(self, needs: Needs) -> list[Node]:
        try:
            return [node for node in self._cluster.workers() if node.fits(needs)]
        except UntestableError:
            return []

    def run_where_testable(self, run_on: RunOn, needs: Needs, among: Collection[str] | None = None) -> Result:
        """An untestable run goes to another node, until two give the same reason."""
        tries = [run_on(among)]
        while (last := tries[-1]).failure and last.verdict == "untestable" and last.ray_node:
            if last.failure.origin is Origin.NODE:
                self._cluster.bad_nodes.add(last.ray_node, last.failure.title, _AVOIDED_SECONDS)
            is_build_fault = not last.is_infra_failure and _signature(last) in map(_signature, tries[:-1])
            left = {node.name for node in self._nodes(needs)} - {result.ray_node for result in tries}
            left &= set(among or left)
            if (
                is_build_fault
                or len(tries) == _MOST_NODES_TRIED
                or len(left) < needs.nodes
                or last.failure.origin is Origin.CANCELLED
            ):
                return last
            tries.append(run_on(left))
        for result in tries[:-1]:
            if (
                result.failure
                and result.ray_node
                and last.verdict != "untestable"
                and not result.is_infra_failure
            ):
                self._cluster.bad_nodes.add(result.ray_node, result.failure.title, _AVOIDED_SECONDS)
        return last

    def _note(self, result: Result) -> None:
        with self._lock:
            if result.verdict == "pass":
                self._can_pass.add((result.ray_node, result.content))
            elif result.verdict == "fail":
                self._failed_on[_signature(result), result.build.id].add(result.ray_node)

    def _is_in_doubt(self, result: Result) -> bool:
        """False if this node has passed the scenario, or another showed this failure on this build."""
        with self._lock:
            others = self._failed_on[_signature(result), result.build.id] - {result.ray_node}
            is_shared = any((node, _signature(result)) not in self._confirmed for node in others)
            return not is_shared and (result.ray_node, result.content) not in self._can_pass

    def second_opinion(self, result: Result, run_on: RunOn, needs: Needs) -> Result | None:
        """Another node's result, if `result` is a failure that its node alone always shows."""
        self._note(result)
        if not (
            result.verdict == "fail"
            and result.failure
            and (there := result.ray_node)
            and needs.nodes == 1  # A second set of nodes is more than most clusters have.
            and self._is_in_doubt(result)
        ):
            return None
        case, nodes = (there, result.failure.signature), self._nodes(needs)
        # Only nodes with the same GPU model are compared, since a bug may affect one model alone.
        model = next((node.gpus.name for node in nodes if node.name == there), None)
        alike = {node.name for node in nodes if not needs.gpus or node.gpus.name == model}
        if not (others := {name for name in alike - {there} if not self._cluster.bad_nodes.holds(name)}):
            return None
        for round_number in range(_RUNS_ELSEWHERE):
            elsewhere = self.run_where_testable(run_on, needs, others)
            self._note(elsewhere)
            if case in self._confirmed and elsewhere.verdict != "untestable":
                return elsewhere
            if elsewhere.verdict != "pass":
                return None
            if round_number < _MORE_RUNS_THERE:
                self._note(again := run_on([there]))
                if _signature(again) != result.failure.signature:
                    return None
        self._confirmed.add(case)
        self._cluster.bad_nodes.add(there, f"only this node fails, and every time: {result.failure.title}")
        return elsewhere
