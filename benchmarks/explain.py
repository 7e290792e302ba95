"""How fast `vrepro explain` reads, and in how much memory.

    .venv/bin/python benchmarks/explain.py [--megabytes 1000]

Each log is made up, written to a temporary file and read by a fresh process. Exits 1 if a target is missed.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

TARGET_MB_PER_SECOND = 50
TARGET_MEMORY_MB = 200
FAULT = b"\nMemory access fault by GPU node-2 (Agent handle: 0x10) on address 0x7f00. Reason: Unknown.\n"
DISTINCT_MEGABYTES = 20  # far more than the reader remembers, so repeating them gives it no advantage

READER = """
import json, re, sys, time
from vrepro.diagnose import diagnose_stream
start = time.process_time()
cause = diagnose_stream(open(sys.argv[1], "rb")).cause
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
print(json.dumps([time.process_time() - start, peak, cause and cause.kind]))
"""
WORDS = ["why", "does", "my", "kernel", "fail", "with", "an", "error", "when", "the", "cache", "is", "full"]


def header(chance: random.Random, level: str, origin: str) -> str:
    return (
        f"(APIServer pid=71) {level} 03-04 05:{chance.randrange(60):02}:{chance.randrange(60):02} [{origin}] "
    )


def access(client: str, status: str) -> str:
    return f'(APIServer pid=71) INFO:     {client} - "POST /v1/completions HTTP/1.1" {status}\n'


def serving(chance: random.Random) -> str:
    """Access lines, statistics, AITER's chatter and logged requests with unique ids and prompts."""
    number, draw = chance.randrange, chance.random()
    if draw < 0.5:
        return access(f"10.0.0.{number(255)}:{number(65536)}", "200 OK")
    if draw < 0.6:
        return (
            f"{header(chance, 'INFO', 'loggers.py:259')}Engine 000: "
            f"Avg prompt throughput: {number(9999)}.1 tokens/s, "
            f"Avg generation throughput: {number(999)}.7 tokens/s, "
            f"Running: {number(99)} reqs, Waiting: 0 reqs\n"
        )
    if draw < 0.7:
        rank = number(8)
        return f"(Worker_TP{rank} pid=9{rank}) [aiter] shape is M:{number(9999)}, N:7168, no tuned config\n"
    request = f"cmpl-{chance.getrandbits(128):032x}"
    if draw < 0.85:
        return f"{header(chance, 'INFO', 'async_llm.py:40')}Added request {request}.\n"
    prompt = " ".join(chance.choices(WORDS, k=number(5, 120)))
    return f"{header(chance, 'INFO', 'logger.py:49')}Received request {request}: prompt: '{prompt}'\n"


def rejecting(chance: random.Random) -> str:
    """The same, with one entry in fifty a rejected request and its traceback."""
    return serving(chance) if chance.random() > 0.02 else rejected(chance)


def rejected(chance: random.Random) -> str:
    lines = ["Error in preprocessing prompt inputs", "Traceback (most recent call last):"]
    for depth in range(6):
        lines += [
            f'  File "/env/site-packages/vllm/entrypoints/serving.py", line {depth}1, in step',
            "    go()",
        ]
    lines.append(f"ValueError: the prompt has {chance.randrange(99999)} tokens, which is too many")
    prefix = header(chance, "ERROR", "serving.py:7")
    return "".join(f"{prefix}{line}\n" for line in lines) + access("10.0.0.1:5", "400 Bad Request")


def collected(chance: random.Random) -> str:
    """The first, with Kubernetes' prefixes, colours and CRLF."""
    line = serving(chance).replace("(", "\x1b[0;36m(", 1).replace(")", ")\x1b[0m", 1).replace("\n", "\r\n")
    return f"2026-03-04T05:06:07.{chance.randrange(10**9):09}Z stdout F {line}"


def text(make: Callable[[random.Random], str]) -> bytes:
    chance, data = random.Random(0), bytearray()
    while len(data) < DISTINCT_MEGABYTES * 10**6:
        data += make(chance).encode()
    return bytes(data)


def measure(name: str, piece: bytes, megabytes: int, realistic: bool = True) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        with log.open("wb") as file:
            while file.tell() < megabytes * 10**6:
                file.write(piece[: megabytes * 10**6 - file.tell()])
            file.write(FAULT)
        output = subprocess.run([sys.executable, "-c", READER, log], capture_output=True, check=True).stdout
    seconds, peak, kind = json.loads(output)
    speed = megabytes / seconds
    met = (
        peak < TARGET_MEMORY_MB
        and kind == "gpu_memory_fault"
        and (speed >= TARGET_MB_PER_SECOND or not realistic)
    )
    print(
        f"{name:<28}{megabytes:>6} MB{seconds:>8.2f} s{speed:>7.0f} MB/s{peak:>6.0f} MB peak",
        "ok" if met else "MISSED",
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000, help="size of the largest log")
    largest = parser.parse_args().megabytes
    tenth, plain = max(largest // 10, 1), text(serving)
    results = [
        measure("serving", plain, tenth),
        measure("serving", plain, largest),
        measure("Kubernetes, colours, CRLF", text(collected), tenth),
        measure("with rejected requests", text(rejecting), tenth),
        measure("nothing but tracebacks", text(rejected), tenth, realistic=False),
        measure("one line", b"x" * 10**6, tenth, realistic=False),
        measure(
            "random bytes", random.Random(0).randbytes(DISTINCT_MEGABYTES * 10**6), tenth, realistic=False
        ),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
