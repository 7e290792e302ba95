"""Carries out plans as Ray jobs, and stores what comes back."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from vrepro import __version__
from vrepro.cluster.cluster import Cluster
from vrepro.cluster.following import Follower, Frame
from vrepro.errors import UntestableError
from vrepro.judge.verdict import judge
from vrepro.node.order import blank_evidence
from vrepro.records import Evidence, Failure, Result
from vrepro.runs.plan import Plan
from vrepro.store.folders import RunFolder

Progress = Callable[[str, str, float], object]
"""Called with a phase's name, a detail, and when it began, in seconds on one clock."""


class Runner:
    """`run` may be called from several threads at once."""

    def __init__(self, cluster: Cluster, store: Path) -> None:
        self.cluster = cluster
        self.store = store

    def run(
        self, plan: Plan, progress: Progress = lambda *_: None, cancel: threading.Event | None = None
    ) -> Result:
        """Always stores a result: a cancelled or interrupted run is untestable, and keeps its evidence."""
        started = time.monotonic()
        job = _Job(self.cluster, plan, RunFolder(self.store, plan.scenario), progress)
        try:
            job.run(cancel or threading.Event())
        except UntestableError as error:
            job.give_up(str(error))
        except KeyboardInterrupt:
            with contextlib.suppress(UntestableError, KeyboardInterrupt):  # a second Ctrl-C does not wait
                job.stop()
            job.give_up("interrupted")
            job.store(time.monotonic() - started)
            raise
        return job.store(time.monotonic() - started)


class _Job:
    def __init__(self, cluster: Cluster, plan: Plan, folder: RunFolder, progress: Progress) -> None:
        self._cluster = cluster
        self._plan = plan
        self._folder = folder
        self._progress = progress
        self._id = f"vrepro-{folder.id}"
        self._follower: Follower | None = None
        self._evidence: Evidence | None = None
        self._phase = "cluster"

    def run(self, cancel: threading.Event) -> None:
        plan, cluster = self._plan, self._cluster
        if lacking := cluster.lacks(plan.scenario.needs):
            fix = "use --address for a cluster that has them, or another --profile"
            raise UntestableError(
                f"profile '{plan.profile}' {lacking}" + (f"; {fix}" if cluster.is_embedded else "")
            )
        self._progress("ray", "embedded" if cluster.is_embedded else "waiting for a node", time.time())
        self._follower = Follower(cluster.api, self._id, self._take)
        cluster.submit(self._id, plan.scenario)
        job = asyncio.run(self._follower.until_ended(cancel.is_set))
        self._follower.catch_up()
        if job["status"] == "STOPPED":
            self.give_up("the job was stopped before it finished")
        elif not self._evidence:
            said = self._follower.other_output or (job.get("message") or "").splitlines()[:1]
            raise UntestableError(
                "\n".join([f"the Ray job ended without a result: {(said or ['?'])[-1]}", *said])
            )

    def stop(self) -> None:
        if self._follower:
            asyncio.run(self._follower.until_ended(lambda: True))
            self._follower.catch_up()

    def give_up(self, reason: str) -> None:
        """Replaces any failure that the node saw: stopping a job looks like a crash from inside."""
        self._evidence = self._evidence or blank_evidence(self._plan.scenario)
        self._evidence.failure = Failure.untestable(reason, self._phase)

    def _take(self, frame: Frame) -> None:
        if frame["type"] == "file":
            try:
                self._folder.append(frame["name"], frame["data"])
            except OSError as error:
                self._cluster.api.stop(self._id)
                raise UntestableError(f"cannot store the evidence: {error}; free some space") from error
        elif frame["type"] == "phase":
            self._phase = self._phase if frame["name"] == "stop" else frame["name"]
            self._progress(frame["name"], frame["detail"], frame["at"])
        elif frame["type"] == "evidence":
            self._evidence = Evidence.model_validate(frame["evidence"])

    def store(self, seconds: float) -> Result:
        assert self._evidence
        scenario = self._plan.scenario
        result = Result(
            **dict(self._evidence) | vars(judge(scenario, self._evidence)),
            id=self._folder.id,
            scenario=scenario.name,
            profile=self._plan.profile,
            backend=scenario.backend,
            ray_job_id=self._id if self._follower else None,
            started=self._folder.started,
            seconds=round(seconds, 2),
            vrepro=__version__,
        )
        self._folder.finish(result)
        return result
