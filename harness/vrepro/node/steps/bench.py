"""The `bench` step: throughput and latency, with the spread of their rounds."""

import time
from statistics import fmean, median

from vrepro.node.steps.context import StepContext
from vrepro.node.steps.requests import Reply, send_all
from vrepro.scenario.steps import Bench


def _figures(replies: list[Reply], seconds: float) -> dict[str, float]:
    produced = sum(reply.output_tokens or 0 for reply in replies)
    figures = {
        "throughput": (produced + sum(reply.prompt_tokens or 0 for reply in replies)) / seconds,
        "output_throughput": produced / seconds,
        "first_token_ms": 1000 * median(reply.first_token_seconds or 0 for reply in replies),
    }
    gaps = [
        ((reply.seconds or 0) - (reply.first_token_seconds or 0)) / (reply.output_tokens - 1)
        for reply in replies
        if reply.output_tokens and reply.output_tokens > 1
    ]
    return figures | ({"per_token_ms": 1000 * median(gaps)} if gaps else {})


async def run_bench(step: Bench, context: StepContext) -> None:
    rounds: dict[str, list[float]] = {}
    for number, (seed, traffic) in enumerate(step.traffic(context.name).items()):
        replies: list[Reply] = []
        started = time.monotonic()
        await send_all(traffic, seed, context, replies.append)
        if number >= step.warmup_rounds:
            for name, value in _figures(replies, time.monotonic() - started).items():
                rounds.setdefault(name, []).append(round(value, 3))
    context.metrics.update({name: round(fmean(values), 3) for name, values in rounds.items()}, rounds=rounds)
