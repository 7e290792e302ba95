"""The schema of a scenario, with its profile and overrides applied."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from vrepro.gpus import ACCELERATORS
from vrepro.scenario.by_version import VersionRule
from vrepro.scenario.servers import MOST_NODES, ServerSpec, Transfer
from vrepro.steps import Requests, Step
from vrepro.steps.requests import DRY_TRAFFIC
from vrepro.syntax.flags import long_name, to_arguments
from vrepro.syntax.values import (
    Bound,
    Duration,
    Name,
    OneOrMore,
    Options,
    Package,
    Section,
    Share,
    Text,
    VariableName,
    Word,
    one_of,
)
from vrepro_backends.gpus import GPUS

FORMAT_VERSION = 1
AUTO = "mini/auto"
BACKENDS = ("upstream", "bundled")
OPS = ("sparse_mla", "indexer", "mla", "dense_attention", "moe_routing", "shared_expert", "experts")

Backend = Literal["upstream", "bundled"]


def _fraction(bound: Bound) -> Bound:
    if (bound.min or 0) > 1 or (bound.max or 0) > 1:
        raise ValueError("accuracy runs from 0 to 1, as any share does; write 93% as 0.93")
    return bound


def _servable(flags: dict[str, Any]) -> dict[str, Any]:
    if any("\0" in argument for argument in to_arguments(flags)):
        raise ValueError("a NUL character cannot be passed to a program; remove it")
    port = str(flags.get("port", 1))
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError("'port' takes a number from 1 to 65535; leave it out to get a free one")
    return flags


class Needs(Section):
    gpus: int = Field(default=0, ge=0, le=1024)
    """On each node."""
    nodes: int = Field(default=1, ge=1, le=MOST_NODES)
    """How many nodes the server's ranks are spread over."""
    accelerator: Annotated[list[Annotated[str, one_of(*ACCELERATORS)]], OneOrMore] = []
    """GPU models that will do. Empty means any."""


class Expect(Section):
    """What must hold, besides no failure."""

    kv_cache_tokens: Bound | None = None
    kv_cache_gib: Bound | None = None
    weights_gib: Bound | None = None
    """On one rank."""
    accuracy: Annotated[Bound, AfterValidator(_fraction)] | None = None
    transferred_share: Annotated[Bound, AfterValidator(_fraction)] | None = None
    """Of the prompt tokens that decode servers lacked. With `transfer`, at least 0.9 by default."""
    boot_seconds: Bound | None = None
    graphs_captured: Bound | None = None
    late_compiles: Bound | None = None
    """Kernels compiled inside a graph capture, or after warm-up."""
    memory_faults: Bound | None = None
    fusions: dict[Word, Bound] = {}
    """How often each of vLLM's compiler passes must match, in the profile `dry-compile`."""
    ops: dict[Annotated[str, one_of(*OPS)], Word] = {}
    """The implementation that must have run each op; `*` matches any text."""


class Gates(Section):
    """How far a metric may move from its baseline before a sweep reports it."""

    kv_cache: Share = 0.01
    timing: Share = 0.1
    """The least change of throughput or latency; it must also exceed the measured noise."""
    logprobs: float = Field(default=0.1, ge=0)
    """The median change of a token's logprob."""
    work: Share = 0
    """The growth of a dry run's counts of work. Bytes and operations may always grow by 2%."""


class Timeouts(Section):
    stall: Duration = 120
    """How long the server may make no progress."""
    boot: Duration = 7200
    step: Duration = 7200


class Dry(Section):
    """Serve the model for its shapes alone, with no weights. One process stands for one rank."""

    rank: int | None = Field(default=None, ge=0)
    """Which. By default the first rank of the last pipeline stage."""
    compile: bool = False
    """Also run torch.compile's passes, on the fewest layers that hold every kind, and compile each kernel."""


class Miniature(Section):
    """How `mini/auto` is made."""

    seed: int = Field(default=0, ge=0)
    """Of the weights."""
    real_ranks: int | None = Field(default=None, ge=1, le=1024)
    """The real model's tensor-parallel size, which gives the heads of a rank. By default the top level's."""
    max_ranks: int = Field(default=2, ge=1, le=64)
    """Parallel sizes fall until their product is within this. Each rank is a process."""
    overrides: Options = {}
    """Changes to the real config, made before it is shrunk. `--hf-overrides` adds to these."""
    shrink: bool = True
    """`false` takes the config as it is, and only gives it weights."""


class KnownBuild(Section):
    build: Word
    backend: Backend | None = None
    patches: Annotated[list[Word], OneOrMore] = []


class History(Section):
    """Where the bug is known to live."""

    bad: KnownBuild | None = None
    good: KnownBuild | None = None


