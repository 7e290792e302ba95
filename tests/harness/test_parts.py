"""Runs of several servers and nodes, as far as no server is needed."""

import json
import threading

import pytest

from vrepro.builds import Build
from vrepro.cluster.cluster import Cluster
from vrepro.cluster.nodes import Node, Use
from vrepro.cluster.queue import PlacementRequest, Queue
from vrepro.diagnose import make_cause
from vrepro.diagnose.model import Tier
from vrepro.errors import ClusterError, EmulationError, InputError, RunCancelledError, UntestableError
from vrepro.export import client
from vrepro.gpus import Gpus
from vrepro.judge.verdict import judge
from vrepro.node.job.spec import OPEN_LABEL, TeamNode, blank_evidence, require_one_build
from vrepro.node.parts.connectors import require_connector
from vrepro.node.parts.evidence import OF_A_STEP, as_part, joined, located, precedence
from vrepro.node.parts.front import PromptCounts, transferred_share
from vrepro.node.server.container import _rdma_options
from vrepro.records import Failure, Result
from vrepro.scenario import parse_scenario
from vrepro.scenario.parts import layout_problems, needs_by_job, parts_of
from vrepro.scenario.schema import Needs
from vrepro.scenario.wiring import Place, Wiring
from vrepro.search.minimize.space import Space
from vrepro.steps import Step

PAIR = {"prefill": {"role": "prefill"}, "decode": {"role": "decode"}}
SPLIT = {"servers": PAIR, "transfer": {"connector": "nixl"}}
WIDE_DECODE = {"role": "decode", "needs": {"nodes": 2}, "flags": {"data-parallel-size": 16}}
THREE_NODES = SPLIT | {"needs": {"gpus": 8}, "servers": PAIR | {"decode": WIDE_DECODE}}


def scenario(keys, *profile):
    return parse_scenario(json.dumps({"name": "x", "model": "org/m", **keys})).resolve(*profile)


@pytest.mark.parametrize(
    ("keys", "gpus_by_job"),
    [
        (SPLIT, [0]),
        (SPLIT | {"needs": {"gpus": 4}}, [8]),
        (SPLIT | {"needs": {"gpus": 8}}, [8, 8]),
        (SPLIT | {"needs": {"gpus": 1, "nodes": 2}}, [1, 1]),
        (
            SPLIT | {"needs": {"gpus": 4}, "servers": PAIR | {"decode": {"role": "decode", "replicas": 2}}},
            [8, 4],
        ),
        (SPLIT | {"servers": PAIR | {"decode": {"role": "decode", "needs": {"nodes": 1}}}}, [0, 0]),
        (THREE_NODES, [8, 8, 8]),
    ],
)
def test_servers_share_a_node_as_far_as_its_gpus_go(keys, gpus_by_job):
    assert [needs.gpus for needs in needs_by_job(scenario(keys))] == gpus_by_job
    assert [(needs.gpus, needs.nodes) for needs in needs_by_job(scenario(keys, "dry"))] == [(0, 1)]


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"servers": PAIR}, "add 'transfer"),
        (SPLIT | {"servers": {"decode": {"role": "decode"}}}, "both 'role: prefill' and"),
        (SPLIT | {"flags": {"port": 8000}}, "prefill and decode both ask for port 8000; leave"),
        (SPLIT | {"flags": {"kv-transfer-config": "{}"}}, "and so --kv-transfer-config; remove"),
        (SPLIT | {"transfer": {"connector": "moriio", "options": {"proxy_ip": "a"}}}, "options.proxy_ip"),
        (SPLIT | {"transfer": {"connector": "nixel"}}, "did you mean 'nixl'"),
        (SPLIT | {"steps": [{"requests": {}, "to": "decoder"}]}, "'decoder', which is no server"),
        (SPLIT | {"servers": PAIR | {"decode": {"role": "decode", "flag": {}}}}, "did you mean 'flags'"),
        ({"needs": {"nodes": 2}, "flags": {"tensor-parallel-size": 3}}, "3 ranks do not spread evenly"),
        ({"expect": {"transferred_share": {"min": 1}}}, "needs 'servers' and 'transfer'"),
    ],
)
def test_a_wrong_layout_is_refused_with_its_fix(keys, says):
    with pytest.raises(InputError, match=says):
        scenario(keys)


def wired(keys):
    parts = parts_of(whole := scenario(keys))
    wiring = Wiring(whole, parts, [Place(f"10.0.0.{part.job}", 100 * part.job) for part in parts])
    return wiring, [wiring.flags(part, part.scenario.flags) for part in parts]


