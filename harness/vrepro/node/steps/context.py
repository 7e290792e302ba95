"""What a step has to work with."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vrepro.judge.answers import Answers
from vrepro.node.channel import Channel
from vrepro.node.launch import Launch
from vrepro.node.log import Log
from vrepro.node.server import Server
from vrepro.process.tree import ProcessTree


@dataclass(frozen=True)
class StepContext:
    name: str
    launch: Launch
    channel: Channel
    server: Server | None
    timeout: float
    baseline: Answers = field(default_factory=dict)
    """How a sweep's baseline answered this step's questions."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The step fills this as it goes, so that a failure keeps the metrics so far."""

    def start(self, command: Sequence[str], env: Mapping[str, str], cwd: Path) -> tuple[ProcessTree, Log]:
        """Start a program whose output goes to this step's log. The caller stops and closes them."""
        log = Log(f"step-{self.name}.log", self.channel)
        return self.launch.start(command, log.feed, env, cwd), log


async def exit_code_of(tree: ProcessTree) -> int:
    while (exit_code := tree.wait()) is None:
        await asyncio.sleep(0.05)
    return exit_code
