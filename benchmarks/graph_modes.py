"""Run the `mini-gpu` profiles in every graph mode on this machine's GPU, and compare their tokens.

Ray grants a GPU to one job at a time. To have many small servers share a card, this starts the node side
of each run itself. The runs are judged and stored like any other.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from likeness import is_alike, is_near, likeness, replies_in

from vrepro import __version__
from vrepro.errors import ClusterError
from vrepro.gpus import local_gpus
from vrepro.judge.verdict import judge
from vrepro.node.job.channel import read_frame
from vrepro.node.job.spec import ORDER_FILE, blank_evidence
from vrepro.records import Evidence, Failure, Result
from vrepro.report import figures
from vrepro.scenario import Scenario, load_scenario
from vrepro.steps import Step
from vrepro.store.folders import RunFolder

PROFILE = "mini-gpu"
PREFILL = "glm-prefill-16k"
MODE = "flags.compilation-config.cudagraph_mode="
NOT_BREAKABLE = "env.VLLM_USE_BREAKABLE_CUDAGRAPH=0"
EAGER = (f"{MODE}NONE", "expect.graphs_captured=null")
MUTATION = "patches=patches/workspace-regrowth.patch"
DSA = "model=mini/glm-dsa"
# vLLM's Triton kernels take the weights, where AITER's would only be stand-ins.
FP8 = (
    "flags.quantization=fp8_per_block",
    "flags.kv-cache-dtype=fp8",
    "env.VLLM_ROCM_USE_AITER_MOE=0",
    "env.VLLM_ROCM_USE_AITER_LINEAR=0",
)
DRAFTS = "flags.speculative-config={method: ngram, num_speculative_tokens: 2}"
COMPILED = "env.VREPRO_TORCH_COMPILE=1"
MINIATURE = "deepseek-gsm8k"  # for its mini-gpu profile, with the steps below
TORCH_OPS = (*EAGER, "env.VREPRO_OPS=torch")
LLAMA = ("model=mini/llama",)
HERE = Path(__file__).resolve().parent
MUTATIONS = HERE.parent / "tests/e2e/graph_mutations"
# How each must end, here and on a CPU.
GRAPH_MUTATIONS = json.loads((MUTATIONS / "endings.json").read_text())
FIXED_ROUNDING = (
    f"env.PYTHONPATH={HERE / 'worker_extensions'}",
    "flags.worker-extension-cls=fixed_rounding.Extension",
    "env.VLLM_SERVER_DEV_MODE=1",  # for QUEUED
)
BACKENDS = ("bundled", "upstream")
# The extensible KV cache is sized from the card's free memory, which other servers change.
SHARED_CARD = ("flags.kv-cache-memory-bytes=1G", "flags.gpu-memory-utilization=0.05")
# vLLM takes AITER's norms only with graphs, and they round otherwise than those of the eager run.
SAME_NORMS = "env.VLLM_ROCM_USE_AITER_RMSNORM=0"


def alone(name: str, count: int, prompt_tokens: int | list[int]) -> Step:
    requests = {"count": count, "prompt_tokens": prompt_tokens, "output_tokens": 32}
    return Step.model_validate({"name": name, "requests": requests})


# Prompts that fill a piecewise graph exactly, and prompts that it pads.
MORE_STEPS = (alone("fits-128", 4, 128), alone("fits-1024", 4, 1024), alone("padded", 8, [40, 1000]))
MIXED = Step.model_validate(
    {
        "name": "mixed",
        "requests": {"count": 16, "concurrency": 8, "prompt_tokens": [40, 3000], "output_tokens": 32},
    }
)
QUEUED = Step.model_validate(
    {"name": "queued", "script": {"path": str(HERE / "queued_requests.py"), "server": True}}
)


def with_logprobs(step: Step) -> Step:
    return step.model_copy(update={"requests": step.action.model_copy(update={"body": {"logprobs": 0}})})


@dataclass(frozen=True)
class Case:
    label: str
    settings: tuple[str, ...] = ()
    like: str | None = "eager"  # the case whose replies it must give
    scenario: str = PREFILL
    should_end: str = "pass"  # or the kind of failure
    backends: tuple[str, ...] = BACKENDS
    is_exact: bool = False
    steps: tuple[Step, ...] = ()  # in place of the scenario's
    rounds_alike: bool = True  # whether equal shapes must give the tokens of `like`
    is_extensible: bool = False  # it keeps vLLM's default KV cache, and so needs the card to itself

    def exact(self) -> "Case":
        """With fixed rounding and fixed batches, so that no token may differ."""
        like = self.like and f"exact-{self.like}"
        settings = (*self.settings, *FIXED_ROUNDING)
        return replace(self, label=f"exact-{self.label}", settings=settings, like=like, is_exact=True)


MODES = (
    Case("eager", EAGER, like=None),
    Case("full", (f"{MODE}FULL",)),
    Case("piecewise", (f"{MODE}PIECEWISE",)),
    Case("both"),
    # Turning breakable graphs off also turns custom ops off, so these have an eager run of their own.
    Case("eager-unbreakable", (*EAGER, NOT_BREAKABLE), like=None),
    Case("full-unbreakable", (f"{MODE}FULL", NOT_BREAKABLE), like="eager-unbreakable"),
    Case("both-unbreakable", (NOT_BREAKABLE,), like="eager-unbreakable"),
)


def against_torch(name: str, *model: str) -> list[Case]:
    """The Triton attention in graphs, also with drafts and torch.compile, against the eager torch ops."""
    case = Case(name, model, f"{name}-torch", MINIATURE, backends=("bundled",))
    case = replace(case, steps=(*MORE_STEPS, MIXED), rounds_alike=False)
    return [
        replace(case, label=f"{name}-compiled", settings=(*model, COMPILED)),
        replace(case, label=f"{name}-drafts", settings=(*model, DRAFTS)),
        replace(case, label=f"{name}-torch", settings=(*model, *TORCH_OPS), like=None),
        case,
        replace(case, label=f"{name}-extensible", settings=(*model, DRAFTS), is_extensible=True),
    ]


CASES = (
    Case("warmed", ("flags.kernel-config.enable_jit_warmup=true",)),  # the slowest come first
    Case("fp8-eager", (*FP8, *EAGER), like=None, backends=("bundled",)),
    Case("fp8", FP8, like="fp8-eager", backends=("bundled",)),
    *(case.exact() for case in MODES),
    *MODES,
    Case("extensible", is_extensible=True),
    *against_torch("mla"),
    *against_torch("dense", *LLAMA),
    # vLLM cannot compile this model, so it then captures nothing piecewise, which the scenario notices.
    Case("piecewise-unbreakable", (f"{MODE}PIECEWISE", NOT_BREAKABLE), like=None, should_end="expectation"),
    Case("mutation", (MUTATION,), like=None, should_end="gpu_memory_fault", is_extensible=True),
    Case("mutation-eager", (MUTATION, *EAGER)),
    *(
        Case(name, (f"patches={MUTATIONS / name}.patch",), None, MINIATURE, should_end, ("upstream",))
        for name, should_end in GRAPH_MUTATIONS.items()
    ),
    Case("dsa-eager", (DSA, *EAGER), like=None),
    Case("dsa", (DSA,), like="dsa-eager"),
    Case("dsa-drafts-eager", (DSA, DRAFTS, *EAGER), like=None, backends=("bundled",)),
    Case("dsa-drafts", (DSA, DRAFTS), like="dsa-drafts-eager", backends=("bundled",)),
    Case("glm-boot", like=None, scenario="glm-boot"),
    Case("deepseek-gsm8k", like=None, scenario="deepseek-gsm8k"),
)


def run_node(scenario: Scenario, folder: RunFolder) -> Evidence:
    evidence = blank_evidence(scenario)
    evidence.failure = Failure.untestable(ClusterError("the node ended without a result"), None)
    with tempfile.TemporaryDirectory() as scratch:
        order = Path(scratch, ORDER_FILE)
        order.write_text(scenario.model_dump_json(exclude_defaults=True))
        command = [sys.executable, "-m", "vrepro.node", str(order)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
            for frame in filter(None, map(read_frame, node.stdout or ())):
                if frame["type"] == "file":
                    folder.append(frame["name"], frame["data"])
                elif frame["type"] == "evidence":
                    evidence = Evidence.model_validate(frame["evidence"])
    return evidence


def run_case(case: Case, backend: str, settings: list[str], store: Path) -> Result:
    common = [SAME_NORMS] if case.is_extensible else [SAME_NORMS, *SHARED_CARD]
    scenario = load_scenario(case.scenario).resolve(PROFILE, [*common, *case.settings, *settings], backend)
    if case.steps:
        steps = [with_logprobs(step) if step.requests else step for step in case.steps]
        expect = scenario.expect.model_copy(update={"accuracy": None, "ops": {}})
        scenario = scenario.model_copy(update={"steps": steps, "expect": expect})
    elif case.scenario == PREFILL:
        steps = list(map(with_logprobs, [*scenario.steps, *MORE_STEPS])) + [QUEUED] * case.is_exact
        scenario = scenario.model_copy(update={"steps": steps})
    started, folder = time.monotonic(), RunFolder(store, scenario)
    evidence = run_node(scenario, folder)
    result = Result(
        **dict(evidence) | vars(judge(scenario, evidence)),
        id=folder.id,
        scenario=scenario.name,
        profile=PROFILE,
        backend=backend,
        started=folder.started,
        seconds=round(time.monotonic() - started, 2),
        vrepro=__version__,
    )
    folder.finish(result)
    return result


def row_of(case: Case, result: Result, eager: Result | None, store: Path) -> dict[str, object]:
    ended = result.failure.kind if result.failure else "pass"
    groups = None
    if ended == "pass" and eager and not eager.failure:
        groups = likeness(replies_in(store / result.id), replies_in(store / eager.id))
    is_like_eager = not groups or (
        is_alike(groups, exact=case.is_exact) if case.rounds_alike else is_near(groups)
    )
    own_late = [name for name in result.metrics.late_kernels if name.startswith("vrepro_backends.")]
    was_extended = "Extended KV cache to" in (store / result.id / "server.log").read_text(errors="replace")
    says_fixed = any("extensible KV cache" in note for note in result.hardware.unchecked)
    is_sized_right = was_extended == case.is_extensible != says_fixed
    return {
        "name": f"{result.backend}/{case.label}",
        "ended": ended,
        "as_it_should": ended == case.should_end and is_like_eager and is_sized_right and not own_late,
        "like_eager": groups and {group: str(found) for group, found in groups.items()},
        "kv_cache": "extended" if was_extended else "fixed" if says_fixed else None,
        "ops": result.ops,
        "graphs": figures.graphs(result.metrics),
        "late_compiles": figures.late_compiles(result.metrics),
        "own_late_kernels": own_late,
        "accuracy": result.metrics.accuracy,
        "cause": figures.cause(result),
        "run": result.id,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns such as 'bundled/*' or '*/eager'")
    parser.add_argument("--jobs", type=int, default=1, help="servers at once; each needs a core and 6 GiB")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    chosen = [
        (case, backend)
        for case in CASES
        for backend in case.backends
        if any(fnmatchcase(f"{backend}/{case.label}", name) for name in options.names)
    ]
    if not chosen:
        parser.error(f"no such case; there are {', '.join(case.label for case in CASES)}, after a backend")
    if not local_gpus().count:
        parser.error("this machine has no GPU; tests/e2e/test_graphs.py tries the emulated graphs")

    ran = {}
    for is_extensible, jobs in ((False, max(options.jobs, 1)), (True, 1)):
        pairs = [(case, backend) for case, backend in chosen if case.is_extensible == is_extensible]
        with ThreadPoolExecutor(jobs) as pool:
            ended = pool.map(lambda pair: run_case(*pair, options.set, options.results), pairs)
        ran |= {(case.label, backend): result for (case, backend), result in zip(pairs, ended, strict=True)}
    results = list(ran.values())
    rows = [
        row_of(case, ran[case.label, backend], ran.get((case.like, backend)), options.results)
        for case, backend in chosen
    ]
    if options.json:
        print(json.dumps({"hardware": str(results[0].hardware), "rows": rows}, indent=1))
    else:
        print(results[0].hardware)
        for row in rows:
            print(", ".join(f"{key}: {value}" for key, value in row.items() if value is not None))
    return 0 if all(row["as_it_should"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
