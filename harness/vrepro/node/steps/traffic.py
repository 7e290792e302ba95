"""The request bodies of a `requests` step. Exported scripts carry this file, so it needs nothing of ours."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any


def draw(generator: random.Random, span: dict[str, int], count: int) -> list[int]:
    # Only `random()` is promised to give the same numbers in every version of Python.
    width = span["max"] - span["min"] + 1
    return [span["min"] + int(generator.random() * width) for _ in range(count)]


def request_bodies(step: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    prefix = draw(random.Random("prefix"), step["token_ids"], step["shared_prefix_tokens"])
    for index in range(step["count"]):
        generator = random.Random(f"{name if step['seed'] is None else step['seed']}/{index}")
        [prompt_tokens] = draw(generator, step["prompt_tokens"], 1)
        [output_tokens] = draw(generator, step["output_tokens"], 1)
        yield {
            "prompt": step["prompt"]
            or prefix + draw(generator, step["token_ids"], prompt_tokens - len(prefix)),
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "return_token_ids": True,
            **step["body"],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
