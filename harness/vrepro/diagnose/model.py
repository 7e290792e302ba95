"""The records that a diagnosis is made of."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from vrepro.diagnose.tracebacks import Frame

Kind = Literal[
    "gpu_memory_fault",
    "gpu_hang",
    "gpu_error",
    "out_of_memory",
    "collective_failure",
    "python_exception",
    "native_crash",
    "compile_failure",
    "invalid_config",
    "environment",
    "stall",
    "expectation",
    "none",
]


class Tier(IntEnum):
    """How far from the root a finding lies. A lower tier wins wherever it stands, in whichever log."""

    ROOT = 0  # says what went wrong
    RELAYED = 1  # a root, repeated by another process without its traceback
    SYMPTOM = 2  # a collective's error or an abort: the cause, unless something explains it
    SILENCE = 3  # a death or a time-out that gives no reason
    VICTIM = 4  # a peer went away
    ECHO = 5  # "see above"


@dataclass(frozen=True)
class Cause:
    kind: Kind
    title: str  # one line, without secrets
    signature: str  # equal for one bug from run to run
    ranks: list[int] = field(default_factory=list)  # those that the log names; empty where it names none
    excerpt: str = ""
    files: list[str] = field(default_factory=list)  # of its traceback, innermost first: vllm/v1/x.py
    frames: tuple[Frame, ...] = ()  # whose lines tell it from others with its signature
    test: str | None = None  # pytest's id
    tier: Tier = field(default=Tier.ROOT, compare=False)

    @property
    def statements(self) -> str:
        """Those of `frames`, without comments and spaces."""
        return "\n".join(re.sub(r"\s+#.*|\s", "", frame.source) for frame in self.frames if frame.source)


@dataclass
class Facts:
    kv_cache_gib: float | None = None  # the final size, smallest over ranks
    kv_cache_tokens: int | None = None
    chunk_tokens: int | None = None  # the most in one engine step, where prefill is chunked
    memory_faults: int = 0
    memory_faults_by_rank: dict[str, int] = field(default_factory=dict)  # "unknown" where the log can't say
    graphs: dict[str, int] = field(default_factory=dict)  # captured, by mode: "full", "piecewise"
    late_kernels: list[str] | None = None  # compiled after warm-up; None where vLLM did not watch for them
    backends: dict[str, str] = field(default_factory=dict)  # by layer: "attention", "moe", ...
    versions: dict[str, str] = field(default_factory=dict)
    process_ranks: dict[int, int] = field(default_factory=dict)  # pid to rank


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause | None
    facts: Facts
    unplaced: list[str] = field(default_factory=list)  # the last error lines of a log that has no cause


@dataclass(frozen=True)
class Finding:
    """One candidate for the first cause."""

    kind: Kind
    title: str
    identity: str  # what tells this bug from others; the signature is made from it
    tier: Tier = Tier.ROOT
    vague: bool = False  # gives way to a GPU fault, hang or exhaustion that the log also shows
    note: str = ""  # which of the evidence's notes completes the title
    files: tuple[str, ...] = ()
    frames: tuple[Frame, ...] = ()
