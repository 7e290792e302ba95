"""The request bodies of a `requests` step. Exported scripts carry this file, so it needs nothing of ours."""

from __future__ import annotations

import base64
import io
import json
import random
import struct
import wave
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


def noise(generator: random.Random, seconds: float) -> str:
    """A WAV file at 16 kHz, in base64."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        samples = draw(generator, {"min": -3000, "max": 3000}, int(16000 * seconds))
        sound.writeframes(struct.pack(f"<{len(samples)}h", *samples))
    return base64.b64encode(file.getvalue()).decode()


def _chat(step: dict[str, Any], generator: random.Random, length: int) -> dict[str, Any]:
    images = [{"url": image_url(generator, step["image_size"])} for _ in range(step["images"])]
    parts = [{"type": "image_url", "image_url": image} for image in images]
    if step["audio_seconds"]:
        sound = {"data": noise(generator, step["audio_seconds"]), "format": "wav"}
        parts.append({"type": "input_audio", "input_audio": sound})
    text = step["prompt"] or "".join(map(str, draw(generator, {"min": 0, "max": 9}, length)))
    content = [*parts, {"type": "text", "text": text}] if parts else text
    asked: dict[str, Any] = {"messages": [{"role": "user", "content": content}]}
    # A reply that is complete by its grammar must be let end.
    if step["tools"]:
        asked |= {"tools": step["tools"], "ignore_eos": False}
    if step["json_schema"]:
        schema = {"name": "reply", "schema": step["json_schema"]}
        asked |= {"response_format": {"type": "json_schema", "json_schema": schema}, "ignore_eos": False}
    return asked


def api_of(step: dict[str, Any]) -> str:
    needs_chat = any(step[key] for key in ("images", "audio_seconds", "tools", "json_schema"))
    return step["api"] or ("chat" if needs_chat else "completions")


def http_request(body: dict[str, Any]) -> tuple[str, str, bytes]:
    """The path, the content type and the content."""
    if "file" not in body:
        paths = {"messages": "/v1/chat/completions", "input": "/pooling"}
        path = next((path for key, path in paths.items() if key in body), "/v1/completions")
        return path, "application/json", json.dumps(body).encode()
    boundary = f"vrepro-{zlib.crc32(json.dumps(body).encode())}"
    fields = {f'"{name}"': str(value).encode() for name, value in body.items() if name != "file"}
    fields['"file"; filename="noise.wav"'] = base64.b64decode(body["file"])
    form = b"".join(
        f"--{boundary}\r\nContent-Disposition: form-data; name={name}\r\n\r\n".encode() + value + b"\r\n"
        for name, value in fields.items()
    )
    kind = f"multipart/form-data; boundary={boundary}"
    return "/v1/audio/transcriptions", kind, form + f"--{boundary}--\r\n".encode()


def request_bodies(step: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    prefix = draw(random.Random("prefix"), step["token_ids"], step["shared_prefix_tokens"])
    api, model = api_of(step), {"model": step["lora"]} if step["lora"] else {}
    for index in range(step["first"], step["first"] + step["count"]):
        generator = random.Random(f"{name if step['seed'] is None else step['seed']}/{index}")
        [prompt_tokens] = draw(generator, step["prompt_tokens"], 1)
        [output_tokens] = draw(generator, step["output_tokens"], 1)
        if api == "transcriptions":
            sound = noise(generator, step["audio_seconds"])
            asked = {
                "file": sound,
                "language": "en",
                "temperature": 0,
                "max_completion_tokens": output_tokens,
            }
        elif api == "chat":
            asked = _chat(step, generator, prompt_tokens)
        else:
            drawn = prefix + draw(generator, step["token_ids"], prompt_tokens - len(prefix))
            asked = {"input" if api == "pooling" else "prompt": step["prompt"] or drawn}
        if api in ("pooling", "transcriptions"):
            yield {**model, **asked, **step["body"]}
            continue
        yield {
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "return_token_ids": True,
            **model,
            **asked,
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
