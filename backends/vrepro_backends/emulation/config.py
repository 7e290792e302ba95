"""What the harness tells the processes of a run about the GPU to emulate."""

import dataclasses
import functools
import json
import os
from typing import Literal

from vrepro_backends.gpus import GPUS, Gpu

VARIABLE = "VREPRO_EMULATION"
Mode = Literal["cpu", "cuda", "dry"]


@dataclasses.dataclass(frozen=True)
class Config:
    gpu: str
    """The name of the described GPU."""
    mode: Mode = "cpu"
    """`cpu` and `cuda` compute values on a CPU or an NVIDIA GPU. `dry` computes only indices."""
    memory_check: bool = True
    compile: bool = False
    """Whether torch.compile runs."""
    batches: tuple[int, ...] = ()
    """How many requests each step of the scenario sends at once. Graphs are captured for these batches."""
    rank: int | None = None
    """The rank that a dry run stands for. By default it is the first of the pipeline's last stage."""
    hf_config: str | None = None
    """Where a dry run reads the model's small files, in place of the model's own name."""
    op_sources: str | None = None
    """For a dry run: the folder whose `csrc` declares the build's compiled ops."""
    aiter: Literal["pinned", "other"] | None = None
    """Set when AITER's own Python runs. It says whether that is the revision that the build pins."""
    aiter_tables: str | None = None
    """For a run with values: the checkout of AITER whose tables say which GEMMs are tuned."""
    aiter_pin: str | None = None
    """For a dry run: the tag of AITER that the build pins."""
    stall_seconds: float = 120
    """The scenario's `timeouts.stall`. The interpreter gives up on a loop before that."""

    @classmethod
    def parse(cls, text: str) -> "Config":
        return cls(**json.loads(text))

    def as_env(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}


def is_emulated() -> bool:
    return VARIABLE in os.environ


@functools.cache
def config() -> Config:
    return Config.parse(os.environ[VARIABLE])


def described_gpu() -> Gpu:
    return GPUS[config().gpu]
