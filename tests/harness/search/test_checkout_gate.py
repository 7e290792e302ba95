"""`vrepro gate` on a toy vLLM, whose code is really executed and traced in place of a server."""

import json
import sys
import threading
from textwrap import dedent
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from tests.support.bench import Bench
from tests.support.command import vrepro
from tests.support.repositories import commit
from tests.support.site import Page
from vrepro.builds.cache import Cache
from vrepro.builds.repositories import file_at
from vrepro.diagnose import make_cause
from vrepro.errors import InputError
from vrepro.node.job.executed import LINES_FILE
from vrepro.process.tools import git
from vrepro.records import Failure
from vrepro.report.gate import gate_annotations, gate_markdown
from vrepro.report.junit import junit_xml
from vrepro.report.site.pages import write_site
from vrepro.search.driver import Watcher
from vrepro.search.gate.checkout import Checkout
from vrepro.search.gate.run import Diff, Gate
from vrepro.search.sweep.night import SweepPolicy

OPS = "vllm/rocm_ops.py"
FILES = {
    "vllm/__init__.py": "",
    "vllm/envs.py": "VLLM_ROCM_USE_AITER: bool = False\nVLLM_ROCM_FUSE: bool = False\n",
    "vllm/platforms/xpu.py": "def name():\n    return 'xpu'\n",
    "vllm/flashinfer_utils.py": "FOUND = False\n",
    "vllm/layers.py": dedent("""\
        import vllm.flashinfer_utils

        def norm(x):
            if current_platform.is_cuda():
                return x + 1
            return x
        """),
    OPS: dedent("""\
        FUSES = envs.VLLM_ROCM_FUSE

        def is_fused():
            return FUSES

        def route_experts(value):
            if is_fused():
                value = value + 0
            if on_gfx942():
                value = value - 0
            if on_gfx1201():
                value = value // 1
            return value * 2

        def only_on_paper(value):
            return value

        def serve(config):
            if config.get("broken"):
                raise ValueError("this model never worked")
            if config.get("num_experts") or config.get("n_routed_experts"):
                return route_experts(1)
            return 2
        """),
    "csrc/rocm/attention.cu": "// a kernel\n",
    "docs/index.md": "Words.\n",
}
CONFIGS = {"dense": {}, "moe": {"num_experts": 8}}


class Toy(Bench):
    """A miniature checks the value, and a dry run does not."""

    def __init__(self, store, root):
        super().__init__(store)
        self.root, self.behaviour, self._one_at_a_time = root, self._serve, threading.Lock()

    def _serve(self, plan, cancel):
        scenario, self._ran = plan.scenario, set()
        commit = scenario.build.partition("@")[2]
        text = file_at(self.root, commit, OPS) if commit else (self.root / OPS).read_text()
        config = CONFIGS.get(scenario.hf_config.rpartition("--")[2]) if scenario.hf_config else {}
        names = {
            "envs": SimpleNamespace(VLLM_ROCM_FUSE=scenario.env.get("VLLM_ROCM_FUSE") == "1"),
            "on_gfx942": lambda: scenario.describe == "MI300X",
            "on_gfx1201": lambda: False,
        }
        sys.settrace(self._trace)
        try:
            exec(compile(text, OPS, "exec"), names)
            return "the output differs" if names["serve"](config) != 2 and not scenario.dry else None
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        finally:
            sys.settrace(None)

    def _trace(self, frame, event, _):
        if event == "line" and frame.f_code.co_filename == OPS:
            self._ran.add(frame.f_lineno)
        return self._trace

    def run(self, plan, progress, cancel):
        with self._one_at_a_time:
            result = super().run(plan, progress, cancel)
            (self.store / result.id / LINES_FILE).write_text(f"{OPS} {','.join(map(str, self._ran))}\n")
        return result


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    commit(root := tmp_path / "vllm", FILES)
    git(root, "branch", "-M", "main")
    return root


def edit(root, old, new, file=OPS):
    text = (root / file).read_text()
    assert old in text
    (root / file).write_text(text.replace(old, new))


@pytest.fixture
def toy(root, tmp_path):
    return Toy(tmp_path / "results", root)


@pytest.fixture
def gate(root, toy, tmp_path):
    def gate(seconds=None, width=1, fills_index=False, **options):
        for name, config in CONFIGS.items():
            (folder := tmp_path / "configs" / f"toy--{name}").mkdir(parents=True, exist_ok=True)
            (folder / "config.json").write_text(json.dumps({"architectures": [name], **config}))
        toy.plans.clear()
        policy, options = (
            SweepPolicy(width=width, seconds=seconds),
            {"hf_config": tmp_path / "configs", **options},
        )
        with Cache() as cache:
            whole = Gate(Diff(Checkout(root)), options, policy, toy, cache, Watcher())
            return whole.fill_index() if fills_index else whole.run()[0]

    return gate


