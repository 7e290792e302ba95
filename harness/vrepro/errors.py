"""The two ways in which vrepro declines, and the exit codes that it ends with."""

from enum import IntEnum


class ExitCode(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    UNTESTABLE = 125
    INTERRUPTED = 130


class InputError(Exception):
    """Something that the user gave us is wrong. The message names the cause and the fix."""


class UntestableError(Exception):
    """The machine, the build or the cluster kept us from testing. Says nothing about the bug."""
