"""The `logprobs` step. The texts are given, not generated, so one changed token does not shift the rest."""

import json
from collections.abc import Iterator
from statistics import fmean
from typing import ClassVar

import httpx

from vrepro.records import LOGPROBS_FILE, Record
from vrepro.steps.base import Action, DryStep, ExportContext, StepContext, client_call
from vrepro.steps.requests import failed, refusal, two_requests_for
from vrepro.steps.traffic import logprob_bodies
from vrepro.syntax import shell
from vrepro.syntax.values import Section, Word


class LogprobsMetrics(Record):
    tokens: int = 0
    mean_logprob: float | None = None


class Logprobs(Section, Action[LogprobsMetrics]):
    """The model's logprob of each token of fixed texts, for a sweep to compare with its baseline."""

    texts: list[Word] = []
    """By default a few paragraphs of English, arithmetic and code."""

    metrics_type: ClassVar = LogprobsMetrics
    file_fields: ClassVar = ()
    sends_traffic: ClassVar = True

    async def run(self, context: StepContext[LogprobsMetrics]) -> None:
        server, everything = context.server, []
        for index, body in enumerate(logprob_bodies(self.texts)):
            try:
                response = await server.client.post(
                    "/v1/completions", json={"model": server.model_name, **body}
                )
                if response.status_code != 200:
                    raise refusal(response.status_code, response.text)
                # The first token has no logprob, and the last one was generated.
                logprobs = list(map(float, response.json()["choices"][0]["logprobs"]["token_logprobs"][1:-1]))
            except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
                raise failed(
                    "python_exception", "the server gave no logprobs for a prompt", repr(error)
                ) from error
            server.note_progress()
            context.record(LOGPROBS_FILE, {"step": context.name, "index": index, "logprobs": logprobs})
            everything += logprobs
        if everything:
            context.metrics = LogprobsMetrics(
                tokens=len(everything), mean_logprob=round(fmean(everything), 5)
            )

    def export(self, context: ExportContext) -> Iterator[str]:
        yield client_call('logprobs "$URL"', shell.quote(json.dumps(self.texts)))

    def without_values(self, name: str) -> DryStep:
        return two_requests_for("logprobs", name)