class Scenario(Section):
    version: int = Field(default=FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    name: Name
    about: str = ""
    links: Annotated[list[str], OneOrMore] = []
    tags: Annotated[list[Name], OneOrMore] = []
    model: Word | None = None
    """A Hugging Face name, a folder, a shipped miniature such as `mini/glm`, or `mini/auto`."""
    hf_config: Word | None = None
    """A folder or Hugging Face name whose config a dry run or `mini/auto` reads, in place of `model`'s.

    It may also be the config itself, as JSON text."""
    miniature: Miniature = Miniature()
    needs: Needs = Needs()
    describe: Annotated[str, one_of(*GPUS)] | None = None
    """The GPU to describe to vLLM when the run is granted no AMD GPU."""
    dry: Dry | None = None
    """The built-in profiles `dry` and `dry-compile` set this."""
    memory_check: bool = True
    """On a CPU, the described GPU checks each address and index of its kernels. `false` turns that off."""
    backend: Backend = "upstream"
    build: Word | None = None
    """The default build spec."""
    patches: Annotated[list[Word], OneOrMore] = []
    """Patch files to apply to a copy of the build."""
    packages: Annotated[list[Package], OneOrMore] = []
    """More packages for the build's Python, as pip takes them. They go beside the build, never into it."""
    aiter: Word | None = None
    """An AITER in place of the build's: `REV` or `REPO@REV`. The revision `pinned` is the build's pin."""
    tests_from: Word | None = None
    """A release, checkout or `REPO@REV` whose tests a `pytest` step runs, in place of the build's own."""
    jit_cache: Literal["warm", "cold"] = "warm"
    """`cold` starts with empty Triton, Inductor and vLLM caches."""
    env: dict[VariableName, Text] = {}
    flags: Annotated[Options, AfterValidator(_servable)] = {}
    """`vllm serve` flags by long name: true is a switch, a mapping becomes JSON."""
    servers: dict[Name, ServerSpec] = {}
    """Several servers behind `vllm-router`, by name. Without it, the scenario is one server."""
    transfer: Transfer | None = None
    by_version: list[VersionRule] = []
    """Changes to `flags` and `env` for some builds, applied in order."""
    steps: list[Step] = []
    """In order. With none, boot and send one request."""
    expect: Expect = Expect()
    gates: Gates = Gates()
    timeouts: Timeouts = Timeouts()
    history: History = History()

    @model_validator(mode="after")
    def _is_runnable(self) -> Self:
        if self.needs_server and not self.model:
            raise ValueError("a step needs a server; add the key 'model'")
        if self.model and self.model.startswith("-"):
            raise ValueError("'model' starts with '-'; flags go under 'flags'")
        has_gpus = self.needs.gpus or any(server.needs.gpus for server in self.servers.values())
        if self.needs.accelerator and not has_gpus and not self.describe:
            raise ValueError("'needs' names an accelerator but no GPU; add 'gpus: 1', or 'describe'")
        if self.dry and (self.needs.gpus or not self.describe):
            raise ValueError("a dry run is on a CPU with a GPU described; use --profile dry, which sets that")
        if self.expect.accuracy and not any(step.eval for step in self.steps):
            raise ValueError("'expect.accuracy' needs a step that measures it; add '{eval: gsm8k}'")
        if len(self.named_steps) < len(self.steps):
            raise ValueError("two steps have one name; rename one")
        return self

    @property
    def named_steps(self) -> dict[str, Step]:
        steps = self.steps or [Step(requests=DRY_TRAFFIC if self.dry else Requests())]
        return {step.name or f"{step.kind}-{number}": step for number, step in enumerate(steps, 1)}

    @property
    def needs_server(self) -> bool:
        return any(step.action.needs_server for step in self.named_steps.values())

    @property
    def batches(self) -> tuple[int, ...]:
        """How many requests its steps have under way at once."""
        return tuple(sorted({step.action.batch for step in self.named_steps.values()}))

    @property
    def is_timed(self) -> bool:
        """Whether a time can decide its verdict, or move a sweep's gate."""
        timed_steps = (step.bench or step.expect.seconds or step.expect.throughput for step in self.steps)
        is_hurried = min(self.timeouts.stall, self.timeouts.boot, self.timeouts.step) < Timeouts().stall
        return bool(self.expect.boot_seconds) or any(timed_steps) or is_hurried

    @property
    def uses_source_tree(self) -> bool:
        return any(step.action.uses_source_tree for step in self.steps)

    def with_rules(self, holding: Collection[str]) -> Self:
        """With those `by_version` rules applied whose `when` is in `holding`."""
        flags, env = self.flags, self.env
        for rule in (rule for rule in self.by_version if rule.when in holding):
            left_out = set(map(long_name, rule.without))
            flags = {name: value for name, value in flags.items() if name not in left_out} | rule.flags
            env = {name: value for name, value in env.items() if name not in rule.without} | rule.env
        return self.model_copy(update={"flags": flags, "env": env, "by_version": []})

    def to_document(self) -> dict[str, Any]:
        """What a scenario file for exactly this would hold."""
        return {"version": self.version, **self.model_dump(mode="json", exclude_defaults=True)}
