"""Our own queue. Ray's shows nothing, fails a job after 15 minutes, and cannot keep one off a bad node."""

import contextlib
import math
import threading
import time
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
        return [node for node in allowed if not self._is_marked(node.name)] or allowed

    def _pick(self, job_id: str) -> tuple[Node | None, int]:
        """A node if it is this job's turn, and how many wait before it for the same nodes."""
        request, nodes = self._waiting[job_id], self._nodes()
        if not (open_to_it := {node.id: node for node in self._candidates(request, nodes)}):
            raise ClusterError(
                f"no live node is left that has {in_words(request.needs)}; see `vrepro doctor`"
            )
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
            return min(free, key=lambda node: node.free.gpus, default=None), ahead
        return min(free, key=lambda node: (len(node.used_by), node.gpus.count), default=None), ahead

    @contextlib.contextmanager
    def place(
        self,
        job_id: str,
        request: PlacementRequest,
        on_wait: Callable[[str], object],
        cancel: threading.Event,
    ) -> Iterator[Node]:
        """Waits for a node, and counts the job's share of it as taken until the block ends."""
        said = ""
        with self._changed:
            self._waiting[job_id] = request
            try:
                while not cancel.is_set() and not (picked := self._pick(job_id))[0]:
                    if said != (said := f"for {in_words(request.needs)}; {picked[1]} ahead"):
                        on_wait(said)
                    self._changed.wait(_SURVEY_SECONDS)
                if cancel.is_set() or not (node := picked[0]):
                    raise RunCancelledError("the job was stopped while it waited for a node")
                self._placed[job_id] = (node.id, Use(request.needs.gpus, 1))
            finally:
                del self._waiting[job_id]
                self._changed.notify_all()
        try:
            yield node
        finally:
            with self._changed:
                del self._placed[job_id]
                for seen in self._seen:
                    seen.used_by.pop(job_id, None)
                self._changed.notify_all()
