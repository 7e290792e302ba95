"""Where the parts of a run tell each other how they stand.

Parts in one job share the object. Between jobs it is mirrored through Ray's key-value store, so a run needs
no client to hold it together, and opens no port of ours to commands.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from vrepro.errors import ClusterError
from vrepro.node.job.lease import RAY_PYTHON_VARIABLE
from vrepro.node.job.spec import Team
from vrepro.process.tree import ProcessTree
from vrepro.records import Record
from vrepro.scenario.parts import Part
from vrepro.scenario.wiring import Place

_BEAT_SECONDS, _BLOCKED_SECONDS = 0.25, 3
_SECONDS_TO_APPEAR = 900  # A node's first job may install our dependencies.


class PartState(Record):
    place: Place | None = None
    """Set once the part has its build and model, and could boot."""
    probe_port: int | None = None
    """Accepts connections and nothing else, so that a peer can tell whether the network is up."""
    build: str | None = None
    build_name: str = ""
    is_ready: bool = False
    step: str | None = None
    """The first part says which step it runs, and whether that sends traffic."""
    expects_progress: bool = False
    progress: int = 0
    """Grows while the part's server works."""
    recomputed_tokens: int = 0
    """After KV loads that failed."""
    is_over: bool = False
    """It has failed, or run the last step. That ends the run."""
    has_failed: bool = False
    has_stalled: bool = False
    is_settled: bool = False
    """It has made its findings, so its peers may stop."""
    is_stopped: bool = False


class Board:
    def __init__(self, parts: Sequence[Part], team: Team) -> None:
        self.states = [PartState() for _ in parts]
        self._team = team
        self._jobs = [part.job for part in parts]
        self._heard: dict[int, float] = {}
        self._gaps: dict[int, tuple[float, float]] = {}
        """By job: when its last long silence ended, and how long that was."""
        self._started = self._looked = time.monotonic()
        self._unfinished = b""
        self._link: ProcessTree | None = None

    @contextlib.contextmanager
    def mirrored(self, folder: Path) -> Iterator[None]:
        if len(self._team.nodes) == 1:
            yield
            return
        done = threading.Event()
        python = os.environ.get(RAY_PYTHON_VARIABLE, sys.executable)
        script, file = Path(__file__).with_name("board_link.py").read_text(), folder / "state.json"
        command = [python, "-c", script, str(file), str(self._team.job), *self._team.keys]
        writer = threading.Thread(target=self._write_often, args=[file, done], daemon=True)
        with ProcessTree(command, self._take) as self._link:
            writer.start()
            try:
                yield
            finally:
                time.sleep(4 * _BEAT_SECONDS)  # for the last state to get out
                done.set()
                writer.join()

    def _write_often(self, file: Path, done: threading.Event) -> None:
        """The time is part of it, so that peers see a change for as long as this process runs."""
        own = [at for at, job in enumerate(self._jobs) if job == self._team.job]
        while not done.wait(_BEAT_SECONDS):
            if time.monotonic() - self._looked > _BLOCKED_SECONDS:
                self.states[own[0]].progress += 1  # A step that installs something keeps no server busy.
            states = {at: self.states[at].model_dump() for at in own}
            with contextlib.suppress(OSError):  # Peers then find this part silent.
                file.with_suffix(".new").write_text(json.dumps([self._team.job, time.time(), states]))
                file.with_suffix(".new").rename(file)

    def _take(self, output: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + output).split(b"\n")
        for line in (line for line in lines if line.startswith(b"@state ")):
            job, _, states = json.loads(line.removeprefix(b"@state "))
            for at, state in states.items():
                self.states[int(at)] = PartState.model_validate(state)
            now = time.monotonic()
            if (gap := now - self._heard.get(job, now)) > self._team.patience / 4:
                self._gaps[job] = (now, gap)
            self._heard[job] = now

    def _other_jobs(self) -> Iterator[int]:
        """Those that have not ended."""
        running = {job for job, state in zip(self._jobs, self.states, strict=True) if not state.is_stopped}
        return iter(sorted(running - {self._team.job}))

    def lost(self, job: int, what: str) -> ClusterError:
        names = [self._team.nodes[one].name for one in (self._team.job, job)]
        return ClusterError(f"{names[0]} lost {names[1]}: {what}; check that node and the network to it")

    def require_peers(self) -> None:
        now = self._looked = time.monotonic()
        for job in self._other_jobs():
            if self._link and self._link.wait() is not None:
                raise ClusterError("this node's Ray cannot reach its key-value store; upgrade Ray there")
            if job not in self._heard and now - self._started > _SECONDS_TO_APPEAR:
                raise self.lost(job, "its job never started")
            if now - self._heard.get(job, now) > self._team.patience:
                raise self.lost(job, f"it was silent for {self._team.patience:g} s")

    def require_no_outage(self, seconds: float) -> None:
        """A link that was down a while ago, and is up again, may be why a server has failed since."""
        for job, (ended, gap) in self._gaps.items():
            if time.monotonic() - ended < seconds:
                raise self.lost(job, f"it was silent for {gap:.0f} s just before a failure")
