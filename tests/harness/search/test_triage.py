"""A triage's choices and conclusions, with a stand-in for the runner."""

import json
import re
import time

import pytest

from tests.support.repositories import commit
from vrepro.builds.cache import Cache
from vrepro.builds.spec import PINNED_RELEASE, UPSTREAM
from vrepro.diagnose import diagnose_bytes, make_cause
from vrepro.errors import InputError
from vrepro.gpus import Gpus
from vrepro.process.tools import git
from vrepro.records import Failure, Hardware, Phase
from vrepro.report.triage import triage_markdown
from vrepro.scenario import load_scenario, parse_scenario
from vrepro.scenario.dry import local_config
from vrepro.search.triage import stages
from vrepro.search.triage.portable import portable
from vrepro.search.triage.result import TRIAGE_FILE, Triage
from vrepro.search.triage.versions import by_traceback
from vrepro.store.folders import read_document

RELEASES = [f"0.{minor}.0" for minor in range(35, 23, -1)]
BUG = "AttributeError: 'Impl' object has no attribute 'hook'"
CONFIG = {"architectures": ["LlamaForCausalLM"], "_name_or_path": "/home/me/m"}
OTHER = "KeyError: 'something else'"
COMMAND = "VLLM_ROCM_USE_AITER=1 vllm serve org/m -tp 8 --block-size 1 --seed 3"
FAULT = "Memory access fault by GPU node-2 (Agent handle: 0x55d0) on address 0x7f00. Reason: Unknown."


def report_of(log, version="vLLM 0.30.0"):
    return f"{version} on MI300X\n```\n{COMMAND}\n```\n```\n{log}\n```\n"


def fails(log, **fields):
    return {"failure": Failure.of(diagnose_bytes(log.encode(), failed=True).cause, Phase.BOOT), **fields}


def minor(plan):
    return int(plan.scenario.build.split(".")[1])


@pytest.fixture
def triage(bench, read, tmp_path, monkeypatch):
    monkeypatch.setattr(bench.cluster, "_local_gpus", Gpus())
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def triage(text, behaviour, options=None, **policy):
        bench.behaviour = lambda plan, cancel: behaviour(plan)
        report = read(text, policy.get("repo"), hf_config=str(tmp_path / "config.json"))
        options = {"hf_config": tmp_path / "config.json", **(options or {})}
        with Cache() as cache:
            policy = stages.TriagePolicy(**policy)
            return stages.run_triage(report, policy, options, bench, cache, comment=triage_markdown)

    return triage


def needs_the_block_size(plan):
    return 28 <= minor(plan) <= 32 and "block-size" in plan.scenario.flags and fails(BUG)


def test_a_report_leads_to_its_fix_its_culprit_and_a_small_scenario(triage, bench):
    answer = triage(report_of(BUG), needs_the_block_size)
    assert (answer.outcome, answer.build, answer.profile) == ("reproduced", "0.30.0", "dry")
    assert (answer.introduced_in, answer.fixed_in, answer.newest_fails) == ("0.28.0", "0.33.0", False)
    saved = load_scenario(answer.scenario).resolve(answer.profile)
    assert (saved.flags, saved.env, saved.describe) == ({"block-size": "1"}, {}, "MI300X")
    assert "It was fixed in 0.33.0" in answer.markdown and "It needs --block-size" in answer.markdown
    assert str(bench.store.parent) not in answer.markdown
    assert read_document(next(bench.store.glob(f"searches/*/{TRIAGE_FILE}")), Triage, "") == answer


def test_a_bug_that_the_newest_release_has_is_not_fixed(triage):
    answer = triage(report_of(BUG), lambda plan: fails(BUG), until="culprit")
    assert (answer.newest_fails, answer.fixed_in, answer.introduced_in) == (True, None, None)


@pytest.mark.parametrize(("hidden", "said"), [([31], "by 0.32.0 at the latest"), (range(31, 36), "No fix")])
def test_a_release_that_fails_earlier_is_no_fix(triage, hidden, said):
    def behaviour(plan):
        return fails(OTHER) if minor(plan) in hidden else minor(plan) == 30 and fails(BUG)

    answer = triage(report_of(BUG), behaviour, until="fix")
    assert answer.fixed_in is None and said in answer.markdown


def test_another_failure_is_not_the_reported_one(triage):
    answer = triage(report_of(BUG), lambda plan: fails(BUG.replace("hook", "hook_2")))
    assert (answer.outcome, answer.fixed_in) == ("other_failure", None)
    assert "hook_2" in answer.failure.title and {run.stage for run in answer.runs} == {"reproduce"}


