"""One Ray job: placed, submitted, followed, and stored as a result."""

import contextlib
import itertools
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, TypeVar

from anyio.from_thread import start_blocking_portal

from vrepro import __version__
from vrepro.cluster.cluster import Cluster
from vrepro.cluster.following import Follower, Frame
from vrepro.cluster.lease import Lease
from vrepro.cluster.nodes import Node
from vrepro.cluster.queue import PlacementRequest
from vrepro.errors import ClusterError, InputError, RunCancelledError, UntestableError
from vrepro.judge.verdict import judge
from vrepro.node.job.spec import JobSpec, blank_evidence
from vrepro.node.models.downloads import downloads_of
from vrepro.records import Evidence, Failure, Phase, PhaseTime, Result
from vrepro.redaction import redact
from vrepro.runs.handle import JobHandle
from vrepro.runs.identity import provenance, run_identity
from vrepro.runs.plan import Plan
from vrepro.scenario.identity import content_of
from vrepro.store.folders import HANDLE_FILE, RunFolder, read_scenario, write_whole

Progress = Callable[[str, str, float], object]
"""Called with a phase's name, a detail, and when it began, in seconds on one clock."""


QUEUED = "queued"
# Placement groups and tasks hold GPUs that we cannot see, and a node can die under a pending job.
PENDING_SECONDS = 60


T = TypeVar("T")


def wait_for(until: Callable[[Callable[[], bool]], Awaitable[T]], should_stop: Callable[[], bool]) -> T:
    """In a thread of its own, since the caller's may run an event loop already, as a notebook's does."""
    with start_blocking_portal() as portal:
        return portal.call(until, should_stop)


