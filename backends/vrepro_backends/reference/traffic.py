"""Requests that take a server through chunked prefill, a window's end, a cached prefix and batched decode."""

import copy
import functools
import json
import random
import re
import urllib.error
import urllib.request
import uuid
from dataclasses import dataclass
from typing import Any

from .protocol import CHUNK_TOKENS

LONGEST_PROMPT = 4500  # The reference holds a whole square of attention scores.
_LONGEST_OF_THREE = 256
_OUTPUT_TOKENS = 12
_TAIL_TOKENS = 16
_SHORT_PROMPTS = (5, CHUNK_TOKENS + 4)  # The second one's last chunk meets the first one's decode.
_SPECIAL_TOKENS = 16  # A miniature keeps its markers at the two ends of its vocabulary.


class RequestError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Client:
    def __init__(self, url: str, api_key: str) -> None:
        self.url = url
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.model = json.loads(self._ask("/v1/models"))["data"][0]
        # An earlier step's prompts must not answer for these from the prefix cache.
        self._salt = uuid.uuid4().hex

    def at(self, url: str) -> "Client":
        """For another address of the same model."""
        other = copy.copy(self)
        other.url = url
        return other

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> str:
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), self._headers)  # type: ignore[arg-type]
        try:
            with self._opener.open(request) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            raise RequestError(error.code, error.read().decode(errors="replace")) from None
        except OSError as error:
            raise RequestError(500, repr(error)) from None

    def complete(self, prompts: list[Any], **fields: Any) -> list[dict[str, Any]]:
        body = {"model": self.model["id"], "prompt": prompts, "temperature": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "cache_salt": self._salt}
        # A model's own generation_config.json may turn a penalty on.
        body |= {"repetition_penalty": 1, "max_tokens": _OUTPUT_TOKENS, "logprobs": 4}
        choices = json.loads(self._ask("/v1/completions", body | fields))["choices"]
        return sorted(choices, key=lambda choice: choice["index"])

    def counter(self, name: str) -> int:
        values = re.findall(rf"^vllm:{name}_total\S* (\S+)$", self._ask("/metrics"), re.MULTILINE)
        return int(sum(map(float, values)))

    def block_size(self) -> int:
        found = re.search(
            r'^vllm:cache_config_info.*[{,]block_size="(\d+)"', self._ask("/metrics"), re.MULTILINE
        )
        return int(found[1]) if found else 16


@dataclass
class Sequence:
    prompt: list[int]
    output: list[int]
    logprobs: dict[int, dict[int, float]]
    """By position: what the server said of some tokens that could come next."""
    phases: dict[int, str]
    """By first position: what the server did from there on."""

    @property
    def inputs(self) -> list[int]:
        return [*self.prompt, *self.output[:-1]]

    def phase(self, position: int) -> str | None:
        return self.phases.get(max((first for first in self.phases if first <= position), default=-1))


def sequence_of(choice: dict[str, Any], phases: dict[int, str], decode: str) -> Sequence:
    prompt = choice["prompt_token_ids"]
    logprobs = {
        position: {int(token): said["logprob"] for token, said in tokens.items()}
        for position, tokens in enumerate((choice.get("prompt_logprobs") or [])[1:])
    }
    for position, tokens in enumerate(choice["logprobs"]["top_logprobs"], len(prompt) - 1):
        logprobs[position] = {int(token.rpartition(":")[2]): value for token, value in tokens.items()}
    phases = {first: name for first, name in phases.items() if first < len(prompt)} | {len(prompt): decode}
    return Sequence(prompt, choice["token_ids"], logprobs, phases)


def prompt_length(client: Client, span: int, chunk: int) -> int:
    """Past three whole chunks, a block of the cache and the window, or as many of those as fit."""
    most = min(LONGEST_PROMPT, client.model["max_model_len"] - _OUTPUT_TOKENS - 1)
    needs = [need + CHUNK_TOKENS for need in (chunk, client.block_size(), span)]
    # A mistake in what one chunk leaves for the next may need two that follow another.
    needs += [3 * chunk + _TAIL_TOKENS] if chunk <= _LONGEST_OF_THREE else []
    return max((need for need in needs if need <= most), default=min(most, 200))


def draw(generator: random.Random, vocabulary: int, count: int) -> list[int]:
    return [generator.randrange(2, min(vocabulary - _SPECIAL_TOKENS, 20_000)) for _ in range(count)]


def send(
    client: Client, vocabulary: int, length: int, span: int, texts: list[str], seed: int
) -> list[Sequence]:
    drawn = functools.partial(draw, random.Random(seed), vocabulary)
    long, shared = drawn(length), max(length - _TAIL_TOKENS, 0)
    later = max(CHUNK_TOKENS, client.block_size())
    phases = {0: "prefill", later: "later in a prompt"} | ({span: "past the window"} if span else {})
    sequences = [sequence_of(client.complete([long], prompt_logprobs=2)[0], phases, "decode")]
    for choice in client.complete(texts, prompt_logprobs=2) if texts else ():
        sequences.append(sequence_of(choice, {0: "prefill"}, "batched decode"))
    # vLLM reads no cached prefix for a request that asks for its prompt's logprobs.
    prompts = [drawn(min(count, length)) for count in _SHORT_PROMPTS]
    *short, cached = client.complete([*prompts, long[:shared] + drawn(length - shared)])
    sequences.append(sequence_of(cached, {shared: "after a cached prefix"}, "batched decode"))
    return sequences + [sequence_of(choice, {0: "prefill"}, "batched decode") for choice in short]


def shortfalls_without_speculation(client: Client, sequences: list[Sequence]) -> list[float]:
    """How far each generated token falls below the best one, when the server reads it as part of a prompt."""
    replays = client.complete([one.prompt + one.output for one in sequences], prompt_logprobs=1, max_tokens=1)
    return [
        max(said["logprob"] for said in tokens.values()) - tokens[str(token)]["logprob"]
        for sequence, replay in zip(sequences, replays, strict=True)
        for token, tokens in zip(
            sequence.output, replay["prompt_logprobs"][len(sequence.prompt) :], strict=True
        )
    ]
