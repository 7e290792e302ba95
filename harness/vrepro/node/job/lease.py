"""The node's side of a lease: notices when the client has stopped renewing it.

The client can reach only Ray's dashboard, and a node only the head's store, so they meet there: the client
overwrites a tiny package, and the node watches it change.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from vrepro.process.tree import ProcessTree

RAY_PYTHON_VARIABLE = "VREPRO_RAY_PYTHON"
RENEWALS_IN_A_GRACE = 10
_FIRST_ANSWER_SECONDS = 6


class LeaseWatch:
    def __init__(self, key: str, grace: float, on_end: Callable[[], object]) -> None:
        self.is_unreadable = False
        self._key, self._grace, self._on_end = key, grace, on_end
        self._value = b""
        self._renewed = time.monotonic()
        self._not_before = float("inf")
        threading.Thread(target=self._watch, daemon=True).start()

    def _take(self, output: bytes) -> None:
        if b"@ready" in output:
            self._not_before = time.monotonic() + _FIRST_ANSWER_SECONDS
        for value in re.findall(rb"@value (\w*)\n", output):
            if value and value != self._value:
                self._value, self._renewed = value, time.monotonic()
            self._not_before = 0

    def _watch(self) -> None:
        time.sleep(self._grace / RENEWALS_IN_A_GRACE)  # a short run is spared the import of Ray
        python = os.environ.get(RAY_PYTHON_VARIABLE, sys.executable)
        command = [python, "-c", Path(__file__).with_name("lease_reader.py").read_text(), self._key]
        with ProcessTree(command, self._take) as reader:
            while time.monotonic() < max(self._renewed + self._grace, self._not_before):
                if reader.wait() is not None and self._not_before == float("inf"):
                    self.is_unreadable = True
                    return
                time.sleep(0.2)
            self._on_end()
