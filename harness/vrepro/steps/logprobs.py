"""The `logprobs` step. The texts are given, not generated, so one changed token does not shift the rest."""

import json
from collections.abc import Iterator
from statistics import fmean
from typing import ClassVar, Literal

import httpx
from pydantic import Field

from vrepro.errors import EmulationError, UntestableError
from vrepro.records import LOGPROBS_FILE, Record
from vrepro.steps.base import Action, DryStep, ExportContext, StepContext, client_call
from vrepro.steps.failures import ending
from vrepro.steps.requests import dry_traffic_for, failed, refusal
from vrepro.steps.traffic import logprob_bodies
from vrepro.syntax import shell
from vrepro.syntax.flags import as_mapping, whole_number
from vrepro.syntax.values import Section, Word

_REFERENCE_BATCH = 3
_BEAR_ON_THE_REFERENCE = (
    "dtype",
    "hf-overrides",
    "kv-cache-dtype",
    "language-model-only",
    "max-num-batched-tokens",
    "max-num-seqs",
    "quantization",
    "trust-remote-code",
)


class LogprobsMetrics(Record):
    tokens: int = 0
    mean_logprob: float | None = None
    reference: str | None = None
    """What the server was compared with. None where `transformers` lacks the architecture."""
    score: float | None = None
    """The distance from the reference, as a share of what rounding explains. Above 1 fails."""
    layer: int | None = None
    """The first whose output differs from the reference's."""
    covered: list[str] = []
    """The paths through the server that the comparison took."""
    accepted_drafts: int | None = None


class Logprobs(Section, Action[LogprobsMetrics]):
    """The model's logprob of each token of fixed texts, for a sweep to compare with its baseline."""

    texts: list[Word] = []
    """By default a few paragraphs of English, arithmetic and code."""
    reference: Literal["auto", "transformers", "plain"] | None = None
    """Also fail if the server's output differs from a reference's on the same weights. `plain` is the same
    build on vLLM's plain paths, and `auto` takes that where transformers cannot run the model."""
    seed: int = Field(default=0, ge=0)
    """Of the comparison's own prompts."""

    metrics_type: ClassVar = LogprobsMetrics
    file_fields: ClassVar = ()
    sends_traffic: ClassVar = True

    @property
    def batch(self) -> int:
        return _REFERENCE_BATCH if self.reference else 1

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
        if self.reference:
            await self._compare(context)

    def _command(self) -> list[str]:
        return [
            "-m",
            "vrepro_backends.reference",
            "--reference",
            str(self.reference),
            "--texts",
            json.dumps(self.texts),
            "--seed",
            str(self.seed),
        ]

    async def _compare(self, context: StepContext[LogprobsMetrics]) -> None:
        server, file = context.server, context.scratch / "reference.json"
        file.unlink(missing_ok=True)
        flags = {name: server.flags[name] for name in _BEAR_ON_THE_REFERENCE if name in server.flags}
        flags["max-num-batched-tokens"] = whole_number(flags.get("max-num-batched-tokens"))
        flags["hf-overrides"] = as_mapping(flags.get("hf-overrides"))
        command = [
            context.reference_python(),
            *self._command(),
            "--flags",
            json.dumps(flags),
            "--python",
            context.python,
            "--report",
            str(file),
            server.url,
        ]

        def poll() -> None:
            if file.exists():  # The server has answered, and rightly does nothing while the reference runs.
                server.note_progress()

        env = context.env | {"VLLM_API_KEY": server.api_key}
        done = await context.run_program("the reference", command, env, context.scratch, poll)
        if not (file.exists() and (report := json.loads(file.read_bytes() or "{}"))):
            raise EmulationError(f"the comparison with a reference {ending(done.code)}\n{done.last_lines}")
        measured = {name: report[name] for name in LogprobsMetrics.model_fields if name in report}
        context.metrics = context.metrics.model_copy(update=measured)
        if report["refusal"]:
            raise refusal(*report["refusal"])
        if report["failure"]:
            raise failed("expectation", report["failure"], "\n".join(report["lines"]))
        if report["untestable"]:
            raise UntestableError(report["untestable"])

    def export(self, context: ExportContext) -> Iterator[str]:
        yield client_call('logprobs "$URL"', shell.quote(json.dumps(self.texts)))
        if self.reference:
            yield f'PYTHONPATH="$PWD" ./python {" ".join(map(shell.quote, self._command()))} "$URL"'

    def without_values(self, name: str) -> DryStep:
        return dry_traffic_for("logprobs", name)
