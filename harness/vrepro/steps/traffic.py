"""The request bodies of a `requests` step. Exported scripts carry this file, so it needs nothing of ours."""

from __future__ import annotations

import base64
import random
import struct
import zlib
from collections.abc import Iterator
from typing import Any


def draw(generator: random.Random, span: dict[str, int], count: int) -> list[int]:
    # Only `random()` is promised to give the same numbers in every version of Python.
    width = span["max"] - span["min"] + 1
    return [span["min"] + int(generator.random() * width) for _ in range(count)]


def image_url(generator: random.Random, size: int) -> str:
    """A PNG of random stripes, so that no two images share an entry in vLLM's caches."""
    row = bytes([0, *draw(generator, {"min": 0, "max": 255}, 3 * size)])
    header = struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(row * size), b"IEND")
    png = b"".join(
        struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks
    )
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + png).decode()


def _chat(step: dict[str, Any], generator: random.Random, length: int) -> dict[str, Any]:
    images = [{"url": image_url(generator, step["image_size"])} for _ in range(step["images"])]
    text = step["prompt"] or "".join(map(str, draw(generator, {"min": 0, "max": 9}, length)))
    parts = [*({"type": "image_url", "image_url": image} for image in images), {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": parts}]}


def endpoint(body: dict[str, Any]) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def request_bodies(step: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    prefix = draw(random.Random("prefix"), step["token_ids"], step["shared_prefix_tokens"])
    for index in range(step["first"], step["first"] + step["count"]):
        generator = random.Random(f"{name if step['seed'] is None else step['seed']}/{index}")
        [prompt_tokens] = draw(generator, step["prompt_tokens"], 1)
        [output_tokens] = draw(generator, step["output_tokens"], 1)
        if step["images"]:
            asked = _chat(step, generator, prompt_tokens)
        else:
            drawn = prefix + draw(generator, step["token_ids"], prompt_tokens - len(prefix))
            asked = {"prompt": step["prompt"] or drawn}
        yield {
            **asked,
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "return_token_ids": True,
            **step["body"],
            "stream": True,
            "stream_options": {"include_usage": True},
        }


DEFAULT_TEXTS = (
    "The river rises in the hills, runs east through three towns, and reaches the sea after two days. In "
    "spring it floods the low fields, so the farmers plant late and keep their barns on the high ground.",
    "Question: A shop has 48 apples. It sells 15 in the morning and 9 in the afternoon. How many apples are "
    "left?\nAnswer: It sells 15 + 9 = 24 apples, so 48 - 24 = 24 are left.\n#### 24",
    "def largest(numbers):\n    best = numbers[0]\n    for number in numbers[1:]:\n"
    "        if number > best:\n            best = number\n    return best\n",
)


def logprob_bodies(texts: list[str]) -> Iterator[dict[str, Any]]:
    for text in texts or DEFAULT_TEXTS:
        yield {"prompt": text, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 0}
