"""The kinds of step. A new one is a schema in scenario/steps.py, and a row here."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from vrepro.node.steps.bench import run_bench
from vrepro.node.steps.context import StepContext
from vrepro.node.steps.evaluate import run_eval
from vrepro.node.steps.logprobs import run_logprobs
from vrepro.node.steps.requests import run_requests
from vrepro.node.steps.script import run_script


async def run_idle(seconds: float, _: StepContext) -> None:
    await asyncio.sleep(seconds)


RUNNERS: dict[str, Callable[[Any, StepContext], Coroutine[Any, Any, None]]] = {
    "requests": run_requests,
    "idle": run_idle,
    "eval": run_eval,
    "bench": run_bench,
    "logprobs": run_logprobs,
    "script": run_script,
}
