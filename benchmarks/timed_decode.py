"""A `script` step that times decoding, in turn with the other servers that share the card.

Its arguments are a shared folder, this server's name, and the names of all. It prints a line a round.
"""

import fcntl
import json
import os
import random
import sys
import time
from pathlib import Path

from queued_requests import post

BATCHES = (1, 64)
ROUNDS = 5  # after one that warms up
PROMPT_TOKENS, OUTPUT_TOKENS = 2048, 256


def complete(requests: int, output_tokens: int) -> float:
    """Seconds for one batch. The prompts are the same each time, so the prefix cache spares their prefill."""
    generator = random.Random(0)
    prompts = [generator.choices(range(100, 256), k=PROMPT_TOKENS) for _ in range(requests)]
    body = {"model": os.environ["VREPRO_MODEL"], "prompt": prompts, "max_tokens": output_tokens}
    started = time.perf_counter()
    reply = json.load(post("/v1/completions", body | {"temperature": 0, "ignore_eos": True}))
    if reply["usage"]["completion_tokens"] != requests * output_tokens:
        raise SystemExit(f"asked for {requests * output_tokens} tokens, but got {reply['usage']}")
    return time.perf_counter() - started


def wait_for_all(folder: Path, name: str, names: list[str], stage: int) -> None:
    (folder / f"{name}.{stage}").touch()
    while not all(
        (folder / f"{one}.{stage}").exists() or (folder / f"{one}.ended").exists() for one in names
    ):
        time.sleep(0.01)


def main() -> None:
    folder, name, names = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
    for requests in BATCHES:
        complete(requests, 16)
    for number in range(ROUNDS + 1):
        wait_for_all(folder, name, names, number)
        with (folder / "card").open("w") as card:
            fcntl.flock(card, fcntl.LOCK_EX)
            rates = {size: size * OUTPUT_TOKENS / complete(size, OUTPUT_TOKENS) for size in BATCHES}
        if number:
            print(json.dumps(rates), flush=True)
    wait_for_all(folder, name, names, ROUNDS + 1)


if __name__ == "__main__":
    main()
