"""A run of several servers or nodes: a Ray job on each node. They share a lease, and end together."""

import asyncio
import contextlib
import itertools
import math
import platform
import random
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from vrepro.cluster.api import RayError
from vrepro.cluster.cluster import Cluster
from vrepro.cluster.following import Follower, Frame
from vrepro.cluster.lease import Lease
from vrepro.cluster.nodes import Node
from vrepro.cluster.queue import PlacementRequest, member_id
from vrepro.digests import digest
from vrepro.errors import ClusterError, Origin, RunCancelledError, UntestableError
from vrepro.node.job.spec import JobSpec, Team, TeamNode, blank_evidence, require_one_build
from vrepro.node.parts.evidence import joined
from vrepro.records import Evidence, Failure, Phase
from vrepro.runs.handle import JobHandle
from vrepro.runs.job import PENDING_SECONDS, Job, Progress, wait_for
from vrepro.runs.plan import Plan
from vrepro.scenario import Scenario
from vrepro.scenario.parts import has_parts
from vrepro.store.folders import RunFolder

_SECONDS_TO_FOLLOW = 300  # Once one job has ended, the others end by themselves well within this.
_SECONDS_IF_UNTESTABLE = 5
_LONGEST_BACKOFF = 15


def _state_package(job_id: str) -> str:
    return f"_ray_pkg_{digest(['state', job_id])}.zip"


@dataclass
class Member:
    id: str
    node: str
    follower: Follower = field(init=False)
    evidence: Evidence | None = None
    was_told_to_stop: bool = False
    why_lost: str | None = None


