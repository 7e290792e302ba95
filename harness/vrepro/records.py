"""What a run records. `Evidence` is what the node saw; a `Result` is that with a verdict."""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from vrepro.diagnose import Cause, make_cause
from vrepro.diagnose.signature import narrowed
from vrepro.errors import Origin, UntestableError
from vrepro_backends.emulation.config import Config as Emulation
from vrepro_backends.events import KernelKind

RESULT_FORMAT = 1
QUESTIONS_FILE = "questions.jsonl"
LOGPROBS_FILE = "logprobs.jsonl"
TESTS_FILE = "tests.jsonl"
WORK_FILE = "work.jsonl"
ACCEPTED_FILE = "accepted.json"


Verdict = Literal["pass", "fail", "untestable"]
# For fields that a run of one server on one node does not have.
_IF_SET = Field(exclude_if=lambda value: value in (None, []))


class Record(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Phase(StrEnum):
    """The parts of a run, in order."""

    CLUSTER = "cluster"
    DOWNLOAD = "download"
    CHECKS = "checks"
    BUILD = "build"
    BOOT = "boot"
    STEP = "step"
    STOP = "stop"


class Failure(Record):
    kind: str
    title: str
    signature: str
    """Equal for one failure across runs and builds."""
    broad_signature: str | None = None
    """The signature without the line that raised, or the expectation's step, where those are part of it."""
    test: str | None = None
    """In a pytest step, the test's id."""
    origin: Origin = Origin.BUILD
    phase: Phase | None = None
    """None for a missed expectation of the whole scenario."""
    step: str | None = None
    """The step's name if `phase` is `step`, and otherwise the phase's."""
    ranks: list[int] = []
    excerpt: str = ""
    files: list[str] = []
    """Source files in the traceback."""
    server: Annotated[str | None, _IF_SET] = None
    node: Annotated[str | None, _IF_SET] = None
    """In a run of several servers or nodes: where it happened."""
    precedence: Annotated[list[int], _IF_SET] = []
    """Of the failures in such a run, the one with the lowest is the first cause."""

    @classmethod
    def of(cls, cause: Cause, at: Phase | str | None, origin: Origin = Origin.BUILD) -> Self:
        """`at` is a phase, or the name of a step."""
        phase = at if at is None or isinstance(at, Phase) else Phase.STEP
        failure = cls.model_validate(vars(cause) | {"origin": origin, "phase": phase, "step": at and str(at)})
        return failure.narrowed_to(cause.statements)

    def narrowed_to(self, place: str | None) -> Self:
        both = {"signature": narrowed(self.signature, place), "broad_signature": self.signature}
        return self.model_copy(update=both) if place else self

    @property
    def place(self) -> str:
        """How the title ends, in a run of several servers or nodes."""
        return f" [{self.server} on {self.node}]" if self.server else ""

    @property
    def signatures(self) -> set[str]:
        return {self.signature, self.broad_signature or self.signature}

    def is_same(self, other: "Failure", *, on_any_line: bool = False) -> bool:
        """A failure whose line is unknown is the same as one on any line."""
        if self.kind == "expectation" and self.step != other.step:
            return False
        if on_any_line:
            return bool(self.signatures & other.signatures)
        return self.signature in other.signatures or other.signature in self.signatures

    @classmethod
    def untestable(cls, error: UntestableError, at: Phase | str | None) -> Self:
        """The message's first line is the title. It is never cut short, since it ends with the fix."""
        title, _, detail = str(error).partition("\n")
        failure = cls.of(make_cause("environment", title, excerpt=detail), at, error.origin)
        return failure.model_copy(update={"title": title})

    @property
    def at(self) -> Phase | str | None:
        return self.step if self.phase is Phase.STEP else self.phase

    def is_in_step(self, name: str) -> bool:
        return self.phase is Phase.STEP and self.step == name


class Work(Record):
    """What one engine step asks of one GPU. These are counts from a dry run, and no time."""

    launches: int = 0
    bytes_moved: int = 0
    operations: int = 0
    collectives: int = 0
    host_syncs: int = 0


class Metrics(Record):
    """None means not measured."""

    kv_cache_gib: float | None = None
    kv_cache_tokens: int | None = None
    weights_gib: float | None = None
    """On the rank that holds the most."""
    accuracy: float | None = None
    """The lowest of the eval steps'."""
    accuracy_stderr: float | None = None
    accuracy_label: str | None = None
    """What was scored: only a task's own data set carries the task's name."""
    transferred_share: Annotated[float | None, _IF_SET] = None
    """Of the prompt tokens that decode servers did not have cached: those that came from a prefill server."""
    memory_faults: int | None = None
    memory_faults_by_rank: dict[str, int] = {}
    boot_seconds: float | None = None
    graphs_captured: int | None = None
    graphs_by_mode: dict[str, int] = {}
    late_compiles: int | None = None
    """How many kernels were compiled inside a graph capture, or after warm-up."""
    late_kernels: dict[str, str] = {}
    """Their names, each with when it first was: `capture` or `serving`."""
    throughput: float | None = None
    """Prompt and output tokens a second, in the last `bench` step."""
    fusions: dict[str, int] = {}
    """How often each of vLLM's compiler passes matched, summed over the compiled graphs."""
    work: dict[str, Work] = {}
    """Of a fixed `prefill` step and a fixed `decode` step."""
    tensors_loaded: int | None = None
    """How many tensors without values a dry run took through vLLM's loader."""


class BuildRecord(Record):
    spec: str
    id: str | None = None
    """Names the content: equal ids ran equal code."""
    version: str | None = None
    commit: str | None = None
    modified: bool = False
    """A checkout with changes that are not committed."""
    patches: list[str] = []
    interpreter: str | None = None
    tree: str | None = None
    """The folder that was put first on the path; None for a vLLM used as installed."""
    added: list[str] = []
    """Folders of packages that came next on the path."""
    python: str | None = None
    torch: str | None = None
    triton: str | None = None
    transformers: str | None = None
    rocm: str | None = None
    aiter: str | None = None
    """The installed version, or the commit that was put in its place."""
    aiter_tree: str | None = None
    native: str | None = None
    """Where vLLM's compiled code came from."""
    image_digest: str | None = None
    """Of the container image; its id if it came from no registry."""

    def __str__(self) -> str:
        name = self.version or self.spec
        if self.commit and self.commit[:9] not in name:
            name += f" ({self.commit[:9]})"
        name += ", with uncommitted changes" if self.modified else ""
        return " + ".join([name, *self.patches])


class Hardware(Record):
    gpu: Literal["real", "described", "none"] = "none"
    """What the GPU that vLLM saw was."""
    described: str | None = None
    device: str | None = None
    """What really computed."""
    gpus: int = 0
    """Real GPUs granted."""
    gpu_ids: list[str] = []
    """As Ray granted them, also where the node only declares them."""
    cpu: str | None = None
    cores: int | None = None
    node: str | None = None
    unchecked: list[str] = []
    """What this run cannot vouch for."""

    @property
    def key(self) -> str:
        """Equal where KV sizes and answers can be compared."""
        real = f"{self.gpus}×{self.device}" if self.gpus else "CPU"
        return f"{self.described} described on {real}" if self.gpu == "described" else real

    def __str__(self) -> str:
        real = f"{self.gpus}×{self.device}" if self.gpus else f"a CPU ({self.cpu}, {self.cores} cores)"
        if self.gpu == "described":
            return f"{self.described} described, not real; ran on {real}"
        return real if self.device else "none: nothing ran"


class StepRecord(Record):
    name: str
    kind: str
    verdict: Verdict | Literal["skipped"] = "skipped"
    seconds: float | None = None
    metrics: dict[str, Any] = {}


class Check(Record):
    name: str
    step: str | None = None
    expected: str
    actual: float | str | None
    passed: bool | None
    """None when the metric was not measured."""


class ServerRecord(Record):
    """One server on one node."""

    name: str
    role: str | None = None
    node: str
    node_rank: int = 0
    log: str
    """The file's name."""
    failure: Failure | None = None
    """As it saw it, which may be as a victim."""
    metrics: Metrics = Metrics()
    gpu_ids: list[str] = []
    flags: dict[str, Any] = {}
    command: list[str] = []
    env: dict[str, str] = {}
    backends: dict[str, str] = {}
    ops: dict[str, list[str]] = {}
    kernels: dict[str, list[str]] = {}


class Evidence(Record):
    failure: Failure | None = None
    other_failures: list[Failure] = []
    """Of the further tests of a pytest step."""
    metrics: Metrics = Metrics()
    build: BuildRecord
    hardware: Hardware = Hardware()
    steps: list[StepRecord] = []
    model: str | None = None
    flags: dict[str, Any] = {}
    by_version: list[str] = []
    """The `when` of each of the scenario's `by_version` rules that applied."""
    command: list[str] = []
    """The server's whole command line."""
    env: dict[str, str] = {}
    """The variables that bear on vLLM, without secrets."""
    backends: dict[str, str] = {}
    """What vLLM says that it chose."""
    ops: dict[str, list[str]] = {}
    """The implementations that really ran, by op."""
    kernels: dict[str, list[str]] = {}
    """On a described GPU, by job: the classes in the model's layers, and the AITER functions called."""
    deviations: list[str] = []
    """Each way in which the run differs from the scenario's top level, or from a real GPU's defaults."""
    fixtures: str | None = None
    """A digest of what vrepro itself put into the run: a miniature's weights, and the vLLM variables that the
    described GPU forced. Where two passes differ in it, their metrics and answers cannot be compared."""
    patched: dict[str, str] = {}
    """Each name in vLLM, torch or Triton that the described GPU changed, with the reason."""
    patches_missed: dict[str, str] = {}
    """The targets of patches that this build lacks, each with the reason for its patch."""
    emulation: Emulation | None = None
    """What the described GPU was told."""
    skipped: dict[KernelKind, list[str]] = {}
    """The kernels that a dry run left out, by kind."""
    replaced: list[str] = []
    """The build's own classes and functions that the bundled backend took the place of, and did not test."""
    ignored: dict[str, str] = {}
    """Flags and variables that had no effect, as `flags.NAME` or `env.NAME`, each with why."""
    servers: Annotated[list[ServerRecord], _IF_SET] = []
    """In a run of several servers or nodes. The fields above then speak of all of them together."""

    @property
    def choices(self) -> dict[str, str]:
        """The backends and the kernels, by what they were chosen for."""
        # The log's wording changes between releases, so it counts only where no object was seen.
        chosen = {f"{job} kernels": ", ".join(names) for job, names in self.kernels.items()} or self.backends
        return chosen | {op: "+".join(names) for op, names in self.ops.items()}


class PhaseTime(Record):
    name: str
    seconds: float


class Attempt(Record):
    """Another run of the same plan, made to tell the node's fault from the build's."""

    id: str
    node: str | None
    verdict: Verdict
    title: str | None = None


class Night(Record):
    sweep: str
    build: str
    """As it was asked for, such as `latest`."""
    aiter: str | None = None
    """As it was asked for, if it was."""
    is_branch: bool = False
    """The build was asked for by a branch's name, and not by a tag or a hash."""


class Provenance(Record):
    """Two of the digests that go into a run's identity."""

    exported: str
    """Of the variables that bear on vLLM in the user's shell."""
    checks: str
    """Of vrepro's own code."""


class FaultLocation(Record):
    """What one rerun of a memory fault, with serialized launches, showed."""

    outcome: Literal["reproduced", "in_graph_replay", "not_reproduced", "other_failure", "untestable"]
    rerun: str
    """The rerun's id. Its folder lies inside the first run's."""
    kernel: str | None = None
    stack: list[str] = []
    """The lines of the Python stack at the launch, innermost call last."""
    title: str | None = None
    """What ended the rerun, if that was not a memory fault."""
    other_build: str | None = None
    """Set if the rerun's code differed from the first run's, as a checkout's can."""


class Result(Evidence):
    format: int = RESULT_FORMAT
    id: str
    scenario: str
    profile: str
    backend: str
    verdict: Verdict
    checks: list[Check] = []
    ray_job_id: str | None = None
    started: datetime
    seconds: float
    vrepro: str
    content: str | None = None
    """Equal for runs that did the same, on whatever build."""
    identity: str | None = None
    """Equal for runs that must end alike; see `run_identity`. None if a file changed during the run."""
    provenance: Provenance | None = None
    phases: list[PhaseTime] = []
    ray_node: str | None = None
    """The name of the cluster's node that it was sent to."""
    attempts: list[Attempt] = []
    night: Night | None = None
    """Set for the runs of a sweep."""
    fault_location: FaultLocation | None = None
    """Set once a memory fault has been rerun with serialized launches."""

    @property
    def is_infra_failure(self) -> bool:
        """The run was lost or stopped, which says nothing about the build."""
        return bool(self.failure and self.failure.origin in (Origin.NODE, Origin.CLUSTER, Origin.CANCELLED))

    @property
    def metrics_by_server(self) -> dict[str, Metrics]:
        """Empty for a run of one server."""
        heads = {server.name: server.metrics for server in self.servers if server.node_rank == 0}
        return heads if len(heads) > 1 else {}

    @property
    def is_dry(self) -> bool:
        return bool(self.emulation and self.emulation.mode == "dry")

    @property
    def has_memory_fault(self) -> bool:
        return self.failure is not None and self.failure.kind == "gpu_memory_fault"

    @property
    def has_fault_on_real_gpus(self) -> bool:
        """A real GPU reports a fault late, and seldom with its kernel."""
        return self.has_memory_fault and self.hardware.gpus > 0


def hardware_in(results: Iterable[Result]) -> list[str]:
    return sorted({str(result.hardware) for result in results if result.hardware.device})
