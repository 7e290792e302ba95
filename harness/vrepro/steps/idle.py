"""The `idle` step."""

import asyncio
from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, PlainSerializer

from vrepro.records import Record
from vrepro.steps.base import Action, ExportContext, StepContext
from vrepro.syntax.values import Duration


class Idle(float, Action[Record]):
    """Waits for this many seconds."""

    metrics_type, file_fields, sends_traffic = Record, (), False

    async def run(self, context: StepContext[Record]) -> None:
        await asyncio.sleep(self)

    def export(self, context: ExportContext) -> Iterator[str]:
        yield f"sleep {self:g}"

    def without_values(self, name: str) -> None:
        return None


IdleSeconds = Annotated[Duration, AfterValidator(lambda seconds: Idle(seconds)), PlainSerializer(float)]