class TeamJob(Job):
    def __init__(self, cluster: Cluster, plan: Plan, folder: RunFolder, progress: Progress) -> None:
        super().__init__(cluster, plan, folder, progress)
        self._members: list[Member] = []

    @classmethod
    def found_again(cls, cluster: Cluster, path: Path, handle: JobHandle, progress: Progress) -> Self:
        job = super().found_again(cluster, path, handle, progress)
        lease = Lease(cluster.api, handle.job_id, handle.grace, is_new=False) if handle.grace else None
        for name in (handle.node, *handle.other_nodes):
            job._add_member(handle.job_id, name, lease)
        return job

    def _add_member(self, job_id: str, node: str, lease: Lease | None) -> Member:
        is_first, member = not self._members, Member(member_id(job_id, len(self._members)), node)

        def take(frame: Frame) -> None:
            if frame["type"] == "evidence":
                member.evidence = Evidence.model_validate(frame["evidence"])
            if is_first or frame["type"] == "file":
                self._take(frame)

        member.follower = Follower(self._cluster.api, member.id, take, lease)
        self._members.append(member)
        return member

    def _run(self, among: Collection[str] | None, cancel: threading.Event, detach: bool) -> None:
        cluster, needs = self._cluster, self._plan.needs
        checked: set[tuple[str, ...]] = set()
        for tries in itertools.count():
            # Ray takes each id only once.
            job_id = f"vrepro-{self.folder.id}-{tries}" if tries else f"vrepro-{self.folder.id}"
            with cluster.queue.place(
                job_id, PlacementRequest(needs, among), self._note_wait, cancel
            ) as nodes:
                ids = tuple(node.id for node in nodes)
                is_checked = not needs.gpus or ids in checked
                if is_checked and self._start(
                    job_id, nodes, "run", None if detach else cluster.grace, cancel
                ):
                    return None if detach else self.follow(cancel)
            # Others may use the GPUs while the nodes build, check and download.
            if is_checked or not self._start(job_id, nodes, "download", cluster.grace, cancel):
                cancel.wait(random.uniform(0, _LONGEST_BACKOFF))
            elif failure := self._check_ahead(cancel):
                if detach:
                    raise UntestableError(failure.title)
                return None
            else:
                checked.add(ids)
        return None

    def _start(
        self, job_id: str, nodes: list[Node], task: str, grace: float | None, cancel: threading.Event
    ) -> bool:
        """False, with every job withdrawn, if another client has taken one of the nodes."""
        cluster, plan = self._cluster, self._plan
        lease = Lease(cluster.api, job_id, grace) if grace else None
        names = [platform.node() if cluster.is_embedded else node.name for node in nodes]
        team = Team(
            nodes=[
                TeamNode(name=name, address=node.address, interface=node.interface, is_open=node.is_open)
                for name, node in zip(names, nodes, strict=True)
            ],
            keys=[f"gcs://{_state_package(member_id(job_id, number))}" for number in range(len(nodes))],
            patience=cluster.grace or Team.model_fields["patience"].default,
        )
        self._id, self._members, self._evidence, self._ended, self._at = job_id, [], None, None, Phase.CLUSTER
        if task == "run":
            self._note_placement(job_id, nodes, grace)
        known = {"task": task, "baselines": plan.baselines, "hints": plan.hints, "stands_in": plan.stands_in}
        try:
            for number, node in enumerate(nodes):
                member = self._add_member(job_id, names[number], lease)
                job_spec = JobSpec.model_validate(known | {"team": team.model_copy(update={"job": number})})
                cluster.submit(member.id, plan.scenario, job_spec, node, lease)
                # One at a time, so that two clients never each hold a node that the other waits for.
                if task == "run" and not self._has_started(member, cancel):
                    self._withdraw()
                    cluster.bad_nodes.add(node.name, "it did not start a job", PENDING_SECONDS)
                    return False
        except UntestableError:
            self._withdraw()
            raise
        return True

    def _has_started(self, member: Member, cancel: threading.Event) -> bool:
        deadline = time.monotonic() + PENDING_SECONDS
        wait_for(member.follower.until_started, lambda: cancel.is_set() or time.monotonic() > deadline)
        return member.follower.status != "PENDING" or self._cluster.is_embedded

    def _withdraw(self) -> None:
        for member in self._members:
            with contextlib.suppress(RayError):
                self._cluster.api.stop(member.id)
        self._forget_states()
        self._members = []

    def _forget_states(self) -> None:
        """Ray drops a package a while after it was asked for."""
        for member in self._members if self._members[1:] else ():
            with contextlib.suppress(RayError):
                self._cluster.api.put_for_a_while(_state_package(member.id), b"")

    def _check_ahead(self, cancel: threading.Event) -> Failure | None:
        self._follow_all(cancel.is_set, ends_together=False)
        self._conclude()
        assert self._evidence
        if not self._evidence.failure:
            builds = {one.node: one.evidence.build for one in self._members if one.evidence}
            try:
                require_one_build({node: (build.id, str(build)) for node, build in builds.items()})
            except UntestableError as error:
                self._evidence.failure = Failure.untestable(error, Phase.BUILD)
        return self._evidence.failure

    def _follow_all(self, should_stop: Callable[[], bool], *, ends_together: bool = True) -> None:
        deadline, seconds = math.inf, list[float]()

        async def follow(member: Member) -> None:
            nonlocal deadline

            def is_due() -> bool:
                member.was_told_to_stop |= time.monotonic() > deadline
                return member.was_told_to_stop or should_stop()

            try:
                job = await member.follower.until_ended(is_due)
                await asyncio.to_thread(member.follower.catch_up)
            except RayError as error:
                member.why_lost = str(error).partition("\n")[0]
            else:
                seconds.append(((job.get("end_time") or 0) - (job.get("start_time") or math.inf)) / 1000)
                if job["status"] == "STOPPED" and not member.was_told_to_stop:
                    raise RunCancelledError("the job was stopped before it finished")
                if not member.evidence:
                    said = member.follower.other_output or (job.get("message") or "").splitlines()[:1]
                    member.why_lost = f"its Ray job ended without a result: {(said or ['?'])[-1]}"
            finally:
                failure = member.evidence and member.evidence.failure
                if not member.evidence or (
                    failure and failure.phase in (Phase.DOWNLOAD, Phase.CHECKS, Phase.BUILD)
                ):
                    deadline = min(deadline, time.monotonic() + _SECONDS_IF_UNTESTABLE)
                elif ends_together:
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW)

        async def follow_all(_: object) -> list[BaseException | None]:
            return await asyncio.gather(*map(follow, self._members), return_exceptions=True)

        errors = wait_for(follow_all, should_stop)
        self._seconds = max([0, *seconds])
        self._forget_states()
        if error := next(filter(None, errors), None):
            self._join()
            raise error

    def _join(self) -> None:
        blank = blank_evidence(self._plan.scenario)
        found = [member.evidence or blank.model_copy(deep=True) for member in self._members]
        for member, evidence in zip(self._members, found, strict=True):
            if member.was_told_to_stop:  # Stopping a job looks like a crash from inside.
                evidence.failure = None
        self._evidence = joined(found) if found else blank

    def _conclude(self) -> None:
        """A node that was lost makes the run untestable, whatever the others saw."""
        self._join()
        assert self._evidence
        failure, members = self._evidence.failure, self._members
        lost = [one for one in members if one.why_lost and not one.was_told_to_stop]
        # A job that we stopped is no loss if another had already shown that the run was untestable.
        if not (failure and failure.kind == "environment"):
            lost += [one for one in members if one.was_told_to_stop]
        elif failure.origin is Origin.CLUSTER:
            lost += [one for one in members if not one.evidence]
        if lost:
            why = lost[0].why_lost or "its job did not end with the others"
            self.give_up(ClusterError(f"{lost[0].node} was lost: {why}" if members[1:] else why))
        at_fault = lost[0].node if lost else failure and failure.origin is Origin.NODE and failure.node
        if not self._cluster.is_embedded:
            self._node = at_fault or members[0].node  # A retry keeps off this one.

    def follow(self, cancel: threading.Event) -> None:
        self._follow_all(cancel.is_set)
        self._conclude()
        assert self._evidence
        if not self._evidence.failure and any(step.verdict != "pass" for step in self._evidence.steps):
            self.give_up(ClusterError("the jobs ended before their last step, and none says why"))

    def stop(self) -> None:
        with contextlib.suppress(RunCancelledError):
            self._follow_all(lambda: True)


def kind_of_job(scenario: Scenario) -> type[Job]:
    return TeamJob if has_parts(scenario) else Job


def job_for(cluster: Cluster, plan: Plan, folder: RunFolder, progress: Progress) -> Job:
    return kind_of_job(plan.scenario)(cluster, plan, folder, progress)
