"""Dry-runs each `config.json` under a folder as a whole command, and prints its verdict, time and memory.

Exits 1 if a run fails, or takes more than 90 s or 3 GB. Run it twice, so that the caches are warm.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from runs import VREPRO, memory_of

MOST_SECONDS, MOST_BYTES = 90, 3e9
TRAFFIC = {"count": 2, "concurrency": 2, "prompt_tokens": [100, 300], "output_tokens": 4}


def scenario_of(model: Path) -> dict[str, Any]:
    return {
        "name": "dry",
        "model": str(model.resolve()),
        "env": {"VLLM_ROCM_USE_AITER": "1"},
        "flags": {"tensor-parallel-size": 8, "trust-remote-code": True},
        "steps": [{"requests": TRAFFIC}],
    }


def dry_run(model: Path, arguments: list[str], store: Path) -> tuple[dict[str, Any], float, int]:
    """The result, the command's seconds and its peak memory."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file, tempfile.TemporaryFile() as output:
        print(json.dumps(scenario_of(model)), file=file, flush=True)
        command = [
            VREPRO,
            "run",
            file.name,
            "--profile",
            "dry",
            "--json",
            "--results",
            str(store),
            *arguments,
        ]
        started, peak = time.monotonic(), 0
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, memory_of(psutil.Process(process.pid)))
            time.sleep(1)
        output.seek(0)
        return json.load(output), time.monotonic() - started, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `vrepro run`.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="of one model, or of many")
    parser.add_argument("--results", type=Path, default=Path("results"))
    options, arguments = parser.parse_known_args()
    is_well = True
    for config in (file for folder in options.folders for file in sorted(folder.rglob("config.json"))):
        result, seconds, peak = dry_run(config.parent, arguments, options.results)
        metrics, title = result["metrics"], (result["failure"] or {}).get("title", "")
        sizes = f"weights {metrics['weights_gib']} GiB, KV cache {metrics['kv_cache_gib']} GiB"
        print(
            f"{config.parent.name}: {result['verdict']}, {seconds:.0f} s, {peak / 1e9:.1f} GB; {sizes}",
            title,
            flush=True,
        )
        is_well &= result["verdict"] != "fail" and seconds <= MOST_SECONDS and peak <= MOST_BYTES
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main())
