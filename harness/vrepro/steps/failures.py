"""How a step says that the build failed."""

import signal

from vrepro.diagnose import Cause


class FailedError(Exception):
    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.title)
        self.cause = cause


def ending(exit_code: int) -> str:
    """Completes "the script ..."."""
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was ended by {names.get(-exit_code, f'signal {-exit_code}')}"
