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
from vrepro.errors import UntestableError
from vrepro.node.health.host_memory import require_free_memory
from vrepro.node.job.channel import Channel
from vrepro.node.server.log import Log
from vrepro.node.server.members import Member, find_members
from vrepro.node.server.stalls import StallDetector
from vrepro.process.tree import ProcessTree
from vrepro.steps.failures import FailedError, ending

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 0.5
_SETTLE_SECONDS = 1.5
_FROZEN_SECONDS = 5

T = TypeVar("T")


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

    def note_members(self) -> None:
        self._members = find_members(self._tree.processes(), self._tree.main_pid)

    async def guard(self, work: Coroutine[Any, Any, T], *, expect_progress: bool = True) -> T:
        """The outcome of `work`; but if the server goes down or stalls, that is the failure."""
        self.stalls.note_progress()
        task = asyncio.ensure_future(work)
        look: asyncio.Future[Cause | None] | None = None
        try:
            while not task.done() and not self._is_down():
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
            if self._is_down() or isinstance(task.exception(), FailedError | UntestableError):
                await self._fail_with_first_cause()
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _look(self) -> Cause | None:
        processes = self._tree.processes()
        return self.stalls.look(processes, find_members(processes, self._tree.main_pid))

    def _fail_if_stalled(self, stall: Cause | None) -> None:
        if stall:
            self._channel.write("stacks.txt", "\n".join(stack.text for stack in self.stalls.stacks))
            # A rank that raised leaves the others waiting.
            raise FailedError(self._log.diagnosis().cause or stall)

    def _is_down(self) -> bool:
        self._first_dead = self._first_dead or [member for member in self._members if member.is_dead]
        return bool(self._first_dead) or self._tree.wait() is not None or self._log.fatal

    async def _fail_with_first_cause(self) -> None:
        """Returns only if the server is well and its log is clean, so that the work's own error stands."""
        started = time.monotonic()
        while time.monotonic() - started < _SETTLE_SECONDS:  # a cause can print after its victims
            await asyncio.sleep(_POLL_SECONDS)
            if self._is_down() and time.monotonic() - max(self._log.last_output, started) > _QUIET_SECONDS:
                break
        is_down = self._is_down()
        cause = self._log.diagnosis(failed=self._tree.wait() not in (None, 0)).cause
        if not is_down and not cause:
            return
        raise FailedError(self._with_deaths(cause))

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
        return make_cause("native_crash", title, excerpt=self._log.last_lines, ranks=ranks)