@pytest.mark.parametrize(
    ("shows", "profile", "runs"),
    [
        (lambda scenario: scenario.aiter, "dry", 2),
        (lambda scenario: scenario.dry and scenario.dry.compile, "dry-compile", 3),
        (lambda scenario: not scenario.dry, "mini", 4),
    ],
)
def test_dearer_runs_come_only_when_cheaper_ones_pass(triage, shows, profile, runs):
    answer = triage(report_of(BUG), lambda plan: shows(plan.scenario) and fails(BUG), until="reproduce")
    assert (answer.outcome, answer.profile, len(answer.runs)) == ("reproduced", profile, runs)
    assert shows(load_scenario(answer.scenario).resolve(profile))


@pytest.mark.parametrize(
    "log", [FAULT, "Fatal Python error: Segmentation fault", "```\nThe server hangs.\n```"]
)
def test_a_native_or_timing_fault_is_never_called_fixed(triage, log):
    answer = triage(report_of(log), lambda plan: None)
    assert (answer.outcome, answer.fixed_in, answer.newest_fails) == ("not_reproduced", None, None)
    assert "MI300X" in answer.next_step and "Ruled out on 0.30.0 (dry)" in answer.markdown
    assert load_scenario(answer.scenario).resolve().needs.gpus == 8


def test_a_described_gpus_fault_does_not_confirm_a_real_one(triage):
    answer = triage(report_of(FAULT), lambda plan: fails(FAULT, hardware=Hardware(gpu="described")))
    assert answer.outcome == "other_failure" and "may be the reported fault" in answer.next_step


def test_on_real_gpus_a_flaky_fault_needs_many_passes(triage, bench, monkeypatch):
    monkeypatch.setattr(bench.cluster, "_local_gpus", Gpus(8, "amd", "MI300X"))

    def behaviour(plan):
        so_far = sum(one.profile == "full" and minor(one) == minor(plan) for one in bench.plans)
        is_hit = plan.profile == "full" and minor(plan) <= 31 and so_far % 3 == 0
        return is_hit and fails(FAULT, hardware=Hardware(gpu="real", device="MI300X", gpus=8))

    answer = triage(report_of(FAULT), behaviour, until="fix")
    assert (answer.outcome, answer.profile, answer.fixed_in) == ("reproduced", "full", "0.32.0")
    assert sum(run.build == "0.32.0" for run in answer.runs) > 10


def test_what_cannot_run_is_untestable(triage):
    failure = Failure.of(make_cause("environment", "no space"), Phase.BOOT)
    answer = triage(report_of(BUG), lambda plan: {"failure": failure})
    assert answer.outcome == "untestable" and "no space" in answer.summary


@pytest.mark.parametrize(
    ("version", "builds"),
    [("vLLM 0.29.1rc1.dev5+gabcdef123", ["0.30.0", "0.29.0"]), ("vLLM 0.11.0", ["0.26.0", PINNED_RELEASE])],
)
def test_which_releases_stand_for_a_version(triage, version, builds):
    answer = triage(report_of(BUG, version), lambda plan: None, {"profile": "dry-compile"})
    assert [run.build for run in answer.runs] == builds
    assert ("too old for a described GPU" in answer.markdown) == ("0.11.0" in version)


@pytest.mark.parametrize("is_merged", [True, False])
def test_a_commit_that_the_report_names_runs_only_if_it_is_on_a_branch(triage, tmp_path, is_merged):
    repo = tmp_path / "repo"
    base, named = (commit(repo, {"vllm/a.py": f"{number}\n"}) for number in range(2))
    git(repo, "update-ref", "refs/pull/1/head", named)
    git(repo, "reset", "--hard", named if is_merged else base)
    text = report_of(BUG, f"vLLM commit {named}")
    answer = triage(text, lambda plan: fails(BUG), repo=repo.as_uri(), until="reproduce")
    assert answer.build.endswith(named) == is_merged
    assert ("is on no branch or tag" in answer.markdown) != is_merged


def test_without_a_version_the_traceback_finds_the_release(triage, tmp_path):
    for name in RELEASES:
        (tmp_path / name / "vllm").mkdir(parents=True)
        (tmp_path / name / "vllm/a.py").write_text("\n" * 10 * int(name[2:4]) + "def step():\n    pass\n")
    log = f'File "/app/vllm/a.py", line 272, in step\n{BUG}'
    answer = triage(report_of(log, ""), lambda plan: minor(plan) == 27 and fails(BUG), until="reproduce")
    assert [(run.build, run.shows_it) for run in answer.runs] == [("0.27.0", True)]


