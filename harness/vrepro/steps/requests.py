"""The `requests` step: completions, chats, pooling or transcriptions, each checked and recorded."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal, Self

import httpx
from pydantic import Field, model_validator

from vrepro.diagnose import Kind, make_cause
from vrepro.records import Record
from vrepro.steps.base import Action, DryStep, ExportContext, ServerHandle, StepContext, client_call
from vrepro.steps.failures import FailedError
from vrepro.steps.traffic import api_of, http_request, request_bodies
from vrepro.syntax import shell
from vrepro.syntax.values import Json, Options, Range, Section, Span, Word

_BODY_FIELDS_THAT_END_EARLY = {"ignore_eos", "stop", "stop_token_ids", "n", "truncate_prompt_tokens"}


class Traffic(Section):
    """The fields that `requests` and `bench` share."""

    count: int = Field(default=1, ge=1, le=1_000_000)
    prompt_tokens: Range = Span(min=32, max=32)
    """Length of each prompt, shared prefix included."""
    output_tokens: Range = Span(min=16, max=16)
    concurrency: int = Field(default=1, ge=1, le=4096)
    shared_prefix_tokens: int = Field(default=0, ge=0)
    """How many first tokens come from the one prefix that all steps share."""
    token_ids: Range = Span(min=100, max=255)
    """The ids that prompts are drawn from; the default fits any vocabulary."""
    first: int = Field(default=0, ge=0, le=1_000_000)
    """Leave out this many requests at the start of the seeded sequence."""
    seed: int | None = None
    """Steps with one seed send the same prompts. By default each step has its own."""
    prompt: Word | None = None
    """Send this text in place of drawn tokens."""
    images: int = Field(default=0, ge=0, le=64)
    """Send each request as a chat message with this many generated images, and about as many text tokens."""
    image_size: int = Field(default=448, ge=1, le=8192)
    """Their width and height, in pixels."""
    audio_seconds: float = Field(default=0, ge=0, le=600)
    """Send so much generated sound with each request, as a chat message or to be transcribed."""
    api: Literal["completions", "chat", "pooling", "transcriptions"] | None = None
    """By default `chat` if a request has what only a chat can hold, and otherwise `completions`."""
    tools: list[Json] = []
    """Tools to offer in each chat, as OpenAI's API takes them."""
    json_schema: Json = {}
    """A schema that each chat's reply must follow."""
    lora: Word | None = None
    """The adapter to use, by its name in `lora-modules`."""
    body: Options = {}
    """More fields for the request, such as `temperature`."""

    @model_validator(mode="after")
    def _prefix_fits(self) -> Self:
        if self.shared_prefix_tokens > self.prompt_tokens.min:
            raise ValueError("'shared_prefix_tokens' is above 'prompt_tokens', which includes the prefix")
        return self

    @model_validator(mode="after")
    def _api_takes_all(self) -> Self:
        if (api := api_of(dict(self))) == "transcriptions" and not self.audio_seconds:
            raise ValueError("a transcription needs sound; add 'audio_seconds: 5'")
        for key in (
            "images",
            "tools",
            "json_schema",
            *(() if api == "transcriptions" else ["audio_seconds"]),
        ):
            if getattr(self, key) and api != "chat":
                raise ValueError(f"the api '{api}' takes no '{key}'; remove one of the two")
        return self


@dataclass
class Reply:
    step: str
    index: int
    finished: bool = False
    aborted: bool = False
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    first_token_seconds: float | None = None
    seconds: float | None = None
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of those tokens, if the step's `body` asks


def failed(kind: Kind, title: str, detail: str = "") -> FailedError:
    return FailedError(make_cause(kind, title, excerpt=detail[:2000]))


