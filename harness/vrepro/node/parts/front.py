"""What a step talks to in a run of several parts, and how much of its prompts was transferred."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from vrepro.node.server.endpoint import Endpoint
from vrepro.node.server.log import Log
from vrepro.steps import Step
from vrepro.steps.requests import Traffic


class Front(Endpoint):
    """The router or one server. The router has no metrics, so they come from the servers behind it."""

    def __init__(
        self,
        url: str,
        behind: Sequence[Endpoint],
        logs: Sequence[Log],
        flags: dict[str, Any],
        on_progress: Callable[[], object],
    ) -> None:
        super().__init__(url, behind[0].api_key, behind[0].model_name)
        self.flags, self._behind, self._logs, self._on_progress = flags, behind, logs, on_progress

    def note_progress(self) -> None:
        self._on_progress()

    @property
    def chunk_tokens(self) -> int | None:
        return max(filter(None, (log.diagnosis().facts.chunk_tokens for log in self._logs)), default=None)

    async def counter(self, name: str) -> int | None:
        counts = [await server.counter(name) for server in self._behind]
        return None if None in counts else sum(filter(None, counts))

    def take_batches(self) -> list[tuple[int, int]]:
        return [batch for log in self._logs for batch in log.take_batches()]


@dataclass(frozen=True)
class PromptCounts:
    """The counters of the decode servers, summed."""

    transferred: int = 0
    computed: int = 0
    requests: int = 0
    generated: int = 0

    @classmethod
    async def of(cls, decoders: Sequence[Endpoint]) -> Self | None:
        """None if one of them does not count where its prompts came from."""
        rows = []
        for server in decoders:
            count = await server.counters()
            by_source = "vllm:prompt_tokens_by_source_total"
            transferred = count(by_source, source="external_kv_transfer")
            computed = count(by_source, source="local_compute")
            if transferred is None:  # An older build counts what it asked its connector for, and got.
                transferred = count("vllm:external_prefix_cache_hits_total")
                asked = count("vllm:external_prefix_cache_queries_total")
                computed = None if asked is None or transferred is None else asked - transferred
            if transferred is None or computed is None:
                return None
            requests, generated = count("vllm:request_success_total"), count("vllm:generation_tokens_total")
            rows.append((transferred, computed, requests or 0, generated or 0))
        return cls(*map(sum, zip(*rows, strict=True)))

    def __sub__(self, before: Self) -> Self:
        return type(self)(*(getattr(self, name) - value for name, value in vars(before).items()))


def _reads_its_prompts(step: Step, during: PromptCounts) -> bool:
    """The logprobs of a prompt come only from computing it, so vLLM transfers nothing for such a request."""
    if isinstance(step.action, Traffic):
        body = step.action.body
        return body.get("prompt_logprobs") is not None or bool(body.get("echo") and "logprobs" in body)
    return bool(step.eval) and during.generated <= during.requests  # a task that scores given answers


def transferred_share(step: Step, during: PromptCounts, recomputed: int) -> float | None:
    """Of the prompt tokens that the decode servers did not have cached. None if there were none."""
    if not during.transferred and _reads_its_prompts(step, during):
        return None
    computed = max(during.computed - during.requests, 0)  # It must compute each prompt's last token.
    # vLLM counts a prompt as transferred even if part of its load then fails.
    total = during.transferred + computed
    return round(max(during.transferred - recomputed, 0) / total, 4) if total else None
