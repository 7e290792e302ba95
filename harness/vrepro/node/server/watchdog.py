"""Watches a server while work runs against it, and names the cause when it goes down.

A vLLM server can exit 0 after a crash and answer `/health` while its engine is dead, so the watchdog goes by
the log and by the processes themselves.
"""

import asyncio
import dataclasses
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from vrepro.diagnose import Cause, make_cause
from vrepro.diagnose.model import Tier
from vrepro.errors import UntestableError
from vrepro.node.health.host_memory import require_free_memory
from vrepro.node.job.channel import Channel
from vrepro.node.server.log import SERVER_LOG, Log
from vrepro.node.server.members import Member, find_members
from vrepro.node.server.stalls import StallDetector
from vrepro.process.tree import ProcessTree
from vrepro.steps.failures import FailedError, ending

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 0.5
_SETTLE_SECONDS = 1.5
_FROZEN_SECONDS = 5

T = TypeVar("T")


class ServerFailedError(FailedError):
    """The server's own log or processes show it, as opposed to what a client saw."""


class Watchdog:
    def __init__(
        self, tree: ProcessTree, log: Log, channel: Channel, stall_seconds: float, *, is_dry: bool = False
    ) -> None:
        self._is_dry = is_dry
        self.stalls = StallDetector(stall_seconds)
        self._tree = tree
        self._log = log
        self._channel = channel
        self._members: list[Member] = []
        self._first_dead: list[Member] = []
        self._has_recorded = False

    def note_members(self) -> None:
        self._members = find_members(self._tree.processes(), self._tree.main_pid)

    async def guard(self, work: Coroutine[Any, Any, T], *, expect_progress: bool = True) -> T:
        """The outcome of `work`; but if the server goes down or stalls, that is the failure."""
        self.stalls.note_progress()
        task = asyncio.ensure_future(work)
        look: asyncio.Future[Cause | None] | None = None
        try:
            while not task.done() and not self.is_down():
                before = time.monotonic()
                await asyncio.wait([task], timeout=_POLL_SECONDS)
                if time.monotonic() - before > _FROZEN_SECONDS:  # This process was frozen too.
                    self.stalls.note_progress()
                self.stalls.note_progress(self._log.last_news)
                if self._is_dry:
                    require_free_memory()
                if look and look.done():
                    self._fail_if_stalled(look.result())
                    look = None
                elif not look and expect_progress and self.stalls.is_due:
                    look = asyncio.ensure_future(asyncio.to_thread(self._look))
            is_in_doubt = self.is_down() or isinstance(task.exception(), FailedError | UntestableError)
            if is_in_doubt and (cause := await self.first_cause()):
                raise ServerFailedError(cause)
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _look(self) -> Cause | None:
        processes = self._tree.processes()
        return self.stalls.look(processes, find_members(processes, self._tree.main_pid))

    def _fail_if_stalled(self, stall: Cause | None) -> None:
        if stall:
            self._write_stacks()
            # A rank that raised leaves the others waiting.
            raise ServerFailedError(self._log.diagnosis().cause or stall)

    def _write_stacks(self) -> None:
        heading = [] if self._log.file == SERVER_LOG else [f"##### {self._log.file.removesuffix('.log')}"]
        self._channel.write(
            "stacks.txt", "\n".join([*heading, *(stack.text for stack in self.stalls.stacks)])
        )
        self._has_recorded = True

    async def record_stacks(self) -> list[Member]:
        """Of a server that may be well, when another in its run has failed."""
        members = find_members(self._tree.processes(), self._tree.main_pid)
        if members and not self._has_recorded:
            await asyncio.to_thread(self.stalls.take_stacks, members)
            self._write_stacks()
        return members

    async def where_it_waits(self) -> Cause:
        """When another server in its run has found that none of them makes progress."""
        return self.stalls.where_it_waits(await self.record_stacks())

    def is_down(self) -> bool:
        self._first_dead = self._first_dead or [member for member in self._members if member.is_dead]
        return bool(self._first_dead) or self._tree.wait() is not None or self._log.fatal

    async def first_cause(self, *, waits: bool = True) -> Cause | None:
        """None if the server is well and its log is clean, so that the work's own error stands."""
        started = time.monotonic()
        # A cause can print after its victims.
        while (waits or self.is_down()) and time.monotonic() - started < _SETTLE_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            if self.is_down() and time.monotonic() - max(self._log.last_output, started) > _QUIET_SECONDS:
                break
        is_down = self.is_down()
        cause = self._log.diagnosis(failed=self._tree.wait() not in (None, 0)).cause
        return self._with_deaths(cause) if is_down or cause else None

    def _with_deaths(self, cause: Cause | None) -> Cause:
        dead = sorted(
            self._first_dead, key=lambda member: (member.role != "Worker", member.role == "APIServer")
        )
        ranks = sorted(member.rank for member in dead if member.rank is not None)
        if cause:
            return cause if cause.ranks else dataclasses.replace(cause, ranks=ranks)
        exit_code = self._tree.wait()
        if dead and dead[0].role != "APIServer":
            title = f"{dead[0].role} died without a word"
        elif exit_code is not None:
            title = f"the server {ending(exit_code)} without a word"
        else:
            title = "the server went down without a word"
        # A victim of another server says so or exits, but is not ended by a signal.
        tier = Tier.ROOT if (exit_code or 0) < 0 else Tier.SILENCE
        cause = make_cause("native_crash", title, excerpt=self._log.last_lines, ranks=ranks)
        return dataclasses.replace(cause, tier=tier)