def test_a_traceback_from_between_two_releases_leads_to_both(tmp_path):
    calls_at = {"0.26.0": 10, "0.27.0": 20, "0.27.1": 20, "0.28.0": 21}
    for name, line in calls_at.items():
        (tmp_path / name / "vllm").mkdir(parents=True)
        body = "    pass\n" * (line - 2) + "    self.inner()\n" + "    pass\n" * 20
        (tmp_path / name / "vllm/a.py").write_text(f"def step():\n{body}")
        (tmp_path / name / "vllm/b.py").write_text("def inner():\n    pass\n")
    frames = [("vllm/a.py", 18, "step"), ("vllm/b.py", 1, "inner")]
    assert by_traceback(frames, list(calls_at), tmp_path.joinpath) == ["0.27.0", "0.26.0", "0.28.0", "0.27.1"]


def test_a_triage_stops_on_time_and_goes_on(triage, bench):
    def slowly(plan):
        time.sleep(0.6 if minor(plan) == 35 else 0)
        return needs_the_block_size(plan)

    first = triage(report_of(BUG), slowly, seconds=0.5)
    assert first.unfinished and first.fixed_in is None and "Not finished" in first.markdown
    second = triage(report_of(BUG), needs_the_block_size)
    assert (second.fixed_in, second.unfinished) == ("0.33.0", [])
    assert len(bench.plans) == len(second.runs)


def test_a_repository_gives_the_commits(triage, tmp_path):
    repo, hashes = tmp_path / "repo", []
    for number in range(7):
        hashes.append(commit(repo, {"vllm/a.py": f"{number}\n"}, f"Change {number}"))
        if number % 3 == 0:
            git(repo, "tag", f"v0.{29 + number // 3}.0")

    def behaviour(plan):
        build = plan.scenario.build
        is_bad = hashes.index(build[-40:]) in (2, 3, 4) if "@" in build else minor(plan) == 30
        return is_bad and fails(BUG)

    answer = triage(report_of(BUG), behaviour, repo=str(repo), until="culprit")
    assert (answer.introduced_in, answer.fixed_in) == (hashes[2], hashes[5])
    assert "fixed it: Change 5" in answer.markdown and len(answer.bisects) == 2


def test_a_strangers_text_stays_text_in_the_comment_and_pings_nobody(triage):
    refusal = "ValueError: ping @everyone <img src=x> [a](b) #1 in /home/me/cache/a.txt"
    answer = triage(report_of(BUG), lambda plan: fails(refusal))
    prose = re.sub(r"(?s)```.*?```", "", answer.markdown)
    assert "everyone &lt;img src=x&gt; \\[a\\](b)" in prose and not re.search(r"@\w|#\d|/home", prose)


@pytest.mark.parametrize(("ours", "said"), [(BUG, BUG), (OTHER, OTHER), (None, "no failure")])
def test_the_comment_leads_with_the_answer_and_both_failures(triage, ours, said):
    answer = triage(report_of(BUG), lambda plan: ours and fails(ours), until="reproduce")
    assert answer.markdown.startswith(f"**{answer.summary}**\n\n```\nReported: {BUG}\nHere:     {said}\n")


@pytest.mark.parametrize("profile", ["dry", "mini"])
def test_the_posted_scenario_holds_its_models_config(triage, tmp_path, profile):
    answer = triage(report_of(BUG), lambda plan: fails(BUG), {"profile": profile}, until="reproduce")
    (tmp_path / "config.json").unlink()
    posted = parse_scenario(re.search(r"(?s)```yaml\n(.*?)```", answer.markdown)[1]).resolve(profile)
    assert json.loads(local_config(posted).read_text()) == {"architectures": ["LlamaForCausalLM"]}
    assert f"vrepro run scenario.yaml --profile {profile}\n" in answer.markdown


def test_a_failure_that_the_report_sets_aside_is_not_a_reproduction(triage):
    text = f"{report_of(OTHER)}\nBefore that I patch out a bug that has its own issue:\n```\n{BUG}\n```"
    answer = triage(text, lambda plan: fails(BUG))
    assert (answer.outcome, answer.reported.title) == ("other_failure", OTHER)
    assert "sets aside" in answer.summary


GARBAGE = "vLLM 0.30.0 serves org/Odd-7B on MI300X, but its output is garbage."
DRY = {"profile": "dry"}


