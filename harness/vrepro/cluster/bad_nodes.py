"""Nodes that failed during this command. They get work only when no other node can take it."""

import math
import time


class BadNodes:
    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        """By node; also for nodes that are no longer avoided."""
        self._until: dict[str, float] = {}

    def add(self, node: str, reason: str, seconds: float = math.inf) -> None:
        if (until := time.monotonic() + seconds) > self._until.get(node, 0):
            self.reasons[node], self._until[node] = reason, until

    def holds(self, node: str) -> bool:
        return time.monotonic() < self._until.get(node, 0)
