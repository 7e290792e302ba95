"""Dry-runs seeded draws of a real config, a GPU and up to three of vLLM's settings, on one build.

On a healthy build each failure is a refusal by vLLM, a find, or a mistake of vrepro's, so read them all.
Their scenarios stay in RESULTS/draws-SEED/. Exits 1 if more than 5% of the draws are untestable.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from runs import VREPRO

from vrepro_backends.gpus import GPUS

MOST_UNTESTABLE = 0.05
TRAFFIC = {"count": 2, "concurrency": 2, "prompt_tokens": [100, 700], "output_tokens": 3}
# Runs in the build: each switch of its engine turned over, and each other value of its ROCm variables.
LIST_SETTINGS = """
import argparse, json, typing
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
groups = EngineArgs.add_cli_args(FlexibleArgumentParser())._action_groups
switches = [
    {"flags": {action.option_strings[0][2:]: value}}
    for group in groups if group.title in ("CacheConfig", "ParallelConfig", "SchedulerConfig", "ModelConfig")
    for action in group._group_actions if isinstance(action, argparse.BooleanOptionalAction)
    for value in (True, False) if value is not action.default
]
import ast, inspect
variables = []
for node in ast.walk(ast.parse(inspect.getsource(envs))):
    if isinstance(node, ast.AnnAssign) and getattr(node.target, "id", "").startswith("VLLM_ROCM_"):
        kind, usual = eval(ast.unparse(node.annotation), vars(typing)), getattr(envs, node.target.id)
        is_choice = typing.get_origin(kind) is typing.Literal
        values = (0, 1) if kind is bool else kind.__args__ if is_choice else ()
        variables += [{"env": {node.target.id: value}} for value in values if value != usual]
print(json.dumps([switches, variables]))
"""
# These need other machines, a cluster manager or other traffic, or are set in every draw.
NOT_DRAWN = (
    "-lb",
    "elastic",
    "fault-tolerance",
    "ray-",
    "numa",
    "tokenizer",
    "remote-code",
    "checkpoint-prep",
)
# Flags that take a value, with the values that AMD's recipes and users' reports give them.
VALUES: dict[str, list[Any]] = {
    "kv-cache-dtype": ["fp8", "fp8_e4m3"],
    "block-size": [16, 32, 64, 128],
    "max-num-seqs": [8, 64, 512],
    "max-num-batched-tokens": [512, 2048, 32768],
    "gpu-memory-utilization": [0.8, 0.95],
    "dtype": ["float16"],
    "quantization": ["fp8"],
    "attention-backend": ["TRITON_ATTN", "ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"],
    "kv-offloading-size": [4],
    "cpu-offload-gb": [4],
    "scheduling-policy": ["priority"],
    "performance-mode": ["interactivity", "throughput"],
    "optimization-level": [0, 1, 3],
    "moe-backend": ["triton", "aiter"],
    "enable-lora": [True],
    "enable-sleep-mode": [True],
    "enable-expert-parallel": [True],
    "speculative-config": [
        {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4},
        {"method": "mtp", "num_speculative_tokens": 2},
    ],
}
_EXPERTS = {"tensor-parallel-size": 1, "data-parallel-size": 8, "enable-expert-parallel": True}
LAYOUTS: list[dict[str, Any]] = [
    {"tensor-parallel-size": 4},
    {"tensor-parallel-size": 4, "pipeline-parallel-size": 2},
    {"tensor-parallel-size": 4, "data-parallel-size": 2},
    {"decode-context-parallel-size": 2},
    _EXPERTS,
    _EXPERTS | {"all2all-backend": "mori_high_throughput"},
    _EXPERTS | {"all2all-backend": "mori_low_latency"},
]


def kinds_of_settings(build: str) -> list[list[dict[str, Any]]]:
    command = [VREPRO, "python", "--build", build, "--describe", "MI355X", "-c", LIST_SETTINGS]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    switches, variables = json.loads(said.splitlines()[-1])
    return [
        [one for one in switches if not any(word in name for name in one["flags"] for word in NOT_DRAWN)],
        variables,
        [{"flags": {name: value}} for name, values in VALUES.items() for value in values],
        [{"flags": layout} for layout in LAYOUTS],
    ]


def suits(setting: dict[str, Any], config: str) -> bool:
    """Whether someone who serves this model could mean to use the setting."""
    flags, has_experts = setting.get("flags", {}), "experts" in config
    return not (
        (not has_experts and any("expert" in name or "eplb" in name or "moe" in name for name in flags))
        or ("attention-backend" in flags and ("kv_lora_rank" in config or "index_topk" in config))
        or ("quantization" in flags and "quantization_config" in config)
        or ("'mtp'" in str(flags) and "nextn" not in config and "mtp" not in config)
    )


def draw(name: str, models: list[Path], kinds: list[list[dict[str, Any]]]) -> dict[str, Any]:
    rng = random.Random(name)
    model = rng.choice(models)
    config = (model / "config.json").read_text()
    scenario: dict[str, Any] = {
        "name": name,
        "model": str(model.resolve()),
        "describe": rng.choice(sorted(GPUS)),
        "env": {"VLLM_ROCM_USE_AITER": int(rng.random() < 0.8 or "index_topk" in config)},
        "flags": {"tensor-parallel-size": 8, "max-model-len": 8192, "trust-remote-code": True},
        "steps": [{"requests": TRAFFIC}],
    }
    for kind in rng.choices(kinds, weights=[2, 3, 4, 2], k=rng.randint(1, 3)):
        for key, values in rng.choice([one for one in kind if suits(one, config)]).items():
            scenario[key] |= values
    return scenario


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, metavar="FOLDER", help="with a subfolder for each model")
    parser.add_argument("--build", required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--results", type=Path, default=Path("results"))
    options = parser.parse_args()
    models = sorted(file.parent for file in options.configs.rglob("config.json"))
    kinds, store = kinds_of_settings(options.build), options.results / f"draws-{options.seed}"
    (folder := store / "scenarios").mkdir(parents=True)
    for number in range(options.count):
        scenario = draw(f"draw-{options.seed}-{number:03}", models, kinds)
        (folder / f"{scenario['name']}.yaml").write_text(json.dumps(scenario))
    sweep = [VREPRO, "sweep", folder, "--profile", "dry", "--build", options.build, "--retries", "0"]
    subprocess.run([*sweep, "--parallel", "1", "--results", store], stdout=sys.stderr, check=False)
    results = [json.loads(file.read_bytes()) for file in sorted(store.glob("*/result.json"))]
    for result in results:
        if failure := result["failure"]:
            print(f"{result['scenario']}: {result['verdict']}, {failure['kind']}: {failure['title']}")
    verdicts = Counter(result["verdict"] for result in results)
    print(f"Of {len(results)} draws:", ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    return int(len(results) < options.count or verdicts["untestable"] > MOST_UNTESTABLE * options.count)


if __name__ == "__main__":
    sys.exit(main())