def ran(toy):
    return [
        plan.scenario.about + (" on the base" if "@" in plan.scenario.build else "") for plan in toy.plans
    ]


def test_a_crash_behind_a_variable_is_found_by_setting_it(root, gate, toy):
    edit(root, "value + 0", "values + 0")
    found = gate()
    setup = "toy/moe, dry, env.VLLM_ROCM_FUSE=1"
    assert (found.outcome, ran(toy)) == ("worse", [setup, f"{setup} on the base"])
    assert (found.executed, found.not_executed) == ({OPS: [8]}, {})
    assert f"vrepro run {toy.store}/{found.cells[0].runs[0]}/scenario.yaml" in gate_markdown(found)
    assert gate_annotations(found).startswith(f"::error file={OPS},line=8,title=vrepro::NameError")


def test_a_wrong_value_is_found_by_a_miniature(root, gate):
    edit(root, "value * 2", "value * 3")
    found = gate()
    assert (found.outcome, [change.profile for change in found.changes]) == ("worse", ["mini"])


def test_a_harmless_edit_passes_and_the_next_gate_runs_only_the_checkout(root, gate, toy):
    edit(root, "value - 0", "value - 0 - 0")
    found = gate()
    assert (found.outcome, found.executed, found.only_dry) == ("no_worse", {OPS: [10]}, {})
    edit(root, "value - 0 - 0", "-0 + value")
    assert gate().outcome == "no_worse"
    assert ran(toy) == ["toy/moe, dry, describe=MI300X", "toy/moe, mini, describe=MI300X"]


@pytest.mark.parametrize(("new", "outcome"), [("2 * value", "no_worse"), ("value * 3", "worse")])
def test_runs_side_by_side_give_the_same_answer_and_are_each_made_once(root, gate, toy, new, outcome):
    edit(root, "value * 2", new)
    assert gate(width=3).outcome == outcome
    assert len(ran(toy)) == len(set(ran(toy))) <= 4


def test_the_index_outlasts_a_commit_that_moves_the_lines(root, gate, toy):
    gate(fills_index=True)
    commit(root, {OPS: "# one\n# two\n" + FILES[OPS]})
    edit(root, "    return 2\n", "    return 1 + 1\n")
    assert gate().executed == {OPS: [25]}
    assert {plan.scenario.about for plan in toy.plans} == {"toy/dense, dry", "toy/dense, mini"}


def test_a_function_of_rocms_that_nothing_enters_is_not_a_pass(root, gate, toy):
    edit(root, "    return value\n", "    return values\n")
    found = gate()
    assert (found.outcome, found.not_executed) == ("untested", {OPS: [16]})
    assert "no set-up entered only\\_on\\_paper" in gate_markdown(found)
    assert "only_on_paper" in write_site(toy.store)[0].with_name("junit.xml").read_text()
    shown = Page(toy.store / f"report/searches/{found.id}.html")
    assert f"Changed lines that never ran{OPS}: 16" in shown.texts("card", "note")
    assert shown.texts("h1")[0].endswith("0 of 1 changed line ran") and "only_on_paper" in shown.text
    assert ElementTree.fromstring(junit_xml(toy.store, found))[0].get("errors") == "1"


def test_a_search_that_was_in_vain_is_not_repeated(root, gate, toy):
    def runs_of_checkout():
        assert gate().outcome == "untested"
        return sum("base" not in one for one in ran(toy))

    edit(root, "    return value\n", "    return values\n")
    assert runs_of_checkout() == 5
    edit(root, "return values", "return others")
    assert runs_of_checkout() == 1


def test_a_branch_for_a_gpu_that_cannot_be_described_is_listed_and_not_hunted(root, gate, toy):
    edit(root, "value // 1", "values // 1")
    found = gate()
    assert (found.outcome, found.not_executed) == ("no_worse", {OPS: [12]})
    assert f"never ran:**\n\n```\n{OPS}: 12\n```" in gate_markdown(found)
    assert len(toy.plans) == 2


def test_a_set_up_that_fails_on_the_base_too_is_left_out_and_vouches_for_nothing(root, gate, monkeypatch):
    monkeypatch.setitem(CONFIGS, "moe", {"num_experts": 8, "broken": True})
    edit(root, "value * 2", "2 * value")
    found = gate()
    assert (found.outcome, found.executed) == ("untested", {})
    assert any("does no better on the base: ValueError" in note for note in found.skipped)


@pytest.mark.parametrize(("line", "outcome"), [(8, "worse"), (13, "untested")])
def test_only_a_crash_in_a_changed_line_is_blamed_where_the_base_is_untestable(
    root, gate, toy, line, outcome
):
    def behaviour(plan, cancel, serve=toy.behaviour):
        if title := serve(plan, cancel):
            cause = make_cause("python_exception", title, excerpt=f'File "{root}/{OPS}", line {line}')
            return {"failure": Failure.of(cause, "probe")}
        return "cannot emulate a later kernel"

    toy.behaviour = behaviour
    edit(root, "value + 0", "values + 0")
    assert gate().outcome == outcome


