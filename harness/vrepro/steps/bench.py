"""The `bench` step: throughput and latency, with the spread of their rounds."""

import time
from collections.abc import Iterator
from statistics import fmean, median
from typing import ClassVar

from pydantic import Field

from vrepro.records import Record
from vrepro.steps.base import Action, DryStep, ExportContext, StepContext
from vrepro.steps.requests import Reply, Requests, Traffic, send_all


def _round_metrics(replies: list[Reply], seconds: float) -> dict[str, float]:
    produced = sum(reply.output_tokens or 0 for reply in replies)
    metrics = {
        "throughput": (produced + sum(reply.prompt_tokens or 0 for reply in replies)) / seconds,
        "output_throughput": produced / seconds,
        "first_token_ms": 1000 * median(reply.first_token_seconds or 0 for reply in replies),
    }
    gaps = [
        ((reply.seconds or 0) - (reply.first_token_seconds or 0)) / (reply.output_tokens - 1)
        for reply in replies
        if reply.output_tokens and reply.output_tokens > 1
    ]
    return metrics | ({"per_token_ms": 1000 * median(gaps)} if gaps else {})


class BenchMetrics(Record):
    throughput: float | None = None
    output_throughput: float | None = None
    first_token_ms: float | None = None
    per_token_ms: float | None = None
    rounds: dict[str, list[float]] = {}
    """The values that each of the means above was taken from."""


class Bench(Traffic, Action[BenchMetrics]):
    """Throughput and latency. The traffic is sent in rounds, whose spread is the noise."""

    count: int = Field(default=32, ge=1, le=1_000_000)
    concurrency: int = Field(default=32, ge=1, le=4096)
    rounds: int = Field(default=3, ge=2, le=100)
    warmup_rounds: int = Field(default=1, ge=0, le=100)

    metrics_type: ClassVar = BenchMetrics
    file_fields: ClassVar = ()
    sends_traffic: ClassVar = True

    def traffic(self, name: str) -> dict[str, Requests]:
        """By round, warm-up first. Each has prompts of its own, or the prefix cache would answer."""
        fields = self.model_dump(include=set(Requests.model_fields)) | {"seed": None}
        stem = name if self.seed is None else self.seed
        return {
            f"{stem}.{number}": Requests.model_validate(fields)
            for number in range(self.warmup_rounds + self.rounds)
        }

    async def run(self, context: StepContext[BenchMetrics]) -> None:
        rounds: dict[str, list[float]] = {}
        for number, (seed, traffic) in enumerate(self.traffic(context.name).items()):
            replies: list[Reply] = []
            started = time.monotonic()
            await send_all(traffic, seed, context, replies.append)
            if number >= self.warmup_rounds:
                for name, value in _round_metrics(replies, time.monotonic() - started).items():
                    rounds.setdefault(name, []).append(round(value, 3))
        means = {name: round(fmean(values), 3) for name, values in rounds.items()}
        context.metrics = BenchMetrics(**means, rounds=rounds)

    def export(self, context: ExportContext) -> Iterator[str]:
        for seed, traffic in self.traffic(context.record.name).items():
            yield from traffic.export(context, seed)

    def without_values(self, name: str) -> DryStep:
        note = f"The bench step {name} sent one round of its traffic, and was not timed."
        return DryStep(next(iter(self.traffic(name).values())), note, keeps_expectations=True)
