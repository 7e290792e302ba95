"""Has a dry server count the work of a fixed prefill step and a fixed decode step."""

import os
from collections import Counter
from pathlib import Path

import httpx

from vrepro.node.job.channel import Channel
from vrepro.node.server.events import memory_fault, read_events
from vrepro.node.server.server import Server
from vrepro.records import WORK_FILE, Evidence, Work
from vrepro.steps.base import ServerHandle
from vrepro.steps.failures import FailedError
from vrepro.steps.requests import context_length, failed, refusal
from vrepro_backends.events import COUNTED_REQUEST

_PROMPT_TOKENS = 4096  # more than a piecewise graph takes by default, so that nothing is padded
_REQUESTS, _OUTPUT_TOKENS = 2, 2


async def _send(server: ServerHandle, number: int, tokens: int) -> httpx.Response:
    """Each prompt repeats a token of its own, so that no prefix is cached."""
    prompt, common = [number + 1] * tokens, {"model": server.model_name}
    headers = {"X-Request-Id": f"{COUNTED_REQUEST}-{number}"}
    greedy = {"prompt": prompt, "max_tokens": _OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    response = await server.client.post("/v1/completions", json=common | greedy, headers=headers)
    if response.status_code == httpx.codes.NOT_FOUND:
        return await server.client.post("/pooling", json=common | {"input": prompt}, headers=headers)
    return response


async def _count(server: ServerHandle, events: Path, channel: Channel, evidence: Evidence) -> None:
    try:
        tokens = min(_PROMPT_TOKENS, await context_length(server) * 7 // 8)
        for number in range(_REQUESTS):
            response = await _send(server, number, tokens)
            if response.is_client_error:
                evidence.hardware.unchecked.append(
                    "No work was counted: the server takes no prompt of tokens."
                )
                return
            if response.is_error:
                raise refusal(response.status_code, response.text)
            server.note_progress()
    except httpx.HTTPError as error:
        raise failed("python_exception", "the server broke off a reply", repr(error)) from error
    counted = [event["sites"] for event in read_events(events) if event["event"] == "work"]
    for phase, sites in (counted[-1] if counted else {}).items():
        totals: Counter[str] = Counter()
        for site in sites:
            totals.update(site["amounts"])
            channel.record(WORK_FILE, {"phase": phase, **site})
        evidence.metrics.work[phase] = Work(**totals)
        if collectives := sorted({site["op"] for site in sites if "collectives" in site["amounts"]}):
            evidence.kernels[f"{phase} collectives"] = collectives


async def count_work(server: Server, events: Path, channel: Channel, evidence: Evidence) -> None:
    """The scenario did not ask for these requests, so their failure is told, and leaves its verdict alone."""
    events.touch()
    size_after_steps = events.stat().st_size
    try:
        await server.watchdog.guard(_count(server, events, channel, evidence), expect_progress=True)
    except FailedError as error:
        cause = memory_fault(read_events(events)) or error.cause
        evidence.hardware.unchecked.append(
            f"No work was counted, since its long prompt failed: {cause.title}"
        )
        os.truncate(events, size_after_steps)