class Job:
    def __init__(self, cluster: Cluster, plan: Plan, folder: RunFolder, progress: Progress) -> None:
        self.folder = folder
        self._cluster, self._plan, self._progress = cluster, plan, progress
        self._content = content_of(plan.scenario)
        self._identity: str | None = None
        self._id: str | None = None
        self._node: str | None = None
        self._follower: Follower | None = None
        self._evidence: Evidence | None = None
        self._at: Phase | str = Phase.CLUSTER
        self._began: list[tuple[str, float]] = []
        self._ended: float | None = None
        self._seconds = 0.0

    @classmethod
    def found_again(cls, cluster: Cluster, path: Path, handle: JobHandle, progress: Progress) -> Self:
        plan = Plan(read_scenario(path), handle.profile, deviations=tuple(handle.deviations))
        job = cls(cluster, plan, RunFolder.reopen(path, handle.started), progress)
        job._id, job._node, job._content = handle.job_id, handle.node, handle.content
        job._identity = handle.identity
        lease = Lease(cluster.api, handle.job_id, handle.grace, is_new=False) if handle.grace else None
        job._follower = Follower(cluster.api, handle.job_id, job._take, lease)
        return job

    def run(self, among: Collection[str] | None, cancel: threading.Event, *, detach: bool = False) -> None:
        """Until the job has ended; or, detached, has started."""
        with ThreadPoolExecutor(1) as pool:  # Reading a checkout and starting Ray each take a while.
            identity = pool.submit(run_identity, self._plan)
            try:
                self._reach_cluster(cancel)
            finally:
                self._identity = identity.result()
        self._run(among, cancel, detach)
        with contextlib.suppress(InputError, OSError):
            if run_identity(self._plan) == self._identity:
                return
        self._identity = None  # The node may have read an edited file before the edit, or after it.

    def _reach_cluster(self, cancel: threading.Event) -> None:
        plan, cluster = self._plan, self._cluster
        if lacking := cluster.lacks(plan.needs):
            fix = "; use --address for a cluster that has them, or another --profile"
            raise ClusterError(f"profile '{plan.profile}' {lacking}{fix if cluster.is_embedded else ''}")
        if cluster.is_embedded:
            self._progress("ray", "embedded", time.time())
            cluster.connect(cancel)

    def _run(self, among: Collection[str] | None, cancel: threading.Event, detach: bool) -> None:
        plan, cluster = self._plan, self._cluster
        files = downloads_of(plan.scenario)
        for tries in itertools.count():
            # Ray takes each id only once.
            job_id = f"vrepro-{self.folder.id}-{tries}" if tries else f"vrepro-{self.folder.id}"
            with cluster.queue.place(
                job_id, PlacementRequest(plan.needs, among), self._note_wait, cancel
            ) as [node]:
                if not files or (node.id, files) in cluster.downloaded:
                    self._submit(job_id, node, None if detach else cluster.grace)
                    if self._starts(cancel):
                        return None if detach else self.follow(cancel)
                    continue
            self._submit_download(job_id, node)  # Others may use the node's GPUs meanwhile.
            if not self._starts(cancel):
                continue
            self.follow(cancel)
            if self._evidence and self._evidence.failure:
                if detach:
                    raise UntestableError(self._evidence.failure.title)
                return None
            self._evidence, self._ended, self._at = None, None, Phase.CLUSTER
            cluster.downloaded.add((node.id, files))
        return None

    def _submit_download(self, job_id: str, node: Node) -> None:
        cluster = self._cluster
        lease = Lease(cluster.api, job_id, cluster.grace) if cluster.grace else None
        self._node = None if cluster.is_embedded else node.name
        self._id, self._follower = job_id, Follower(cluster.api, job_id, self._take, lease)
        cluster.submit(job_id, self._plan.scenario, JobSpec(task="download"), node, lease)

    def _note_wait(self, detail: str) -> None:
        self._progress(QUEUED, detail, time.time())

    def _submit(self, job_id: str, node: Node, grace: float | None) -> None:
        cluster, plan = self._cluster, self._plan
        lease = Lease(cluster.api, job_id, grace) if grace else None
        self._note_placement(job_id, [node], grace)
        self._id, self._follower = job_id, Follower(cluster.api, job_id, self._take, lease)
        job_spec = JobSpec(baselines=plan.baselines, hints=plan.hints, stands_in=plan.stands_in)
        cluster.submit(job_id, plan.scenario, job_spec, node, lease)

    def _note_placement(self, job_id: str, nodes: list[Node], grace: float | None) -> None:
        cluster, plan, names = self._cluster, self._plan, [node.name for node in nodes]
        if cluster.address:
            self._progress("ray", f"{'nodes' if names[1:] else 'node'} {', '.join(names)}", time.time())
            self._node = names[0]
            handle = JobHandle(
                address=redact(cluster.address),
                job_id=job_id,
                node=names[0],
                other_nodes=names[1:],
                grace=grace,
                profile=plan.profile,
                content=self._content,
                identity=self._identity,
                started=self.folder.started,
                deviations=list(plan.deviations),
            )
            write_whole(self.folder.path / HANDLE_FILE, handle.model_dump_json(indent=1))

    def _starts(self, cancel: threading.Event) -> bool:
        """False, with the job withdrawn, if its node does not take it."""
        assert self._follower
        deadline = time.monotonic() + PENDING_SECONDS
        wait_for(self._follower.until_started, lambda: cancel.is_set() or time.monotonic() > deadline)
        if self._follower.status != "PENDING" or cancel.is_set() or self._cluster.is_embedded:
            return True
        self._cluster.api.stop(self._id or "")
        self._cluster.bad_nodes.add(self._node or "", "it did not start a job", PENDING_SECONDS)
        return False

    def follow(self, cancel: threading.Event) -> None:
        assert self._follower
        job = wait_for(self._follower.until_ended, cancel.is_set)
        self._follower.catch_up()
        if job.get("start_time") and job.get("end_time"):  # without the time in our queue, or uncollected
            self._seconds = (job["end_time"] - job["start_time"]) / 1000
        if job["status"] == "STOPPED":
            self.give_up(RunCancelledError("the job was stopped before it finished"))
        elif not self._evidence:
            said = self._follower.other_output or (job.get("message") or "").splitlines()[:1]
            title = f"the Ray job ended without a result: {(said or ['?'])[-1]}"
            raise ClusterError("\n".join([title, *said]))

    def stop(self) -> None:
        if self._follower:
            wait_for(self._follower.until_ended, lambda: True)
            self._follower.catch_up()

    def give_up(self, error: UntestableError) -> None:
        """Replaces any failure that the node saw: stopping a job looks like a crash from inside."""
        self._evidence = self._evidence or blank_evidence(self._plan.scenario)
        self._evidence.failure = Failure.untestable(error, self._at)

    def _take(self, frame: Frame) -> None:
        if frame["type"] == "file":
            try:
                self.folder.append(frame["name"], frame["data"])
            except OSError as error:
                self._cluster.api.stop(self._id or "")
                raise UntestableError(f"cannot store the evidence: {error}; free some space") from error
        elif frame["type"] == "phase":
            at = frame["name"] if frame.get("is_step", True) else Phase(frame["name"])
            self._at = self._at if at is Phase.STOP else at
            if not self._began or self._began[-1][0] != frame["name"]:
                self._began.append((frame["name"], frame["at"]))
            self._progress(frame["name"], frame["detail"], frame["at"])
        elif frame["type"] == "evidence":
            self._evidence, self._ended = Evidence.model_validate(frame["evidence"]), frame["at"]

    def _phases(self) -> list[PhaseTime]:
        starts = [*self._began, *([("", self._ended)] if self._ended else [])]
        return [
            PhaseTime(name=name, seconds=round(end - start, 2))
            for (name, start), (_, end) in itertools.pairwise(starts)
        ]

    def settle(self, work: Callable[[], object], cancel: threading.Event | None = None) -> Result:
        """Always stores a result: a cancelled or interrupted run is untestable, and keeps its evidence."""
        try:
            work()
        except RunCancelledError as error:
            self.give_up(error)
        except UntestableError as error:  # the node reports the build's errors, so this one is the cluster's
            if cancel and cancel.is_set():  # The signal that stops us often ends Ray too.
                self.give_up(RunCancelledError(f"the job was stopped before it finished\n{error}"))
            else:
                self.give_up(ClusterError(str(error)))
        except KeyboardInterrupt:
            with contextlib.suppress(UntestableError, KeyboardInterrupt):  # a second Ctrl-C does not wait
                self.stop()
            self.give_up(RunCancelledError("interrupted"))
            self._store()
            raise
        return self._store()

    def _store(self) -> Result:
        assert self._evidence
        scenario = self._plan.scenario
        result = Result(
            **dict(self._evidence) | vars(judge(scenario, self._evidence)),
            id=self.folder.id,
            scenario=scenario.name,
            profile=self._plan.profile,
            backend=scenario.backend,
            ray_job_id=self._id,
            started=self.folder.started,
            seconds=round(self._seconds or (datetime.now(UTC) - self.folder.started).total_seconds(), 2),
            vrepro=__version__,
            content=self._content,
            identity=self._identity,
            provenance=provenance(),
            phases=self._phases(),
            ray_node=self._node,
        )
        result.deviations = [*self._plan.deviations, *result.deviations]
        self.folder.finish(result)
        return result
