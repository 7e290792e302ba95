"""Drives the server. Exported scripts carry this file, so it needs only the standard library."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vrepro.steps.traffic import http_request, logprob_bodies, request_bodies


def opened(url: str, body: dict[str, Any] | None = None, timeout: float = 10) -> Any:
    path, kind, content = http_request(body) if body else ("/v1/models", "application/json", None)
    headers = {"Content-Type": kind, "Authorization": f"Bearer {os.environ.get('VLLM_API_KEY', 'none')}"}
    request = urllib.request.Request(url + path, content, headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout)


def call(url: str, body: dict[str, Any] | None = None, timeout: float = 10) -> Any:
    with opened(url, body, timeout) as reply:
        return json.load(reply)


def served_model(url: str) -> str:
    """Behind a router, the servers were asked."""
    return os.environ.get("ROUTED_MODEL") or call(url)["data"][0]["id"]


def wait(url: str, *pids: str) -> None:
    while True:
        try:
            for pid in pids:
                os.kill(int(pid), 0)
            print(served_model(url))
            return
        except ProcessLookupError:
            sys.exit("the server ended before it was ready")
        except OSError:
            time.sleep(0.5)


def _get(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
        return reply.read().decode()


def wait_for_router(url: str, registrations: str) -> None:
    """MoRI-IO's servers register with the router, which tells of that only in its log."""
    for _ in range(240):
        with contextlib.suppress(OSError):
            _get(f"{url}/health")
            known = re.findall(rb"Add (?:Prefill|Decode) \[", Path("router.log").read_bytes())
            if len(known) >= int(registrations):
                return
        time.sleep(0.5)
    sys.exit("the router did not find the servers")


def requests(url: str, name: str, step_json: str, timeout: str) -> None:
    step, model = json.loads(step_json), served_model(url)

    def send(body: dict[str, Any]) -> None:
        try:
            reply = opened(url, {"model": model, **body}, float(timeout))
        except urllib.error.HTTPError as error:
            sys.exit(f"{name}: a request failed: {error.read().decode(errors='replace')}")
        chunks, tokens = [], 0
        with reply:
            for line in (line for line in reply if line.startswith(b"data: {")):
                chunks.append(json.loads(line[6:]))
                tokens += sum(len(one.get("token_ids") or ()) for one in chunks[-1].get("choices", ()))
                if tokens >= (step["abort_after_tokens"] or float("inf")):
                    return
        is_whole = chunks and chunks[-1].get("usage") and not any("error" in chunk for chunk in chunks)
        if body.get("stream") and not is_whole:
            sys.exit(f"{name}: a request failed: {chunks[-1:]}")

    started = time.monotonic()
    with ThreadPoolExecutor(step["concurrency"]) as pool:
        answered = len(list(pool.map(send, request_bodies(step, name))))
    print(f"{name}: {answered} requests answered in {time.monotonic() - started:.2f} s")


def logprobs(url: str, texts_json: str) -> None:
    for body in logprob_bodies(json.loads(texts_json)):
        reply = call(url, {"model": served_model(url), **body}, 600)
        values = reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]
        print(f"mean logprob of {len(values)} tokens: {sum(values) / max(len(values), 1):.4f}")


def require(name: str, value: float, bound_json: str) -> None:
    bound = json.loads(bound_json)
    print(f"{name} is {value:g}, expected {bound}")
    if not bound.get("min", value) <= value <= bound.get("max", value):
        sys.exit(1)


def kv_cache(logs: str, name: str, bound_json: str) -> None:
    """Of several servers, the smallest."""
    unit = "tokens" if name == "kv_cache_tokens" else "GiB"
    texts = (Path(log).read_text(errors="replace") for log in logs.split())
    sizes = (
        re.findall(rf"KV cache (?:size:|memory:|to) [^\n]*?([\d,.]+) {unit}", text)[-1] for text in texts
    )
    require(name, min(float(size.replace(",", "")) for size in sizes), bound_json)


def _prompt_counts(urls: tuple[str, ...]) -> list[float]:
    """The tokens that decode servers were sent and that they computed, and their requests."""
    text = "".join(_get(f"{url}/metrics") for url in urls)
    by_source = 'prompt_tokens_by_source_total.*source="{}"'
    names = (
        by_source.format("external_kv_transfer"),
        by_source.format("local_compute"),
        "request_success_total",
    )
    return [sum(map(float, re.findall(rf"(?m)^vllm:{name}.* (\S+)$", text))) for name in names]


def prompt_counts(*urls: str) -> None:
    print(json.dumps(_prompt_counts(urls)))


def transferred(before_json: str, bound_json: str, *urls: str) -> None:
    before, now = json.loads(before_json), _prompt_counts(urls)
    sent, computed, answered = (now[at] - before[at] for at in range(3))
    total = sent + max(computed - answered, 0)  # A decode server must compute each prompt's last token.
    require("transferred_share", sent / total if total else 0, bound_json)


def accuracy(output: str, filter_name: str, bound_json: str) -> None:
    [figures, *_] = json.loads(next(Path(output).rglob("results_*.json")).read_text())["results"].values()
    keys = [f"{metric},{filter_name}" for metric in ("exact_match", "acc", "acc_norm")]
    require("accuracy", next(figures[key] for key in keys if key in figures), bound_json)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
