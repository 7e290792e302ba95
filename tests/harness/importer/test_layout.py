"""Pastes and recipes with several servers or nodes."""

import json

import pytest

from tests.support.small_build import RECIPE, small_known
from vrepro.importer import Choices, import_paste
from vrepro.importer.miniature import with_mini_profile
from vrepro.importer.recipe import Recipe
from vrepro.importer.recipe_scenarios import recipe_document
from vrepro.scenario import dump_yaml, parse_scenario
from vrepro.scenario.parts import total_needs
from vrepro.search.triage.guard import guarded_scenario


def config(connector, role, **extra):
    fields = {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra}
    return f"--kv-transfer-config '{json.dumps(fields)}'"


def imported(text, **choices):
    return import_paste(text.encode(), Choices(**choices))


def needs_of(document, profile="full"):
    needs = total_needs(parse_scenario(dump_yaml(document)).resolve(profile))
    return needs.nodes, needs.gpus


MORIIO = f"""\
export VLLM_ROCM_USE_AITER=1
HIP_VISIBLE_DEVICES=0,1,2,3 vllm serve org/m -tp 4 --port 20005 --enforce-eager \\
  {config("MoRIIOConnector", "kv_producer", proxy_ip="10.0.0.5", http_port=20005, read_mode=True)}
HIP_VISIBLE_DEVICES=4,5 vllm serve org/m -tp 2 --port 40005 --host $MY_ADDRESS \\
  {config("MoRIIOConnector", "kv_consumer", proxy_ip="10.0.0.5", http_port=40005, read_mode=True)}
vllm-router --vllm-pd-disaggregation --kv-connector moriio --vllm-discovery-address 0.0.0.0:36367 \\
  --policy consistent_hash
"""


def test_prefill_decode_and_router_commands_fold_and_lose_their_addresses():
    scenario = imported(MORIIO).scenario
    assert scenario["env"] == {"VLLM_ROCM_USE_AITER": "1"} and "flags" not in scenario
    prefill = {"tensor-parallel-size": "4", "enforce-eager": True}
    assert scenario["servers"] == {
        "prefill": {"role": "prefill", "needs": {"gpus": 4}, "flags": prefill},
        "decode": {"role": "decode", "needs": {"gpus": 2}, "flags": {"tensor-parallel-size": "2"}},
    }
    router = {"policy": "consistent_hash"}
    assert scenario["transfer"] == {"connector": "moriio", "options": {"read_mode": True}, "router": router}
    assert needs_of(scenario) == (1, 6)
    assert needs_of(with_mini_profile(scenario, "auto"), "mini") == (1, 0)


@pytest.mark.parametrize(
    ("above", "router"),
    [
        (("", ""), "vllm-router --prefill http://a:8200 --decode http://a:8100"),
        (("", ""), "python toy_proxy_server.py --prefiller-ports 8200 --decoder-ports 8100"),
        (("# the decoder", "# the prefiller"), ""),
    ],
)
def test_the_router_or_a_comment_gives_the_role_of_a_server_that_can_be_both(above, router):
    both = config("NixlConnector", "kv_both")
    commands = [
        f"vllm serve org/m --port 8100 --seed 1 {both}",
        f"vllm serve org/m --port 8200 --seed 2 {both}",
    ]
    servers = imported("\n".join([above[0], commands[0], above[1], commands[1], router])).scenario["servers"]
    assert (servers["decode"]["flags"], servers["prefill"]["flags"]) == ({"seed": "1"}, {"seed": "2"})


def test_equal_servers_on_other_ports_are_replicas_and_a_missing_role_gets_a_twin():
    decode = f"vllm serve org/m {config('NixlConnector', 'kv_consumer')} --port"
    found = imported(f"{decode} 1\n{decode} 2\n{decode} 2")
    assert [server.get("replicas") for server in found.scenario["servers"].values()] == [None, 2]
    assert any("starts no prefill server" in note for note in found.notes)


