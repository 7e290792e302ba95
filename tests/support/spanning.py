"""Runs of real vLLM on two of the lab's nodes, and the faults that can befall them."""

import contextlib
import json

import psutil

from tests.support.command import Started, wait_until

LEASE_SECONDS = 20
NODES = (1, 2)  # Both declare an MI355X, and neither is Ray's head.
_SMALL = {"max-num-batched-tokens": 512, "max-num-seqs": 4, "max-model-len": 512}
SET_UPS = {
    "dp2": {"nodes": 2, "flags": {"data-parallel-size": 2, "enable-expert-parallel": True}},
    "tp2": {"nodes": 2, "flags": {"tensor-parallel-size": 2}},
    # Each server takes a whole node.
    "prefill-decode": {
        "servers": {"prefill": {"role": "prefill"}, "decode": {"role": "decode"}},
        "transfer": {"connector": "nixl"},
    },
}


def start(lab, name, set_up, steps, **more):
    keys = dict(SET_UPS[set_up])
    needs = {"gpus": 8, "nodes": keys.pop("nodes", 1), "accelerator": "MI355X"}
    scenario = {"name": name, "model": "mini/deepseek", "describe": "MI355X", "needs": needs, "steps": steps}
    scenario["env"] = {"VLLM_ROCM_USE_AITER": 1}
    file = lab.client_folder / f"{name}.yaml"
    file.write_text(json.dumps(scenario | keys | {"flags": _SMALL | keys.get("flags", {})} | more))
    return Started([file], lab.client_folder / name, **lab.variables, VREPRO_LEASE_SECONDS=str(LEASE_SECONDS))


def kill_server(lab, node):
    """All of vLLM's processes there at once, so that none lives to say what happened."""
    found = []
    for process in lab.strays(node):
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if words[1:3] == ["-m", "vllm.entrypoints.cli.main"] or "".join(words[:1]).startswith("VLLM::"):
                found.append(process)
    assert found
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in found:
            with contextlib.suppress(psutil.Error):
                act(process)


def under_load(lab, name, set_up, fault):
    """The run, once `fault` has struck it while it served."""
    steps = [{"name": "first", "requests": {"count": 2, "concurrency": 2, "output_tokens": 4}}]
    steps += [{"name": "load", "requests": {"count": 100_000, "concurrency": 2, "output_tokens": 4}}]
    started = start(lab, name, set_up, steps)
    try:
        started.wait_for('"load"', "requests.jsonl")
        fault()
        return started.finish()
    finally:
        started.process.kill()


def left_behind(lab):
    """Once the lease is over: processes, and the runs' temporary folders."""

    def found():
        names = [f"node-{node}: {one.name()}" for node in NODES for one in lab.strays(node)]
        return names + [str(path) for node in NODES for path in lab.home(node).glob("vrepro-*")]

    with contextlib.suppress(AssertionError):
        wait_until(lambda: not found(), LEASE_SECONDS + 15)
    return found()
