"""What every kind of step declares, and what it is given to run and to export itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import httpx

from vrepro.builds.cache import Cache
from vrepro.diagnose import Cause
from vrepro.records import Record, StepRecord
from vrepro.steps.flips import Answers
from vrepro.syntax.values import Bound

M = TypeVar("M", bound=Record)


class ServerHandle(Protocol):
    url: str
    model_name: str
    api_key: str
    flags: dict[str, Any]
    client: httpx.AsyncClient

    @property
    def chunk_tokens(self) -> int | None:
        """The most tokens in one engine step, if the server has said."""

    def note_progress(self) -> None:
        """Tells the watchdog that the server has just done some work."""


class ProgramExit(NamedTuple):
    code: int  # minus the signal, if one ended the program
    last_lines: str
    cause: Cause | None  # what its output blames, unless it exited with 0


class StepContext(Protocol[M]):
    """The node, as a step sees it."""

    name: str
    metrics: M
    """A step fills these in as it goes, so that a failure keeps what was measured before it."""
    baseline: Answers
    python: str
    """The build's."""
    python_version: str
    env: dict[str, str]
    """For a program that the build's Python runs."""
    host_env: dict[str, str]
    """For a program that vrepro's own Python runs."""
    scratch: Path
    cache: Cache
    is_dry: bool
    has_own_tests: bool
    """Whether `copy_sources` gives the tests of this very build."""

    @property
    def server(self) -> ServerHandle:
        """Only for a step that `needs_server`."""

    def record(self, file: str, fields: dict[str, Any]) -> None:
        """Adds a line to a JSON Lines file of the result folder."""

    def reference_python(self) -> str:
        """The build's, or one with a newer transformers. It takes `env` too."""

    def install(self, packages: Sequence[str], *, with_dependencies: bool = True) -> Path:
        """A folder for the path, with what the build lacks of these."""

    def blame(self, cause: Cause) -> Cause:
        """The cause; or one of the kind `environment`, if it follows from a module that the run lacks."""

    def copy_sources(self, folder: Path) -> str:
        """Fills `folder` with the build's repository, less its `vllm` package. Returns where that is from."""

    async def run_program(
        self, name: str, command: Sequence[str], env: Mapping[str, str], cwd: Path, poll: Callable = ...
    ) -> ProgramExit:
        """The output goes to the step's log. `poll` is called now and then while the program runs."""


@dataclass(frozen=True)
class ExportContext:
    record: StepRecord
    inputs: Collection[str]
    """The files that the script carries."""
    served_model: str | None
    timeout: float
    accuracy: Bound | None


class DryStep(NamedTuple):
    """What a dry run does in place of a step."""

    action: "Action"
    note: str
    keeps_expectations: bool = False


class Action(ABC, Generic[M]):
    """The base of each kind of step. A subclass is also the schema of its key in a scenario."""

    metrics_type: ClassVar[type[Record]]
    file_fields: ClassVar[tuple[str, ...]]
    """The fields that name files. Those travel to the node, and are stored and exported with the run."""
    sends_traffic: ClassVar[bool]
    """The watchdog then expects the server to make progress."""
    uses_source_tree: ClassVar[bool] = False
    """A bisect then also searches the commits that change only tests."""

    @property
    def needs_server(self) -> bool:
        return self.sends_traffic

    @property
    def batch(self) -> int:
        """The most requests that it has under way at once."""
        return getattr(self, "concurrency", 1)

    @property
    def data_set(self) -> str | None:
        """Names what `download` fetches, if the step reads something from the network."""
        return None

    def download(self, host_env: Mapping[str, str], env: Mapping[str, str]) -> None:
        """Runs on the node before the GPUs are taken, if there is a `data_set`."""
        raise NotImplementedError

    @abstractmethod
    async def run(self, context: StepContext[M]) -> None:
        """Passes by returning. Raises `FailedError` or `UntestableError` otherwise."""

    @abstractmethod
    def export(self, context: ExportContext) -> Iterator[str]:
        """Lines of bash that do the same without vrepro. They may use ./python, $PYTHON and $URL."""

    @abstractmethod
    def without_values(self, name: str) -> DryStep | None:
        """None if the step can run as it is beside a dry server."""


def client_call(*words: str) -> str:
    """A line of an exported script that calls a function of `export/client.py`."""
    return f'"$PYTHON" client.py {" ".join(words)}'
