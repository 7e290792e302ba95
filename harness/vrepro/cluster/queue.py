"""Our own queue. Ray's shows nothing, fails a job after 15 minutes, and cannot keep one off a bad node."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from vrepro.cluster.api import RayError
from vrepro.cluster.nodes import Node, Use, in_words
from vrepro.errors import ClusterError, RunCancelledError
from vrepro.scenario.schema import Needs

_SURVEY_SECONDS = 1.0
_UNREACHABLE_SECONDS = 60


@dataclass(frozen=True)
class PlacementRequest:
    """Where a run may go."""

    needs: Needs
    among: Collection[str] | None = None
    """Names of nodes; None for any."""

    def allows(self, node: Node) -> bool:
        return node.fits(self.needs) and (self.among is None or node.name in self.among)


def member_id(job_id: str, number: int) -> str:
    """A run on several nodes has a job on each."""
    return f"{job_id}-node{number}" if number else job_id


class Queue:
    """First come, first served. A waiting run blocks only later runs that could use the same nodes."""

    def __init__(self, survey: Callable[[], list[Node]], is_marked: Callable[[str], bool]) -> None:
        self._survey, self._is_marked = survey, is_marked
        self._changed = threading.Condition()
        self._waiting: dict[str, PlacementRequest] = {}
        self._placed: dict[str, tuple[str, Use]] = {}
        """The jobs that we have placed, which Ray may not show yet."""
        self._seen: list[Node] = []
        self._asked = self._answered = -math.inf

    def _nodes(self) -> list[Node]:
        if (now := time.monotonic()) - self._asked > _SURVEY_SECONDS:
            self._asked = now
            try:
                self._seen, self._answered = self._survey(), now
            except RayError:
                if now - self._answered > _UNREACHABLE_SECONDS:
                    self._asked = -math.inf
                    raise
        return [
            replace(
                node,
                used_by=node.used_by | {job: use for job, (at, use) in self._placed.items() if at == node.id},
            )
            for node in self._seen
        ]

    def _candidates(self, request: PlacementRequest, nodes: list[Node]) -> list[Node]:
        allowed = list(filter(request.allows, nodes))
        unmarked, count = [node for node in allowed if not self._is_marked(node.name)], request.needs.nodes
        found = unmarked if len(unmarked) >= count else allowed
        models = Counter(node.gpus.name for node in found)
        # Nodes with different GPUs work together only where there is no other way.
        return [node for node in found if models[node.gpus.name] >= count or not request.needs.gpus] or found

    def _pick(self, job_id: str) -> tuple[list[Node], int]:
        """All its nodes if it is this job's turn, and how many wait before it for the same nodes."""
        request, nodes = self._waiting[job_id], self._nodes()
        open_to_it, count = {node.id: node for node in self._candidates(request, nodes)}, request.needs.nodes
        if len(open_to_it) < count:
            lack = "no live node is left that has" if count == 1 else "the cluster no longer has"
            raise ClusterError(f"{lack} {in_words(request.needs)}; see `vrepro doctor`")
        wanted, ahead = set(open_to_it), 0
        for other_id, other in self._waiting.items():
            if other_id == job_id:
                break
            contested = wanted & {node.id for node in self._candidates(other, nodes)}
            if contested and bool(other.needs.gpus) == bool(request.needs.gpus):
                ahead += 1
                open_to_it = {key: node for key, node in open_to_it.items() if key not in contested}
        free = [
            node
            for node in open_to_it.values()
            if node.free.gpus >= request.needs.gpus and node.free.cpus >= 1
        ]
        if request.needs.gpus:  # the tightest fit keeps whole nodes free for large runs
            free.sort(key=lambda node: node.free.gpus)
            if max(Counter(node.gpus.name for node in nodes if node.id in wanted).values()) >= count:
                models = Counter(node.gpus.name for node in free)
                model = next((node.gpus.name for node in free if models[node.gpus.name] >= count), None)
                free = [node for node in free if node.gpus.name == model and models[model] >= count]
        else:
            free.sort(key=lambda node: (len(node.used_by), node.gpus.count))
        # Every client takes its nodes in one order, so that no two wait for each other.
        return sorted(free[:count], key=lambda node: node.name) if len(free) >= count else [], ahead

    @contextlib.contextmanager
    def place(
        self,
        job_id: str,
        request: PlacementRequest,
        on_wait: Callable[[str], object],
        cancel: threading.Event,
    ) -> Iterator[list[Node]]:
        """Waits for all its nodes at once, and counts its share of them as taken until the block ends."""
        said = ""
        with self._changed:
            self._waiting[job_id] = request
            try:
                while not cancel.is_set() and not (picked := self._pick(job_id))[0]:
                    if said != (said := f"for {in_words(request.needs)}; {picked[1]} ahead"):
                        on_wait(said)
                    self._changed.wait(_SURVEY_SECONDS)
                if cancel.is_set() or not (nodes := picked[0]):
                    raise RunCancelledError("the job was stopped while it waited for a node")
                ids = [member_id(job_id, number) for number in range(len(nodes))]
                for key, node in zip(ids, nodes, strict=True):
                    self._placed[key] = (node.id, Use(request.needs.gpus, 1))
            finally:
                del self._waiting[job_id]
                self._changed.notify_all()
        try:
            yield nodes
        finally:
            with self._changed:
                for key in ids:
                    del self._placed[key]
                    for seen in self._seen:
                        seen.used_by.pop(key, None)
                self._changed.notify_all()