def test_a_server_on_two_nodes_is_headless_on_the_second_and_the_router_knows_only_the_first():
    wiring, (prefill, head, second) = wired(THREE_NODES)
    assert [flags["kv-transfer-config"]["kv_role"][3:] for flags in (prefill, head)] == [
        "producer",
        "consumer",
    ]
    assert (head["master-addr"], head["master-port"]) == (second["master-addr"], second["master-port"])
    assert (head["node-rank"], second["node-rank"], "headless" in head, second["headless"]) == (
        0,
        1,
        False,
        True,
    )
    assert wiring.router_arguments()[-4:] == [
        "--prefill",
        "http://10.0.0.0:0",
        "--decode",
        "http://10.0.0.1:100",
    ]


def test_local_ranks_that_are_spelled_out_keep_that_form():
    sizes = {"data-parallel-size": 16, "data-parallel-size-local": 8}
    wiring, (head, second) = wired({"needs": {"nodes": 2}, "flags": sizes})
    assert "nnodes" not in head and "data-parallel-start-rank" not in head
    assert (second["data-parallel-start-rank"], second["data-parallel-address"]) == (8, "10.0.0.0")
    assert wiring.host(wiring.parts[0]) == "127.0.0.1"


def node(name, model="MI355X", *, is_open=True, used=0):
    labels = {OPEN_LABEL: "true"} if is_open else {}
    return Node(name, name, Gpus(8, name=model), 8, {"theirs": Use(used)}, labels=labels)


def test_nodes_are_granted_together_and_only_alike_ones_that_their_owner_opened():
    nodes = [node("a", "MI350X"), node("b"), node("c", is_open=False), node("d"), node("e")]
    queue, request, cancel = (
        Queue(lambda: nodes, lambda _: False),
        PlacementRequest(Needs(gpus=8, nodes=2)),
        threading.Event(),
    )
    with queue.place("first", request, print, cancel) as granted:
        assert [one.name for one in granted] == ["b", "d"]
        with pytest.raises(RunCancelledError), queue.place("second", request, lambda _: cancel.set(), cancel):
            pass
        with queue.place("small", PlacementRequest(Needs(gpus=8), ["e"]), print, threading.Event()) as [free]:
            assert free.name == "e"


@pytest.mark.parametrize(
    ("nodes", "says"),
    [
        ([node("a")], "the cluster has 1; add nodes"),
        ([node("a"), node("b", is_open=False)], f"{OPEN_LABEL}=true"),
    ],
)
def test_too_few_nodes(nodes, says, monkeypatch):
    monkeypatch.setattr(Cluster, "workers", lambda _: nodes)
    assert says in Cluster("http://head:8265").lacks(Needs(gpus=8, nodes=2))
    assert "this is one machine" in Cluster().lacks(Needs(nodes=2))


def test_builds_that_differ_are_refused():
    require_one_build({"a": ("1", "0.36.0"), "b": ("1", "0.36.0")})
    with pytest.raises(UntestableError, match=r"(?s)differs between the nodes; make.*b has 0.35.0"):
        require_one_build({"a": ("1", "0.36.0"), "b": ("2", "0.35.0")})


def test_a_connector_that_the_build_lacks_or_the_node_may_not_open(tmp_path):
    factory = tmp_path / "distributed/kv_transfer/kv_connector/factory.py"
    factory.parent.mkdir(parents=True)
    factory.write_text('register("NixlConnector"); register("MooncakeConnector")')

    def require(connector, *, is_open=False, is_described=False):
        whole, build = (
            scenario(SPLIT | {"transfer": {"connector": connector}}),
            Build("old", "1", tmp_path, tmp_path),
        )
        require_connector(whole, build, TeamNode(name="n", is_open=is_open), is_described=is_described)

    require("nixl")
    require("mooncake", is_open=True)
    with pytest.raises(
        UntestableError, match="has no MoRIIOConnector; use a newer build, or 'connector: nixl'"
    ):
        require("moriio")
    with pytest.raises(UntestableError, match="listens on every address of n"):
        require("mooncake")
    with pytest.raises(EmulationError, match="cannot run Mooncake"):
        require("mooncake", is_described=True)


def test_containers_get_the_rdma_devices_only_for_several_servers_or_nodes(tmp_path):
    (tmp_path / "infiniband").mkdir()
    (tmp_path / "infiniband/uverbs0").touch()
    assert _rdma_options(scenario({}), tmp_path) == []
    expected = [f"--device={tmp_path}/infiniband/uverbs0", "--cap-add=IPC_LOCK", "--ulimit=memlock=-1:-1"]
    assert _rdma_options(scenario(SPLIT), tmp_path) == expected