def refusal(status: int, text: str) -> FailedError:
    try:
        error = json.loads(text)
        message = str(error.get("error", error)["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        message = text
    if 400 <= status < 500:
        return failed("invalid_config", f"the server refused a request: {message}", text)
    return failed("python_exception", f"a request failed: {message}", text)


async def context_length(server: ServerHandle) -> int:
    try:
        [model, *_] = (await server.client.get("/v1/models")).raise_for_status().json()["data"]
    except httpx.HTTPError as error:
        raise failed("python_exception", "the server broke off a reply", repr(error)) from error
    return model.get("max_model_len") or sys.maxsize  # A router may not say.


async def _stream(server: ServerHandle, body: dict[str, Any], reply: Reply, abort_after: int | None) -> None:
    started, (path, kind, content) = time.monotonic(), http_request(body)
    async with server.client.stream(
        "POST", path, content=content, headers={"Content-Type": kind}
    ) as response:
        if response.status_code != 200:
            raise refusal(response.status_code, (await response.aread()).decode(errors="replace"))
        if not body.get("stream"):
            whole = json.loads(await response.aread())
            server.note_progress()
            reply.seconds = reply.first_token_seconds = round(time.monotonic() - started, 4)
            reply.text, reply.output_tokens = whole.get("text", ""), 0
            reply.prompt_tokens = (whole.get("usage") or {}).get("prompt_tokens")
            return
        async for line in _lines(response):
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:  # a stream that has begun fails with status 200
                raise refusal(500, json.dumps(chunk))
            server.note_progress()
            reply.seconds = round(time.monotonic() - started, 4)
            reply.first_token_seconds = reply.first_token_seconds or reply.seconds
            for choice in chunk["choices"]:
                reply.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                reply.token_ids += choice.get("token_ids") or []
                reply.logprobs += (choice.get("logprobs") or {}).get("token_logprobs") or []
                reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
            if usage := chunk.get("usage"):
                reply.prompt_tokens, reply.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            if abort_after and len(reply.token_ids) >= abort_after and not reply.finish_reason:
                reply.aborted, reply.output_tokens = True, len(reply.token_ids)
                return


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own reader also breaks lines at U+2028 and the like, which a model can produce."""
    unfinished = b""
    async for data in response.aiter_bytes():
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            yield line


def _check(body: dict[str, Any], reply: Reply, step: Traffic) -> None:
    if reply.output_tokens is None:
        raise failed("python_exception", "a reply ended before its last chunk")
    if step.json_schema and not step.tools and reply.finish_reason == "stop":
        try:
            json.loads(reply.text, strict=False)
        except ValueError:
            raise failed("expectation", "a reply that must follow a schema is no JSON", reply.text) from None
    if reply.aborted or not body.get("ignore_eos") or _BODY_FIELDS_THAT_END_EARLY & step.body.keys():
        return
    counts: dict[str, tuple[int, int | None]] = {"output": (body["max_tokens"], reply.output_tokens)}
    if isinstance(body.get("prompt"), list):
        counts["prompt"] = (len(body["prompt"]), reply.prompt_tokens)
    for part, (asked, counted) in counts.items():
        if asked != counted:
            title = f"a reply has another number of {part} tokens than was asked for"
            raise failed("expectation", title, f"request {reply.index}: asked {asked}, got {counted}")


async def _send(index: int, body: dict[str, Any], step: Traffic, context: StepContext) -> Reply:
    body, reply = {"model": context.server.model_name, **body}, Reply(context.name, index)
    try:
        await _stream(context.server, body, reply, getattr(step, "abort_after_tokens", None))
        _check(body, reply, step)
        reply.finished = True
    except (httpx.HTTPError, ValueError) as error:
        raise failed("python_exception", "the server broke off a reply", repr(error)) from error
    finally:
        context.record("requests.jsonl", asdict(reply))
        if not reply.finished:
            context.record("in_flight.jsonl", {"step": context.name, "index": index, "body": body})
    return reply


async def send_all(
    step: Traffic, seed: str, context: StepContext, on_reply: Callable[[Reply], object]
) -> None:
    bodies = enumerate(request_bodies(step.model_dump(), seed), step.first)

    async def sender() -> None:
        for index, body in bodies:
            on_reply(await _send(index, body, step, context))

    try:
        async with asyncio.TaskGroup() as senders:
            for _ in range(min(step.concurrency, step.count)):
                senders.create_task(sender())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class RequestsMetrics(Record):
    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    aborted: int = 0
    chunk_prefix_tokens: int = 0
    """How many tokens `after_chunk` put before each prompt."""


class Requests(Traffic, Action[RequestsMetrics]):
    """Seeded requests, by default greedy completions with exact token counts."""

    abort_after_tokens: int | None = Field(default=None, ge=1)
    """Hang up on each reply once it has so many tokens."""
    after_chunk: bool = False
    """Lengthen the shared prefix by one of the server's chunks, as far as its context allows."""

    metrics_type: ClassVar = RequestsMetrics
    file_fields: ClassVar = ()
    sends_traffic: ClassVar = True

    @model_validator(mode="after")
    def _can_be_aborted(self) -> Self:
        if self.abort_after_tokens and self.api in ("pooling", "transcriptions"):
            raise ValueError(f"the api '{self.api}' streams no tokens; remove 'abort_after_tokens'")
        return self

    async def run(self, context: StepContext[RequestsMetrics]) -> None:
        totals = context.metrics
        totals.requests = totals.prompt_tokens = totals.output_tokens = 0

        def count(reply: Reply) -> None:
            totals.requests += 1
            totals.prompt_tokens += reply.prompt_tokens or 0
            totals.output_tokens += reply.output_tokens or 0
            if self.abort_after_tokens:
                totals.aborted += reply.aborted

        if self.after_chunk:
            room = await context_length(context.server) - self.prompt_tokens.max - self.output_tokens.max
            totals.chunk_prefix_tokens = max(0, min(context.server.chunk_tokens or 0, room))
        await send_all(self._after(totals.chunk_prefix_tokens), context.name, context, count)

    def _after(self, tokens: int) -> Self:
        lengths = Span(min=self.prompt_tokens.min + tokens, max=self.prompt_tokens.max + tokens)
        prefix = self.shared_prefix_tokens + tokens
        return self.model_copy(update={"prompt_tokens": lengths, "shared_prefix_tokens": prefix})

    def export(self, context: ExportContext, seed: str | None = None) -> Iterator[str]:
        step = self._after(context.record.metrics.get("chunk_prefix_tokens", 0))
        words = map(shell.quote, [seed or context.record.name, json.dumps(step.model_dump())])
        yield client_call('requests "$URL"', *words, f"{context.timeout:g}")

    def without_values(self, name: str) -> None:
        return None


# The first crosses a chunk's end, the others find its prefix cached, and three decode in a graph for four.
DRY_TRAFFIC = Requests(count=3, concurrency=3, output_tokens=Span(min=8, max=8), after_chunk=True)


def dry_traffic_for(kind: str, name: str) -> DryStep:
    note = f"The {kind} step {name} needs values and was not judged; it sent three requests."
    return DryStep(DRY_TRAFFIC, note)