def test_neither_a_sentence_nor_a_variant_on_the_same_port_adds_to_the_servers():
    variant = "vllm serve org/m --port 40005 --host $MY_ADDRESS --seed 3 " + config(
        "MoRIIOConnector", "kv_consumer"
    )
    text = f"```\n{MORIIO}HIP_VISIBLE_DEVICES=4,5 {variant}\n```\nIt runs with `--master-port 29500`."
    found = imported(text)
    assert found.scenario == imported(MORIIO).scenario
    assert any("has its role and its port" in note for note in found.notes)


def test_a_picked_server_stays_alone():
    scenario = imported(MORIIO, pick=1).scenario
    assert "servers" not in scenario and "kv-transfer-config" in scenario["flags"]


WIDE = "vllm serve org/m -dp 16 -dpl 8 -ep --data-parallel-address $HEAD --data-parallel-rpc-port 13345"


@pytest.mark.parametrize(
    ("text", "needs", "flags"),
    [
        ("vllm serve org/m -tp 8 -pp 2 --distributed-executor-backend ray", (2, 8), ["tensor", "pipeline"]),
        (
            "GLOO_SOCKET_IFNAME=ens1 vllm serve org/m -tp 4 --nnodes 2 --node-rank 0 --master-addr 10.0.0.1\n"
            "vllm serve org/m -tp 4 --nnodes 2 --node-rank 1 --master-addr 10.0.0.1 --headless",
            (2, 2),
            ["tensor"],
        ),
        (f"{WIDE}\n{WIDE} --data-parallel-start-rank 8 --headless", (2, 8), ["data", "data", "enable"]),
    ],
)
def test_the_commands_of_several_nodes_fold_into_one_server(text, needs, flags):
    scenario = imported(text).scenario
    assert needs_of(scenario) == needs and "env" not in scenario
    assert [name.partition("-")[0] for name in scenario["flags"]] == flags
    assert needs_of(with_mini_profile(scenario, "auto"), "mini") == (1, 0)


def test_the_guard_holds_for_each_server_and_for_the_transfer(tmp_path):
    consumer = config("NixlConnector", "kv_consumer", num_threads=4, plugin="evil.module", log_dir=1)
    text = f"vllm serve org/m {config('NixlConnector', 'kv_producer')}\n"
    text += f"LD_PRELOAD=x.so vllm serve org/m --worker-cls evil.Worker --seed 1 {consumer}"
    kept, guarded = guarded_scenario(imported(text).scenario, small_known(tmp_path).vocabulary)
    assert kept["servers"]["decode"] == {"role": "decode", "needs": {"gpus": 1}, "flags": {"seed": "1"}}
    assert kept["transfer"] == {"connector": "nixl", "options": {"num_threads": 4}}
    assert {"LD_PRELOAD", "--worker-cls", "transfer.options.plugin"} <= set(guarded.withheld)


POOLS = """\
  pd_cluster:
    env: {VLLM_KV_CACHE_LAYOUT: HND}
    prefill: {tp: 4, vllm_args: ["--enforce-eager"]}
    decode: {nodes: {default: 2, gb300: 1}, parallelism: dep}
"""


def test_a_recipes_strategies_for_several_nodes():
    recipe = Recipe.parse(RECIPE.replace("multi_node_tp]", "multi_node_tp, pd_cluster]") + POOLS, "recipe")
    assert needs_of(recipe_document(recipe)) == (1, 8)
    wide = recipe_document(recipe, None, ["multi_node_tp"])
    assert (needs_of(wide), wide["flags"]["tensor-parallel-size"]) == ((2, 8), "16")
    split = recipe_document(recipe, None, ["pd_cluster"])
    assert (needs_of(split), needs_of(split, "mini"), needs_of(split, "dry")) == ((3, 8), (1, 0), (1, 0))
    assert split["env"]["VLLM_KV_CACHE_LAYOUT"] == "HND"
    assert split["servers"]["prefill"]["flags"] == {"tensor-parallel-size": "4", "enforce-eager": True}
    assert split["servers"]["decode"]["flags"] == {"enable-expert-parallel": True, "data-parallel-size": "16"}
