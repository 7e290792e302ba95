"""Serves each `config.json` under a folder as `mini/auto`, and compares it with a reference.

Prints each verdict, time and memory. Exits 1 if a run does not pass, or takes more than 2 minutes or 4 GB.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from runs import VREPRO, memory_of

from vrepro_backends.miniature.config import architecture, has_mtp

MOST_SECONDS, MOST_BYTES = 120, 4e9


@functools.cache
def speculation_source() -> str:
    """Of the pinned vLLM, which names each model that it has a draft for."""
    code = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"
    origin = subprocess.check_output([VREPRO, "python", "-c", code], text=True)
    return (Path(origin).parent / "config/speculative.py").read_text()


def scenario_for(config: Path, real_ranks: int) -> dict[str, Any]:
    """One of the real ranks, with AITER, and with MTP where vLLM has it for the model."""
    flags: dict[str, Any] = {"tensor-parallel-size": 1, "max-model-len": 4096, "max-num-seqs": 8}
    flags["max-num-batched-tokens"] = 1024
    model = json.loads(config.read_bytes())
    names = (model.get("model_type"), architecture(model))
    if has_mtp(model) and any(f'"{name}"' in speculation_source() for name in names):
        flags["speculative-config"] = {"method": "mtp", "num_speculative_tokens": 1}
    return {
        "name": "miniature",
        "model": "mini/auto",
        "hf_config": str(config.parent.resolve()),
        "miniature": {"real_ranks": real_ranks},
        "describe": "MI355X",
        "env": {"VLLM_ROCM_USE_AITER": "1"},
        "flags": flags,
        "steps": [{"logprobs": {"reference": "auto"}}],
    }


def serve(config: Path, real_ranks: int, arguments: list[str]) -> tuple[dict[str, Any], float, float, int]:
    """The result, the command's seconds, its CPU seconds and its peak memory."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file, tempfile.TemporaryFile() as output:
        print(json.dumps(scenario_for(config, real_ranks)), file=file, flush=True)
        started, peak, spent = time.monotonic(), 0, {}
        command = [VREPRO, "run", file.name, "--json", *arguments]
        process = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            with contextlib.suppress(psutil.Error):  # The kernel adds up only children that are waited for.
                for one in (process, *process.children(recursive=True)):
                    spent[one] = sum(one.cpu_times()[:2])
            time.sleep(2)
        output.seek(0)
        return json.load(output), time.monotonic() - started, sum(spent.values()), peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `vrepro run`.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="of one model, or of many")
    parser.add_argument(
        "--real-ranks", type=int, default=8, help="the tensor-parallel size that is stood for"
    )
    parser.add_argument("--results", default="results")
    options, arguments = parser.parse_known_args()
    is_well = True
    for config in (file for folder in options.folders for file in sorted(folder.rglob("config.json"))):
        result, seconds, cpu, peak = serve(
            config, options.real_ranks, [*arguments, "--results", options.results]
        )
        score, title = result["steps"][0]["metrics"].get("score"), (result["failure"] or {}).get("title", "")
        costs = (
            f"{seconds:.0f} s ({cpu:.0f} s of CPU, load {psutil.getloadavg()[0]:.1f}), {peak / 1e9:.1f} GB"
        )
        print(f"{config.parent.name}: {result['verdict']}, score {score}, {costs}", title, flush=True)
        is_well &= result["verdict"] == "pass" and seconds <= MOST_SECONDS and peak <= MOST_BYTES
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main())
