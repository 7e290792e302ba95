"""A `script` step that sends concurrent requests so that every run gives them the same batches.

It queues them while the engine is paused, which needs `VLLM_SERVER_DEV_MODE=1`, and prints a reply a line.
"""

import json
import os
import random
import time
from http.client import HTTPConnection, HTTPResponse
from urllib.parse import urlsplit

SERVER = urlsplit(os.environ["VREPRO_SERVER_URL"]).netloc
# Prompt and output tokens. The long prompts take several steps, which mixes them with the others' decodes;
# the second finds the first in the cache. As replies end, the batch passes through every smaller size.
ROUNDS = (
    ((301, 32), (1201, 8), (445, 20), (20_000, 16), (905, 27), (519, 12), (77, 30)),
    ((40, 32), (260, 24), (20_032, 16)),
    ((50, 20), (16_700, 12)),  # its last chunk and a decode share a piecewise graph
)
_SECONDS_TO_ARRIVE = 0.5


def post(path: str, body: object = None) -> HTTPResponse:
    connection = HTTPConnection(SERVER)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise SystemExit(f"{path} gave status {response.status}: {response.read().decode()[:200]}")
    return response


def ask(prompt_tokens: int, output_tokens: int) -> HTTPResponse:
    generator = random.Random(min(prompt_tokens, 20_000))
    body = {
        "model": os.environ["VREPRO_MODEL"],
        "prompt": [100 + int(generator.random() * 156) for _ in range(prompt_tokens)],
        "max_tokens": output_tokens,
        "temperature": 0,
        "logprobs": 0,
        **dict.fromkeys(("ignore_eos", "return_token_ids", "stream"), True),
    }
    response = post("/v1/completions", body)
    time.sleep(_SECONDS_TO_ARRIVE)
    return response


def reply_of(response: HTTPResponse) -> dict[str, list[float]]:
    chunks = [json.loads(line[6:])["choices"][0] for line in response if line.startswith(b"data: {")]
    return {
        "token_ids": [token for chunk in chunks for token in chunk["token_ids"]],
        "logprobs": [value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]],
    }


def main() -> None:
    replies = []
    for requests in ROUNDS:
        post("/pause?mode=keep&clear_cache=false")
        responses = [ask(*sizes) for sizes in requests]
        post("/resume")
        replies += map(reply_of, responses)
    for index, reply in enumerate(replies):
        print(json.dumps({"step": "queued", "index": index, **reply}))


if __name__ == "__main__":
    main()
