"""vLLM's own backend on the described GPU, in a process of its own: a worker changes torch for good."""

import json
import os
import subprocess
import sys

import pytest

from tests.backends.paths import MINIATURES

ASK_TWICE = """
import json, sys, types
from vllm import LLM, SamplingParams
engine = LLM(sys.argv[1], max_num_batched_tokens=384, **json.loads(sys.argv[2]))
prompt = {"prompt_token_ids": [100 + position * position % 151 for position in range(600)]}
answers = [engine.generate(prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=0))[0] for _ in "12"]
ours = lambda value: type(value) is types.FunctionType and "vrepro_backends" in value.__code__.co_filename
def changed(_):
    for module in [sys.modules[name] for name in sys.modules if name.startswith(("vllm", "torch", "triton"))]:
        classes = [one for one in vars(module).values() if type(one) is type and "vrepro" not in repr(one)]
        members = (pair for owner in (module, *classes) for pair in vars(owner).items())
        yield from ([name, one.__name__] for name, one in members if ours(one))
print("RESULT", json.dumps({
    "changed": engine.collective_rpc(lambda worker: list(changed(worker)))[0],
    "cached": [answer.num_cached_tokens for answer in answers],
    "logprobs": [answer.outputs[0].cumulative_logprob for answer in answers],
    "custom_ops": engine.llm_engine.vllm_config.compilation_config.custom_ops,
    "breakable": engine.llm_engine.vllm_config.compilation_config.use_breakable_cudagraph,
}))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("glm", {}),
        pytest.param("glm-dsa", {"tensor_parallel_size": 2}, marks=pytest.mark.extended),
        pytest.param("glm-dsa", {"kv_cache_dtype": "fp8"}, marks=pytest.mark.extended),
    ],
)
def test_a_cached_prefix_gives_the_answer_of_a_chunked_prefill(tmp_path, model, options):
    environment = os.environ | {"VREPRO_BACKEND": "upstream", "VREPRO_EVENTS": str(tmp_path / "events")}
    environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # to send a function to the worker
    environment["VLLM_PLUGINS"] = "vrepro_described"
    generate = [sys.executable, "-m", "vrepro_backends.miniature", MINIATURES / model, tmp_path]
    subprocess.run(generate, check=True)
    ask = [sys.executable, "-c", ASK_TWICE, tmp_path, json.dumps(options)]
    done = subprocess.run(ask, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]

    result = json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])
    assert result["cached"][0] == 0 and result["cached"][1] >= 256
    assert result["logprobs"][1] == pytest.approx(result["logprobs"][0], abs=0.05)
    # Eager mode's custom ops would hide dispatch bugs. vLLM itself takes them with breakable graphs.
    assert ("all" if result["breakable"] else "none") in result["custom_ops"]
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    assert {event.get("op") for event in events} >= {"sparse_mla", "indexer", "moe_routing", "experts"}
    assert any("Graphs were emulated" in event.get("what", "") for event in events)
    listed = {event["name"].rpartition(".")[2] for event in events if event["event"] == "patched"}
    assert len(result["changed"]) > 10
    # vLLM keeps some of torch's functions under other names.
    unlisted = {name for name, own_name in result["changed"] if not listed & {name, own_name}}
    # These are of stand-in modules, and of the sharing of bytecode, which changes no behaviour.
    unlisted = {
        name for name in unlisted if not name.startswith(("amdsmi_", "__getattr__", "source_to_code"))
    }
    assert unlisted == {"flash_attn_varlen_func"}, "every change must be on the list"
    assert all(event["reason"] for event in events if event["event"] == "patched")
