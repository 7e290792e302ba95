"""Following a job's output, and taking the node's frames out of it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import aiohttp

from vrepro.cluster.api import RayApi, RayError, UnknownToRayError
from vrepro.cluster.lease import Lease
from vrepro.node.job.channel import read_frame

ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
_POLL_SECONDS = 0.2
_UNREACHABLE_SECONDS = 60
_PENDING_STOP_SECONDS, _STOP_SECONDS = 3, 45

Frame = dict[str, Any]


class Follower:
    """Frames are numbered, so the output can be read again from its start and each is still taken once."""

    def __init__(
        self, api: RayApi, job_id: str, on_frame: Callable[[Frame], object], lease: Lease | None = None
    ) -> None:
        self.status = "PENDING"
        self.other_output: list[str] = []
        """Lines that are no frames: a traceback of the job itself, say."""
        self._api = api
        self._job_id = job_id
        self._on_frame = on_frame
        self._next_frame = 0
        self._last_frame = math.inf
        self._lease = lease
        self._patience = lease.grace if lease else _UNREACHABLE_SECONDS
        self._told_to_stop: float | None = None
        self._failing_since: float | None = None

    def _take(self, lines: list[str]) -> None:
        for line in lines:
            if not (frame := read_frame(line)):
                self.other_output = [*self.other_output[-50:], line[:500]] if line else self.other_output
            elif frame["number"] == self._next_frame:
                self._next_frame += 1
                self._last_frame = time.monotonic()
                self._on_frame(frame)

    def catch_up(self) -> None:
        """Reads the whole output, since Ray's stream lags by up to two seconds. A dead node has none."""
        with contextlib.suppress(RayError):
            output = self._api.output(self._job_id)
            self.other_output = []
            self._take(output.split("\n"))

    async def _stream(self) -> None:
        url = f"{self._api.url}/api/jobs/{self._job_id}/logs/tail"
        async with aiohttp.ClientSession(
            headers=self._api.headers, trust_env=not self._api.is_loopback
        ) as session:
            while True:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with session.ws_connect(url, max_msg_size=0) as socket:
                        unfinished = ""
                        async for message in socket:
                            if isinstance(message.data, str):
                                *lines, unfinished = (unfinished + message.data).split("\n")
                                self._take(lines)
                await asyncio.sleep(1)

    def _poll(self, should_stop: bool) -> dict[str, Any] | None:
        """Returns None while Ray has been unreachable for only a short time."""
        try:
            if should_stop and self._told_to_stop is None:
                self._api.stop(self._job_id)
                self._told_to_stop = time.monotonic()
            if self._lease and not should_stop:
                self._lease.renew_if_due()
            job = self._api.job(self._job_id)
        except RayError as error:
            self._failing_since = self._failing_since or time.monotonic()
            is_hopeless = should_stop or isinstance(error, UnknownToRayError)
            if is_hopeless or time.monotonic() - self._failing_since > self._patience:
                raise
            return None
        self._failing_since, self.status = None, job["status"]
        return job

    def _give_up_if_silent(self) -> None:
        """A job that is frozen, or whose disk is full, runs on as far as Ray can tell."""
        if time.monotonic() - self._last_frame > self._patience:
            self.catch_up()
        if time.monotonic() - self._last_frame > self._patience and self._told_to_stop is None:
            self._api.stop(self._job_id)
            raise RayError(f"the job was silent for {self._patience:g} s, and was stopped")

    def _is_past_waiting_for(self, status: str) -> bool:
        """Ray stops a job only once it has started, and on a node that is cut off, never."""
        patience = _PENDING_STOP_SECONDS if status == "PENDING" else _STOP_SECONDS
        return self._told_to_stop is not None and time.monotonic() - self._told_to_stop > patience

    async def until_started(self, has_waited_enough: Callable[[], bool]) -> None:
        while self.status == "PENDING" and not has_waited_enough():
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(self._poll, False)

    async def until_ended(self, should_stop: Callable[[], bool]) -> dict[str, Any]:
        """Ray's record of the job, once it has ended. It is told to stop as soon as `should_stop` says so."""
        stream: asyncio.Task[None] | None = None
        try:
            while True:
                if job := await asyncio.to_thread(self._poll, should_stop()):
                    if self.status in ENDED:
                        return job
                    if self._is_past_waiting_for(self.status):
                        return job | {"status": "STOPPED"}
                    self._give_up_if_silent()
                    if self.status == "RUNNING":
                        stream = stream or asyncio.create_task(self._stream())
                if stream and stream.done():
                    stream.result()  # it ends only by an error in `on_frame`
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            if stream:
                stream.cancel()
                await asyncio.gather(stream, return_exceptions=True)
