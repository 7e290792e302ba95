"""The `requests` step: streamed completions, each checked and recorded."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import httpx

from vrepro.diagnose import Kind, make_cause
from vrepro.node.failures import FailedError
from vrepro.node.server import Server
from vrepro.node.steps.context import StepContext
from vrepro.node.steps.traffic import endpoint, request_bodies
from vrepro.scenario.steps import Requests

_BODY_FIELDS_THAT_END_EARLY = {"ignore_eos", "stop", "stop_token_ids", "n", "truncate_prompt_tokens"}


@dataclass
class Reply:
    step: str
    index: int
    finished: bool = False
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


async def _stream(server: Server, body: dict[str, Any], reply: Reply) -> None:
    started = time.monotonic()
    async with server.client.stream("POST", endpoint(body), json=body) as response:
        if response.status_code != 200:
            raise refusal(response.status_code, (await response.aread()).decode(errors="replace"))
        async for line in _lines(response):
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:  # a stream that has begun fails with status 200
                raise refusal(500, json.dumps(chunk))
            server.watchdog.stalls.note_progress()
            reply.seconds = round(time.monotonic() - started, 4)
            reply.first_token_seconds = reply.first_token_seconds or reply.seconds
            for choice in chunk["choices"]:
                reply.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                reply.token_ids += choice.get("token_ids") or []
                reply.logprobs += (choice.get("logprobs") or {}).get("token_logprobs") or []
            if usage := chunk.get("usage"):
                reply.prompt_tokens, reply.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own reader also breaks lines at U+2028 and the like, which a model can produce."""
    unfinished = b""
    async for data in response.aiter_bytes():
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            yield line


def _check_counts(body: dict[str, Any], reply: Reply, step: Requests) -> None:
    if reply.output_tokens is None:
        raise failed("python_exception", "a reply ended before its last chunk")
    if _BODY_FIELDS_THAT_END_EARLY & step.body.keys():
        return
    counts: dict[str, tuple[int, int | None]] = {"output": (body["max_tokens"], reply.output_tokens)}
    if isinstance(body.get("prompt"), list):
        counts["prompt"] = (len(body["prompt"]), reply.prompt_tokens)
    for part, (asked, counted) in counts.items():
        if asked != counted:
            title = f"a reply has another number of {part} tokens than was asked for"
            raise failed("expectation", title, f"request {reply.index}: asked {asked}, got {counted}")


async def _send(index: int, body: dict[str, Any], step: Requests, context: StepContext) -> Reply:
    assert context.server
    body, reply = {"model": context.server.model_name, **body}, Reply(context.name, index)
    try:
        await _stream(context.server, body, reply)
        _check_counts(body, reply, step)
        reply.finished = True
    except (httpx.HTTPError, ValueError) as error:
        raise failed("python_exception", "the server broke off a reply", repr(error)) from error
    finally:
        context.channel.record("requests.jsonl", asdict(reply))
        if not reply.finished:
            context.channel.record("in_flight.jsonl", {"step": context.name, "index": index, "body": body})
    return reply


async def send_all(
    step: Requests, seed: str, context: StepContext, on_reply: Callable[[Reply], object]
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


async def run_requests(step: Requests, context: StepContext) -> None:
    totals = context.metrics
    totals.update(requests=0, prompt_tokens=0, output_tokens=0)

    def count(reply: Reply) -> None:
        totals["requests"] += 1
        totals["prompt_tokens"] += reply.prompt_tokens
        totals["output_tokens"] += reply.output_tokens

    await send_all(step, context.name, context, count)
