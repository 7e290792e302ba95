"""What a run costs on this machine: time, memory and overhead. Run it twice, so that the caches are warm."""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from vrepro.builds import prepare_build
from vrepro.builds.cache import Cache
from vrepro.cluster.embedded import EmbeddedRay
from vrepro.gpus import Gpus
from vrepro.node.health.hardware import allocate_gpus
from vrepro.node.models.served import model_path
from vrepro.node.server.launch import plan_launch
from vrepro.node.server.server import serve_command
from vrepro.process.ports import free_ports
from vrepro.process.scratch import scratch_folder
from vrepro.process.tree import ProcessTree
from vrepro.scenario import Scenario, load_scenario
from vrepro.steps.traffic import request_bodies

VREPRO = str(Path(sys.executable).with_name("vrepro"))
HEADLINE = ("glm-boot", "glm-prefill-16k", "deepseek-gsm8k")
PROTOTYPE_SECONDS = 108  # the same request and model, with row-by-row stand-ins
PREFILL_ONLY = ["model=mini/glm-dsa", "steps=[{requests: {prompt_tokens: 20000, output_tokens: 16}}]"]


def memory_of(root: psutil.Process) -> int:
    """Proportional set size, which counts a shared page once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def run(scenario: str, *arguments: str, watch_memory: bool = False) -> dict[str, Any]:
    """The result, with the whole command's seconds and peak memory."""
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryFile() as output:
        command = [VREPRO, "run", scenario, "--profile", "mini", "--json", "--results", store, *arguments]
        started, peak = time.monotonic(), 0
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while watch_memory and process.poll() is None:
            peak = max(peak, memory_of(psutil.Process(process.pid)))
            time.sleep(1)
        process.wait()
        seconds = time.monotonic() - started
        output.seek(0)
        result = json.load(output)
    if process.returncode:
        sys.exit(f"{scenario} did not pass: {result}")
    return result | {"command_seconds": seconds, "peak_bytes": peak}


def scenarios() -> Iterator[dict[str, Any]]:
    for name in HEADLINE:
        for backend in ("bundled", "upstream"):
            result = run(name, "--backend", backend, watch_memory=True)
            yield {
                "name": f"{name}, {backend}",
                "seconds": round(result["command_seconds"]),
                "boot_seconds": round(result["metrics"]["boot_seconds"]),
                "peak_gb": round(result["peak_bytes"] / 1e9, 2),
            }


def prefill() -> Iterator[dict[str, Any]]:
    for backend in ("bundled", "upstream"):
        settings = [word for setting in PREFILL_ONLY for word in ("--set", setting)]
        seconds = run("glm-prefill-16k", "--backend", backend, *settings)["steps"][0]["seconds"]
        yield {
            "name": f"20K prompt, {backend}",
            "seconds": seconds,
            "speed_up": round(PROTOTYPE_SECONDS / seconds, 1),
        }


async def _send_steps(scenario: Scenario, url: str) -> None:
    async with httpx.AsyncClient(timeout=None, trust_env=False) as client:
        for name, step in scenario.named_steps.items():
            assert step.requests
            slots = asyncio.Semaphore(step.requests.concurrency)

            async def send(body: dict[str, Any], slots: asyncio.Semaphore = slots) -> None:
                async with slots:
                    (await client.post(f"{url}/v1/completions", json=body)).raise_for_status()

            await asyncio.gather(*map(send, request_bodies(step.requests.model_dump(), name)))


def by_hand(name: str) -> float:
    """Seconds to start the same server, send the same requests and stop it, with all set-up left out."""
    scenario, [port] = load_scenario(name).resolve("mini"), free_ports(1)
    url = f"http://127.0.0.1:{port}"
    with Cache() as cache, scratch_folder() as scratch, httpx.Client(trust_env=False) as client:
        build = prepare_build(None, [], cache)
        env = plan_launch(scenario, build, allocate_gpus(scenario), cache, scratch).env
        flags = scenario.flags | {"host": "127.0.0.1", "port": port}
        command = serve_command(str(build.python), model_path(scenario.model or "", build, cache), flags)
        started = time.monotonic()
        with ProcessTree(command, lambda _: None, env=env) as server:
            while server.wait(0.1) is None:
                with contextlib.suppress(httpx.HTTPError):
                    client.get(f"{url}/health").raise_for_status()
                    break
            asyncio.run(_send_steps(scenario, url))
        return time.monotonic() - started


def overhead(pairs: int = 2) -> Iterator[dict[str, Any]]:
    ray = EmbeddedRay(Gpus())
    try:
        ray.wait_until_ready()
        os.environ["RAY_AUTH_TOKEN"] = ray.token
        run("glm-boot", "--address", ray.api.url)
        for name in ("glm-boot", "glm-prefill-16k"):
            times = [
                (run(name, "--address", ray.api.url)["command_seconds"], by_hand(name)) for _ in range(pairs)
            ]
            ours, theirs = (statistics.mean(side) for side in zip(*times, strict=True))
            figures = {
                "seconds": round(ours, 1),
                "by_hand": round(theirs, 1),
                "ratio": round(ours / theirs, 2),
            }
            yield {"name": f"{name} on a running Ray", **figures}
    finally:
        ray.stop()


def start_up() -> Iterator[dict[str, Any]]:
    times = []
    for _ in range(11):
        started = time.monotonic()
        subprocess.run([VREPRO, "--help"], stdout=subprocess.DEVNULL, check=True)
        times.append(time.monotonic() - started)
    yield {"name": "vrepro --help", "seconds": round(statistics.median(times), 3)}


PARTS = {"start-up": start_up, "overhead": overhead, "prefill": prefill, "scenarios": scenarios}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="What a run costs on this machine. Prints one JSON row a line."
    )
    parser.add_argument("--only", choices=PARTS, action="append")
    for part in parser.parse_args().only or PARTS:
        for row in PARTS[part]():
            print(json.dumps(row), flush=True)
