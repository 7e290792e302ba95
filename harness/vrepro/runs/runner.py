"""Carries out plans as Ray jobs, and stores what comes back."""

import contextlib
import shutil
import threading
from collections.abc import Collection
from pathlib import Path

from vrepro.cluster.api import UnknownToRayError
from vrepro.cluster.cluster import Cluster
from vrepro.errors import Origin, UntestableError
from vrepro.records import Attempt, Failure, Result
from vrepro.runs.blame import Blame
from vrepro.runs.handle import JobHandle, only_client_of, read_handle
from vrepro.runs.job import Progress
from vrepro.runs.plan import Plan
from vrepro.runs.team import job_for, kind_of_job
from vrepro.store.folders import HANDLE_FILE, RunFolder, read_scenario, write_result


def _unseen(*_: object) -> None:
    pass


class Runner:
    """`run` may be called from several threads at once."""

    def __init__(self, cluster: Cluster, store: Path, *, confirms_on_other_nodes: bool = False) -> None:
        """With `confirms_on_other_nodes`, a failure counts only if its node is not the cause."""
        self.cluster = cluster
        self.store = store
        self._confirms_on_other_nodes = confirms_on_other_nodes
        self._blame = Blame(cluster)

    def run(self, plan: Plan, progress: Progress = _unseen, cancel: threading.Event | None = None) -> Result:
        """The result that counts. Every attempt is stored, and that one names the others."""
        cancel, needs, results = cancel or threading.Event(), plan.needs, []

        def run_on(among: Collection[str] | None) -> Result:
            job = job_for(self.cluster, plan, RunFolder(self.store, plan.scenario, plan.profile), progress)
            with only_client_of(job.folder.path):
                results.append(job.settle(lambda: job.run(among, cancel), cancel))
            return results[-1]

        result = self._blame.run_where_testable(run_on, needs)
        if self._confirms_on_other_nodes and (opinion := self._blame.second_opinion(result, run_on, needs)):
            self._discount(
                results, result.ray_node, Origin.NODE, f"only node {result.ray_node} fails this way"
            )
            result = opinion
        elif (
            cancel.is_set()
            and not plan.failure_stands
            and (result.verdict, results[-1].verdict) == ("fail", "untestable")
        ):
            self._discount(
                results, result.ray_node, Origin.CANCELLED, "stopped before another node could confirm this"
            )
        result.attempts = [
            Attempt(
                id=one.id,
                node=one.ray_node,
                verdict=one.verdict,
                title=one.failure.title if one.failure else None,
            )
            for one in results
            if one is not result
        ]
        result.night = plan.night
        if result.attempts or result.night:
            write_result(self.store / result.id, result)
        return result

    def _discount(self, results: list[Result], node: str | None, origin: Origin, why: str) -> None:
        """Makes the failures on `node` untestable, so that no search takes them for evidence."""
        for result in results:
            if result.ray_node == node and result.verdict == "fail" and (failure := result.failure):
                error = UntestableError(f"{why}: {failure.title}\n{failure.excerpt}")
                error.origin = origin
                result.verdict, result.failure = "untestable", Failure.untestable(error, failure.at)
                write_result(self.store / result.id, result)

    def detach(self, plan: Plan, progress: Progress = _unseen) -> tuple[str, JobHandle]:
        """Starts a job with no lease, and returns its run's id."""
        job = job_for(self.cluster, plan, RunFolder(self.store, plan.scenario, plan.profile), progress)
        try:
            job.run(None, threading.Event(), detach=True)
        except UntestableError:
            if not (job.folder.path / HANDLE_FILE).exists():  # else the job may be running all the same
                shutil.rmtree(job.folder.path)
            raise
        return job.folder.id, read_handle(job.folder.path)

    def attach(
        self, folder: Path, progress: Progress = _unseen, cancel: threading.Event | None = None
    ) -> Result:
        """Follows a job that was detached, or whose client died, to its result."""
        handle = read_handle(folder)
        with only_client_of(folder):
            # If Ray cannot be reached, this leaves the job to be collected later.
            with contextlib.suppress(UnknownToRayError):
                self.cluster.api.job(handle.job_id)
            job = kind_of_job(read_scenario(folder)).found_again(self.cluster, folder, handle, progress)
            return job.settle(lambda: job.follow(cancel or threading.Event()), cancel)
