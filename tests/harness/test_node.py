import asyncio
import io
import json
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import psutil
import pytest

from tests.support.command import still_alive, wait_until
from vrepro.builds import Build
from vrepro.builds.cache import Cache
from vrepro.errors import UntestableError
from vrepro.export.setup import wrappers
from vrepro.gpus import Gpus, amd_gpu_properties
from vrepro.node.health import hardware
from vrepro.node.job.channel import Channel, read_frame
from vrepro.node.job.spec import blank_evidence
from vrepro.node.job.step_context import NodeStepContext
from vrepro.node.server.events import apply_events
from vrepro.node.server.launch import plan_launch, verify_build
from vrepro.node.server.log import Log
from vrepro.process.ports import free_ports
from vrepro.process.tree import ProcessTree
from vrepro.records import BuildRecord, Result
from vrepro.scenario import parse_scenario
from vrepro.steps.requests import Requests
from vrepro.steps.traffic import request_bodies

pytestmark = pytest.mark.slow

# Its parent exits; it leaves the session, and ignores SIGTERM.
ORPHAN = """
import os, signal, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)
"""


def scenario_of(keys=""):
    return parse_scenario("{name: a, model: m, " + keys + "}").resolve()


def test_stopping_a_tree_ends_its_orphans():
    output = bytearray()
    tree = ProcessTree([sys.executable, "-c", ORPHAN], output.extend)
    assert tree.wait(30) == 0
    orphan = psutil.Process(int(wait_until(lambda: output, 30)))
    assert orphan in tree.processes()
    tree.stop(grace=0.1)
    assert not still_alive([orphan])


def test_a_tree_ends_when_its_owner_is_killed():
    owner = "import os, sys, time; from vrepro.process.tree import ProcessTree\n"
    owner += f"tree = ProcessTree([sys.executable, '-c', {ORPHAN!r}], lambda data: os.write(1, data))\n"
    owner += "time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", owner], stdout=subprocess.PIPE) as process:
        orphan = psutil.Process(int(process.stdout.readline()))
        process.kill()
    wait_until(lambda: not still_alive([orphan]), 20)


def test_a_command_that_kills_its_own_group_leaves_no_orphan():
    output, code = bytearray(), f"{ORPHAN}time.sleep(0.5)\nos.killpg(0, signal.SIGKILL)"
    with ProcessTree([sys.executable, "-c", code], output.extend) as tree:
        orphan = psutil.Process(int(wait_until(lambda: output, 30)))
        assert tree.wait(30) == -9
    assert not still_alive([orphan])
    with ProcessTree([sys.executable, "-c", "import os; os.setsid()"], output.extend) as tree:
        assert tree.wait(30) == 0


def test_traffic_is_seeded_and_exact():
    step = Requests(
        count=30, prompt_tokens=[50, 60], output_tokens="1-3", shared_prefix_tokens=40
    ).model_dump()
    first, again, other = (list(request_bodies(step, name)) for name in ("a", "a", "b"))
    assert first == again != other
    assert {len(body["prompt"]) for body in first} <= set(range(50, 61))
    assert {body["max_tokens"] for body in first} == {1, 2, 3}
    assert len({tuple(body["prompt"][:40]) for body in first + other}) == 1
    assert len({tuple(body["prompt"][40:50]) for body in first + other}) == 60


def stored(feed, secrets=(), **options):
    output = io.BytesIO()
    channel = Channel(output, secrets)
    log = Log("server.log", channel, **options)
    for chunk in feed:
        log.feed(chunk)
    log.close()
    channel.finish({})
    frames = filter(None, map(read_frame, output.getvalue().decode().splitlines()))
    return b"".join(frame["data"] for frame in frames if frame["type"] == "file")


def test_a_long_log_keeps_its_head_and_its_tail():
    lines = stored((b"line %d\n" % number for number in range(1000)), kept_at_each_end=100).splitlines()
    assert (lines[0], lines[-1]) == (b"line 0", b"line 999")
    assert len(lines) < 40
    assert sum(b"left out" in line for line in lines) == 1


def test_a_secret_split_between_reads_is_not_stored():
    assert stored([b"using opens", b"esame \xff\nend"], ["opensesame"]) == b"using [redacted] \xff\nend"


def test_a_missing_stand_in_makes_even_a_pass_untestable(tmp_path):
    events = [
        {"event": "op", "op": "mla", "implementation": "vllm"},
        {"event": "untestable", "reason": "no aiter.x"},
    ]
    (tmp_path / "events").write_text("".join(json.dumps(event) + "\n" for event in events))
    evidence = blank_evidence(scenario_of())
    apply_events(tmp_path / "events", evidence)
    assert (evidence.failure.kind, evidence.failure.title) == ("environment", "no aiter.x")
    assert evidence.failure.origin == "emulation"
    assert evidence.ops == {"mla": ["vllm"]}


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path / "cache"))

    def launch(keys):
        scenario, tree = scenario_of(keys), tmp_path / "tree"
        build = Build("x", "x", type(tmp_path)(sys.executable), tree / "vllm", tree)
        with Cache() as cache:
            return plan_launch(scenario, build, hardware.allocate_gpus(scenario), cache, tmp_path)

    return launch