@pytest.mark.parametrize(
    ("refusal", "is_mended"),
    [
        ("RuntimeError: only on AITER; set VLLM_ROCM_USE_AITER=1", lambda one: one.env),
        ("ValueError: no backend is left", lambda one: one.env),
        ("AssertionError: wrong", lambda one: one.env),
        ("ValueError: Reduce --block-size to 32.", lambda one: one.flags.get("block-size") == "32"),
        (
            "torch.OutOfMemoryError: HIP out of memory.",
            lambda one: one.flags.get("tensor-parallel-size") == "4",
        ),
    ],
)
def test_a_refusal_that_the_reporter_got_past_mends_the_guess(triage, refusal, is_mended):
    answer = triage(GARBAGE, lambda plan: not is_mended(plan.scenario) and fails(refusal), DRY)
    assert (answer.outcome, answer.failure, answer.runs[-1].verdict) == ("not_reproduced", None, "pass")
    assert answer.runs[0].is_our_setup and "It was corrected" in answer.findings[0]
    assert is_mended(load_scenario(answer.scenario).resolve())


def test_a_mended_set_up_can_reproduce_the_report(triage):
    def behaviour(plan):
        is_refused = "moe-backend" in plan.scenario.flags
        return fails("ValueError: moe_backend is not supported here" if is_refused else BUG)

    answer = triage(f"acme/Big-9 on vLLM 0.30.0 raises `{BUG}`", behaviour, until="reproduce")
    assert (answer.outcome, len(answer.runs)) == (
        "reproduced",
        2,
    ) and "without --moe-backend" in answer.findings[0]


def test_a_refusal_that_cannot_be_mended_is_no_finding(triage):
    refusal = "ValueError: Set VLLM_ALLOW_INSECURE_SERIALIZATION=1"
    answer = triage(GARBAGE, lambda plan: fails(OTHER if "INSECURE" in str(plan.scenario.env) else refusal))
    assert answer.outcome == "untestable" and "our set-up" in answer.summary
    assert {run.title for run in answer.runs} == {refusal}


@pytest.mark.parametrize(("helps", "said"), [(True, "passes here too"), (False, "fails in the same way")])
def test_a_workaround_is_run_too(triage, helps, said):
    def behaviour(plan):
        return not (helps and "enforce-eager" in plan.scenario.flags) and fails(BUG)

    answer = triage(f"{report_of(BUG)}It works with `--enforce-eager`.", behaviour, until="reproduce")
    assert (answer.outcome, [one.change for one in answer.workarounds]) == ("reproduced", ["--enforce-eager"])
    assert said in answer.markdown and "enforce-eager" not in answer.scenario_text


def test_a_workaround_that_fails_too_refutes_a_loose_match(triage):
    text = f"vLLM 0.30.0 raises OddLayerError, but 0.29.0 works.\n```\n{COMMAND}\n```"
    answer = triage(text, lambda plan: fails("OddLayerError: which one?"))
    assert (answer.outcome, [run.build for run in answer.runs]) == ("other_failure", ["0.30.0", "0.29.0"])


def test_tests_run_only_with_trust(read):
    with pytest.raises(InputError, match="--trust"):
        read("pytest tests/test_a.py")
    assert read("pytest tests/test_a.py", trust=True).scenario["steps"]


def test_a_posted_scenario_names_no_folder_of_this_machine(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"ignored": ["layer"] * 9000}))
    document = {"model": str(tmp_path), "build": f"{tmp_path}@{'a' * 40}", "aiter": f"{tmp_path}@{'b' * 40}"}
    posted, options = portable(document, None)
    assert str(tmp_path) not in str(posted) and options == ["--hf-config", "CONFIG_FOLDER"]
    assert (posted["build"], posted["aiter"]) == (f"{UPSTREAM}@{'a' * 40}", "b" * 40)


def test_a_crash_of_the_described_gpu_is_not_laid_on_vllm(triage):
    answer = triage(report_of(BUG), lambda plan: fails("Fatal Python error: Segmentation fault"))
    assert (answer.outcome, len(answer.runs)) == ("untestable", 1)


def test_a_workaround_passes_the_guard_too(triage, bench):
    text = f"{report_of(BUG)}It works with `--download-dir x --enforce-eager`."
    answer = triage(text, lambda plan: fails(BUG), until="reproduce")
    assert len(bench.plans) == 1 and any(
        "not run" in note and "--download-dir" in note for note in answer.notes
    )
