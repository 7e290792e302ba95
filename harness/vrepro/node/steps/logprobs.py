"""The `logprobs` step. The texts are given, not generated, so one changed token does not shift the rest."""

from statistics import fmean

import httpx

from vrepro.node.steps.context import StepContext
from vrepro.node.steps.requests import failed, refusal
from vrepro.node.steps.traffic import logprob_bodies
from vrepro.records import LOGPROBS_FILE
from vrepro.scenario.steps import Logprobs


async def run_logprobs(step: Logprobs, context: StepContext) -> None:
    server, everything = context.server, []
    assert server
    for index, body in enumerate(logprob_bodies(step.texts)):
        try:
            response = await server.client.post("/v1/completions", json={"model": server.model_name, **body})
            if response.status_code != 200:
                raise refusal(response.status_code, response.text)
            # The first token has no logprob, and the last one was generated.
            logprobs = list(map(float, response.json()["choices"][0]["logprobs"]["token_logprobs"][1:-1]))
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise failed(
                "python_exception", "the server gave no logprobs for a prompt", repr(error)
            ) from error
        server.watchdog.stalls.note_progress()
        context.channel.record(LOGPROBS_FILE, {"step": context.name, "index": index, "logprobs": logprobs})
        everything += logprobs
    if everything:
        context.metrics.update(tokens=len(everything), mean_logprob=round(fmean(everything), 5))