def first_cause(*findings, node="n"):
    """Each finding is a failure, its tier and its order, or None. They are the prefill's and the decode's."""
    whole, found = scenario(SPLIT), []
    for part, finding in zip(parts_of(whole), findings, strict=True):
        evidence = blank_evidence(whole)
        if finding:
            evidence.failure = located(finding[0], part, node)
            evidence.failure.precedence = precedence(*finding)
        found.append(as_part(evidence, whole, part, node, "log"))
    return joined(found).failure


def test_the_lowest_tier_wins_over_all_logs_and_time_only_breaks_a_tie():
    crash = Failure.of(make_cause("python_exception", "KeyError"), "step")
    assert first_cause((crash, Tier.ROOT, 1), (crash, Tier.VICTIM, 0)).title == "KeyError [prefill on n]"
    assert first_cause((crash, OF_A_STEP, 0), (crash, Tier.ECHO, 1)).server == "decode"
    assert first_cause((crash, Tier.ROOT, 1), (crash, Tier.ROOT, 0)).server == "decode"
    for error in (ClusterError("a link"), EmulationError("a gap")):
        ours = Failure.untestable(error, "step")
        assert first_cause((crash, Tier.ROOT, 0), (ours, OF_A_STEP, 1)).kind == "environment"


def test_a_signature_holds_the_role_and_not_the_node():
    finding = (crash := Failure.of(make_cause("python_exception", "KeyError"), "step")), Tier.ROOT, 0
    in_prefill, in_decode = first_cause(finding, None), first_cause(None, finding)
    assert in_prefill.signature == first_cause(finding, None, node="other").signature
    assert not in_prefill.is_same(in_decode) and in_decode.is_same(crash)


@pytest.mark.parametrize(
    ("body", "counts", "recomputed", "share"),
    [
        ({}, PromptCounts(62, 2, 2, 8), 0, 1.0),  # all but each prompt's last token
        ({}, PromptCounts(0, 64, 2, 8), 0, 0.0),
        ({}, PromptCounts(64, 0, 2, 8), 16, 0.75),
        ({}, PromptCounts(0, 2, 2, 8), 0, None),
        ({"prompt_logprobs": 1}, PromptCounts(0, 64, 2, 8), 0, None),
    ],
)
def test_the_transferred_share(body, counts, recomputed, share):
    assert transferred_share(Step(requests={"body": body}), counts, recomputed) == share


@pytest.mark.parametrize(("share", "verdict"), [(1, "pass"), (0.5, "fail"), (None, "untestable")])
def test_a_transfer_must_be_proved_by_default(share, verdict):
    evidence = blank_evidence(whole := scenario(SPLIT))
    evidence.metrics.transferred_share = share
    assert judge(whole, evidence).verdict == verdict


def test_a_result_of_one_server_has_none_of_these_fields():
    evidence = blank_evidence(scenario({}))
    evidence.failure = Failure.of(make_cause("stall", "stuck"), "step")
    assert not {"servers", "transferred_share", "precedence", "server"} & set(
        evidence.model_dump_json().split('"')
    )


def test_minimize_shrinks_each_server_and_keeps_its_nodes_even():
    whole = scenario(THREE_NODES | {"transfer": {"connector": "nixl", "options": {"num_threads": 2}}})
    space = Space(whole, Result.model_construct(failure=None, checks=[], by_version=[]))
    names = {axis.name for axis in space.axes}
    assert {"servers.decode.flags.data-parallel-size", "transfer.options.num_threads"} <= names
    least = space.scenario_at(
        tuple(axis.least if axis.is_number else axis.name[:5] == "steps" for axis in space.axes)
    )
    assert (least.servers["decode"].flags, least.transfer.options) == ({}, {})
    assert (least.servers["decode"].needs.nodes, list(layout_problems(least))) == (1, [])


def test_a_prompts_logprobs_are_never_asked_of_a_decode_server():
    wiring, _ = wired(THREE_NODES)
    assert wiring.target(Step(logprobs={})).role == "prefill"


def test_an_exported_script_measures_the_transfer(tmp_path, capsys):
    counter = 'vllm:prompt_tokens_by_source_total{{source="{}"}} {}\n'
    metrics = counter.format("external_kv_transfer", 30.0) + counter.format("local_compute", 12.0)
    (tmp_path / "metrics").write_text(metrics + "vllm:request_success_total{} 2.0\n")
    with pytest.raises(SystemExit):
        client.transferred("[0, 0, 0]", '{"min": 0.9}', tmp_path.as_uri())
    assert "transferred_share is 0.75" in capsys.readouterr().out
