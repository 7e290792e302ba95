"""The errors that vrepro raises, where a failure comes from, and the exit codes."""

from enum import IntEnum, StrEnum


class ExitCode(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    UNTESTABLE = 125
    INTERRUPTED = 130


class Origin(StrEnum):
    """Where a failure comes from. Retries and node blame go by this."""

    BUILD = "build"  # the build or the scenario; another try would end the same way
    NODE = "node"  # the node failed a health check, or is the only one that fails
    CLUSTER = "cluster"  # Ray could not be reached, had no fitting node, or lost the job
    CANCELLED = "cancelled"  # a user or a search stopped the run
    EMULATION = "emulation"  # the described GPU or the dry run lacks something


class InputError(Exception):
    """Something that the user gave us is wrong. The message names the cause and the fix."""


class UntestableError(Exception):
    """The machine, the build or the cluster kept us from testing. Says nothing about the bug."""

    origin = Origin.BUILD


class UnfitNodeError(UntestableError):
    origin = Origin.NODE

    def __str__(self) -> str:
        return f"the node is unfit: {super().__str__()}"


class ClusterError(UntestableError):
    origin = Origin.CLUSTER


class RunCancelledError(UntestableError):
    origin = Origin.CANCELLED


class EmulationError(UntestableError):
    origin = Origin.EMULATION