def test_a_reworded_refusal_is_not_a_new_failure(root, gate, monkeypatch):
    monkeypatch.setitem(CONFIGS, "moe", {"num_experts": 8, "broken": True})
    edit(root, "never worked", "is not supported")
    edit(root, "value * 2", "2 * value")
    assert gate().changes == []


def test_a_call_that_a_rename_left_behind_is_run(root, gate):
    edit(root, "def is_fused():\n    return FUSES\n", "")
    assert [change.title for change in gate().changes] == ["NameError: name 'is_fused' is not defined"]


def test_a_constant_is_run_where_it_is_read(root, gate):
    commit(root, {OPS: "SCALE = 2\n" + FILES[OPS].replace("value * 2", "value * SCALE")})
    edit(root, "SCALE = 2", "SCALE = 3")
    assert gate().outcome == "worse"


def test_running_out_of_time_is_not_a_pass(root, gate):
    edit(root, "value * 2", "2 * value")
    found = gate(seconds=1e-9)
    assert found.outcome == "untested"
    assert any("--max-time" in gap.title for gap in found.untestable)


def test_an_edit_during_the_gate_is_not_a_pass(root, gate, toy):
    edit(root, "value * 2", "2 * value")
    serve = toy.behaviour
    toy.behaviour = lambda *run: edit(root, "def serve", "\ndef serve") or serve(*run)
    assert any("was edited" in gap.title for gap in gate().untestable)


def test_real_gpus_are_used_where_asked_and_then_native_code_is_tested(root, gate, toy):
    edit(root, "a kernel", "another kernel", "csrc/rocm/attention.cu")
    assert any("needs 8×MI300X" in gap.title for gap in gate(profile="full").untestable)
    toy.cluster.lacks = lambda needs: None
    assert gate(profile="full").outcome == "no_worse"
    assert [plan.scenario.needs.gpus for plan in toy.plans if plan.profile == "full"] == [8, 8]


def test_no_remote_code_runs_unless_the_user_sets_the_flag(root, gate, toy, tmp_path):
    (folder := tmp_path / "configs" / "moonshotai--Kimi-K2-Instruct").mkdir(parents=True)
    (folder / "config.json").write_text('{"architectures": ["moe"]}')
    gate(fills_index=True)
    assert "kimi-k2, dry on the base" in ran(toy)
    assert not any(plan.scenario.flags.get("trust-remote-code") for plan in toy.plans)


@pytest.mark.parametrize(
    ("file", "old", "new", "code", "said"),
    [
        ("docs/index.md", "Words", "More words", 0, "cannot reach ROCm"),
        (OPS, "def serve", "# why\ndef serve", 0, "cannot reach ROCm"),
        ("vllm/platforms/xpu.py", "'xpu'", "nothing", 0, "cannot reach ROCm"),
        ("vllm/layers.py", "x + 1", "x + 2", 0, "cannot reach ROCm"),
        ("csrc/rocm/attention.cu", "a kernel", "another", 125, "needs the hardware"),
        (OPS, "def serve(config):", "def serve(config)", 1, "py:18: SyntaxError"),
    ],
)
def test_some_diffs_are_judged_at_once(root, tmp_path, file, old, new, code, said):
    edit(root, old, new, file)
    done = vrepro("gate", root, "--json", "--junit", "gate.xml", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["runs"]) == (code, []), done.stderr
    assert said in done.stderr
    suite = ElementTree.parse(tmp_path / "gate.xml").getroot()[0]
    assert (suite.get("failures"), suite.get("errors")) == (str(int(code == 1)), str(int(code == 125)))


def test_another_platforms_file_reaches_rocm_if_shared_code_imports_it(root):
    edit(root, "False", "Fals", "vllm/flashinfer_utils.py")
    assert Diff(Checkout(root)).judged_unrun(None) is None


def test_the_base_is_the_merge_base_and_untracked_files_count(root):
    start = git(root, "rev-parse", "HEAD")
    git(root, "update-ref", "refs/remotes/origin/main", commit(root, {"vllm/theirs.py": "x = 1\n"}))
    git(root, "reset", "--quiet", "--hard", start)
    commit(root, {"vllm/committed.py": "x = 1\n"})
    (root / "vllm/untracked.py").write_text("x = 1\n")
    checkout = Checkout(root)
    assert (checkout.base, sorted(checkout.texts)) == (start, ["vllm/committed.py", "vllm/untracked.py"])


def test_bad_input_names_its_fix(root, tmp_path):
    with pytest.raises(InputError, match="top folder"):
        Checkout(tmp_path / "nowhere")
    with pytest.raises(InputError, match="no revision 'nope'"):
        Checkout(root, "nope")
    git(root, "branch", "-M", "other")
    with pytest.raises(InputError, match="--against"):
        Checkout(root)