def test_a_real_amd_gpu_gets_sorted_ids_and_no_stand_in(launch, monkeypatch):
    monkeypatch.setattr(hardware, "visible_gpus", lambda: (Gpus(3, "amd", "MI355X"), ["10", "2", "7"]))
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "10,2,7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "10,2,7")
    env = launch("needs: {gpus: 3}, describe: MI355X, env: {HIP_VISIBLE_DEVICES: 0}").env
    assert env["HIP_VISIBLE_DEVICES"] == "2,7,10"
    assert not {"CUDA_VISIBLE_DEVICES", "VREPRO_EMULATION"} & env.keys()
    assert "emulation/site" not in env["PYTHONPATH"]


def test_declared_gpus_that_are_not_there_make_a_run_untestable(launch, monkeypatch):
    monkeypatch.setattr(hardware, "visible_gpus", lambda: (Gpus(), []))
    with pytest.raises(UntestableError, match="finds no GPU"):
        launch("needs: {gpus: 8}, describe: MI355X")


@pytest.mark.parametrize("name", ["http_proxy", "HTTP_PROXY"])
def test_a_script_reaches_the_server_past_a_proxy(name, launch, monkeypatch):
    monkeypatch.setenv(name, f"http://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("no_proxy", "example.invalid")
    env = launch("").env
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        script = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{server.server_port}').read()"
        subprocess.run([sys.executable, "-c", script], env=env, check=True)
    assert "example.invalid" in env["no_proxy"]


@pytest.mark.parametrize(("scope", "step_limit"), [(0, "86400"), (3, None)])
def test_vllms_limits_are_lifted_where_we_can_see_a_stall(scope, step_limit, launch, tmp_path, monkeypatch):
    (tmp_path / "scope").write_text(f"{scope}\n")
    monkeypatch.setattr("vrepro.node.server.stacks._PTRACE_SCOPE", tmp_path / "scope")
    env = launch("env: {VLLM_ENGINE_READY_TIMEOUT_S: 5}").env
    assert env["VLLM_ENGINE_READY_TIMEOUT_S"] == "5"
    assert env.get("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS") == step_limit


def test_a_generator_finds_its_sibling_but_no_stray_vllm_is_imported(launch, tmp_path):
    """AITER starts its code generators by `os.system`, and vLLM its model inspection with `-m`."""
    files = {
        "tree/vllm/__init__.py": "",
        "probe/vllm/__init__.py": "raise SystemExit('the stray one')",
        "probe/gen/sibling.py": "",
        "probe/gen/generate.py": "import sibling",
        "probe/probe.py": "import subprocess as s, sys, vllm\n"
        "s.check_call([sys.executable, 'gen/generate.py'])\n"
        "s.check_call([sys.executable, '-c', 'import vllm'])",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    scenario = parse_scenario(
        f"{{name: s, steps: [{{name: a, script: {tmp_path}/probe/probe.py}}]}}"
    ).resolve()
    context = NodeStepContext("a", scenario, launch(""), Channel(io.BytesIO()), None, {}, "3.11.0")
    asyncio.run(scenario.steps[0].action.run(context))
    assert context.metrics.exit_code == 0


def test_a_list_of_plugins_still_lets_ours_load(launch):
    env = launch("backend: bundled, describe: MI355X, env: {VLLM_PLUGINS: theirs}").env
    assert set(env["VLLM_PLUGINS"].split(",")) == {"theirs", "vrepro_bundled", "vrepro_described"}
    result = Result.model_construct(backend="bundled", build=BuildRecord(spec="x"), env=env)
    assert f"export VLLM_PLUGINS={env['VLLM_PLUGINS']}" in "\n".join(wrappers(result, scenario_of()))


def test_another_vllm_than_the_one_asked_for_is_refused(launch, tmp_path):
    (tmp_path / "other/vllm").mkdir(parents=True)
    (tmp_path / "other/vllm/__init__.py").touch()
    with pytest.raises(UntestableError, match=r"imports .*other/vllm"):
        verify_build(launch(f"env: {{PYTHONPATH: {tmp_path / 'other'}}}"))


def test_the_drivers_gpus_are_read_without_its_cpus(tmp_path):
    for node, text in {
        "0": "simd_count 0\n",
        "10": "simd_count 1024\ndevice_id 2\n",
        "2": "simd_count 1024\ndevice_id 1\n",
    }.items():
        (tmp_path / node).mkdir()
        (tmp_path / node / "properties").write_text(text)
    assert [card["device_id"] for card in amd_gpu_properties(tmp_path)] == [1, 2]
