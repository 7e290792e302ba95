"""Ways in which a regression could come out green, or a healthy build red."""

import json
from xml.etree import ElementTree

import pytest

from tests.support.command import vrepro
from tests.support.nights import killed, kinds, kv
from tests.support.repositories import commit
from vrepro.diagnose import make_cause
from vrepro.errors import InputError, RunCancelledError
from vrepro.process.tools import git
from vrepro.records import BuildRecord, Failure, Hardware, Metrics, PhaseTime, StepRecord
from vrepro.report.site.pages import write_site
from vrepro.report.sweep import headline
from vrepro.search.sweep.known import KnownBug
from vrepro.search.sweep.retention import expired, remove
from vrepro.store.lines import line_of

pytestmark = pytest.mark.slow

REAL = Hardware(gpu="real", gpus=8, device="MI355X")


def test_a_patched_sweep_is_never_history(night, bench):
    night(kv(100))
    report = write_site(bench.store)[0].with_name("report.md").read_text()
    assert [night("the bug", patched=True).outcome for _ in range(2)] == ["worse", "worse"]
    gain = night(kv(200), patched=True)
    assert (kinds(gain), gain.accepted) == (["improved"], [])
    assert write_site(bench.store)[0].with_name("report.md").read_text() == report
    assert kinds(night(kv(100))) == []
    assert kinds(night("the bug")) == ["new_failure"]
    assert night("the bug", patched=True).outcome == "no_worse"


@pytest.fixture
def repo(tmp_path):
    """The branch `pr` is one commit ahead of `night`."""
    path = tmp_path / "vllm"
    commit(path, {"vllm/__init__.py": ""})
    git(path, "checkout", "-qb", "night")
    git(path, "checkout", "-qb", "pr")
    commit(path, {"vllm/bug.py": ""})
    git(path, "checkout", "-q", "night")
    return path


def merge(repo, how):
    git(
        repo,
        "-c",
        "user.name=tests",
        "-c",
        "user.email=tests@example.invalid",
        "merge",
        "-q",
        how,
        "pr",
        "-m",
        "Merge",
    )


@pytest.mark.parametrize("by_hash", [False, True])
def test_a_side_branch_is_not_last_night(night, repo, by_hash):
    def on(branch, outcome):
        return kinds(
            night(outcome, builds=[f"{repo}@{git(repo, 'rev-parse', branch) if by_hash else branch}"])
        )

    on("night", kv(100))
    assert on("pr", kv(200)) == ["improved"]
    assert on("night", kv(100)) == []
    assert on("pr", "the bug") == ["new_failure"]
    merge(repo, "--no-ff" if by_hash else "--ff")
    assert on("night", "the bug") == ["new_failure"]
    commit(repo, {})
    assert on("night", "the bug") == []


def test_successive_commits_are_one_history_also_in_new_and_shallow_clones(night, repo, tmp_path):
    def on(folder, *options):
        head = commit(repo, {})
        git(tmp_path, "clone", "-q", *options, repo.as_uri(), folder)
        return kinds(night("the bug", builds=[f"{tmp_path / folder}@{head}"]))

    assert [on("monday"), on("tuesday")] == [["new_failure"], []]
    (tmp_path / "tuesday").rename(tmp_path / "gone")
    assert on("tuesday", "--depth=1") == []


def test_a_sweep_of_an_old_release_is_not_the_last_night_of_latest(night, monkeypatch):
    monkeypatch.setattr("vrepro.builds.releases.list_releases", lambda: ["0.9.0"])
    night(kv(100), builds=["latest"])
    night(kv(200), builds=["0.1.0"])
    assert kinds(night(kv(100), builds=["latest"])) == []
    night("the bug", builds=["0.1.0"])
    assert kinds(night("the bug", builds=["latest"])) == ["new_failure"]


@pytest.mark.parametrize(
    ("one", "other", "is_one_line"),
    [
        ("0.30.0", "0.36.0rc1", True),
        ("image:rocm/vllm-dev:nightly_main_20261201", "image:rocm/vllm-dev:nightly_main_20261202", True),
        ("image:vllm/rocm:nightly-0a1b2c3d4e5f", "image:vllm/rocm:nightly-f00dfeed1234", True),
        ("image:vllm/rocm:v0.34.0", "image:vllm/rocm:v0.35.1", True),
        ("image:ci:pr-51234", "image:ci:pr-51235", False),
        ("https://example.org/vllm@v0.34.0", "https://example.org/vllm@0a1b2c3d", True),
        ("https://example.org/vllm@main", "https://example.org/vllm@refs/pull/7/head", False),
        ("https://example.org/vllm@main", "https://example.org/fork@main", False),
    ],
)
def test_lines_of_builds(one, other, is_one_line):
    assert (line_of(one, BuildRecord(spec=one)) == line_of(other, BuildRecord(spec=other))) == is_one_line


STEP = "requests: {}, expect: {throughput: {min: 0.9}}"
TWO_STEPS = f"model: m, steps: [{{name: a, {STEP}}}, {{name: b, {STEP}}}]"


def speeds(*values):
    steps = [
        StepRecord(
            name=name,
            kind="requests",
            verdict="pass",
            metrics={"throughput": value, "rounds": {"throughput": [1, 1]}},
        )
        for name, value in zip("ab", values, strict=True)
    ]
    return {"steps": steps, "judged": True}


def test_one_missed_expectation_does_not_hide_another(night):
    night.text = TWO_STEPS
    [first] = night(speeds(0.5, 1)).changes
    both = night(speeds(0.5, 0.1))
    [second] = both.changes
    assert (both.outcome, len(both.known)) == ("worse", 1) and second.title.endswith(" in b")
    assert first.signature != second.signature
    assert kinds(night(speeds(1, 0.1))) == ["fixed"]


def test_a_signature_without_the_step_still_lists_a_bug(night):
    night.text = TWO_STEPS
    stored = make_cause("expectation", "throughput is not as expected").signature
    assert night(speeds(0.5, 1), known=[KnownBug(signature=stored)]).outcome == "no_worse"


def test_the_same_crash_in_an_earlier_step_is_new(night):
    def crash(at, *passed):
        steps = [StepRecord(name=name, kind="eval", verdict="pass") for name in passed]
        return {"failure": Failure.of(make_cause("python_exception", "the bug"), at), "steps": steps}

    night(crash("b", "a"))
    assert kinds(night(crash("b", "a"))) == []
    assert kinds(night(crash("a"))) == ["new_failure"]


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_a_flake_that_fails_every_try_is_news_again(night, retries):
    assert night("the bug", None).outcome == "worse"
    assert night("the bug", None).outcome == "no_worse"
    assert [night("the bug", retries=retries).outcome for _ in range(9)] == ["worse", *["no_worse"] * 8]


def probed(night, text):
    night.text = "model: m, steps: [{name: p, script: {path: probe.py, server: true}}]"
    (night.folder / "probe.py").write_text(text)


@pytest.mark.parametrize(("edited", "notices"), [("# Why.\nx = 1\n", 0), ("x = 2\n", 1)])
def test_the_kv_cache_is_compared_across_an_edit_of_a_probe(night, edited, notices):
    probed(night, "x = 1\n")
    night(kv(100, command=["vllm"]))
    probed(night, edited)
    halved = night(kv(50, command=["vllm"]))
    assert (kinds(halved), len(halved.notices), halved.accepted) == (["regressed"], notices, [])
    standing = night(kv(50, command=["vllm"]))
    assert (standing.changes, standing.notices, len(standing.known)) == ([], [], 1)


def test_a_known_failure_stays_known_across_a_comment_only(night):
    outcomes = []
    for text in ("x = 1", "x = 1  # Why.", "x = 2"):
        probed(night, text)
        night.text = "steps: [{script: probe.py}]"
        outcomes.append(night("the bug").outcome)
    assert outcomes == ["worse", "no_worse", "worse"]


def test_an_edit_of_the_server_starts_a_history_with_a_notice(night):
    night(kv(100, command=["vllm"]))
    edited = night(kv(50, command=["vllm"]), settings=["flags.block-size=64"])
    assert headline(edited) == "No change; 1 not compared" and "changed" in edited.notices[0].title


def test_a_node_that_has_lost_its_gpus_is_never_green(night, bench, monkeypatch):
    night.text += ", needs: {gpus: 8}, profiles: {mini: {needs: {gpus: 0}}}"
    with monkeypatch.context() as patch:
        patch.setattr(bench.cluster, "lacks", lambda _: None)
        night(kv(100, hardware=REAL))
    monkeypatch.setattr(bench.cluster, "lacks", lambda needs: "needs 8 GPUs" if needs.gpus else None)
    monkeypatch.setattr(bench.cluster, "room_for", lambda _: 1)
    for _ in range(2):
        dropped = night(kv(1))
        assert dropped.outcome == "untested" and headline(dropped).startswith("Incomplete")
        assert "ran on 8×MI355X before" in dropped.untestable[0].title
    assert night("the bug").outcome == "worse"
    assert night(kv(1), profile="mini").outcome == "no_worse"


def test_one_scenario_that_no_longer_runs_on_real_gpus_is_enough(night):
    def by_name(**outcomes):
        return night(lambda plan: outcomes[plan.scenario.name], names="abc").outcome

    assert by_name(a=kv(1, hardware=REAL), b=None, c="cannot run") == "no_worse"
    assert by_name(a="cannot run", b=None, c="cannot run") == "untested"


@pytest.mark.parametrize(
    ("seconds", "building", "outcome"), [(600, 0, "worse"), (3, 0, "untested"), (600, 598, "untested")]
)
def test_a_run_that_the_time_limit_stops(night, seconds, building, outcome):
    def hang(plan):
        if plan.scenario.name == "a":
            return None
        assert night.cancel.wait(30) and plan.failure_stands
        phases = [PhaseTime(name="build", seconds=building)]
        return {
            "failure": Failure.untestable(RunCancelledError("stopped"), "s"),
            "seconds": seconds,
            "phases": phases,
        }

    night({"seconds": 0.01}, names="ab")
    late = night(hang, names="ab", seconds=0.3, width=2)
    assert late.outcome == outcome
    assert [change.kind for change in late.changes] == ["stall"] * (outcome == "worse")


@pytest.mark.parametrize("ending", ["killed", "damaged"])
def test_the_night_before_does_not_stand_for_a_sweep_without_a_summary(night, bench, ending):
    night(None, names="ab")
    if ending == "killed":
        with pytest.raises(KeyboardInterrupt):
            night("the bug", killed, names="ab")
    else:
        (bench.store / "searches" / night("the bug", None, names="ab").id / "sweep.json").write_text("{")
    page = write_site(bench.store)[0]
    said = vrepro("report", "--format", "markdown", "--results", bench.store).stdout
    for text in (said, page.read_text().partition("<table")[0]):
        assert "has not finished" in text and "the bug" in text and "No change" not in text
    assert ElementTree.parse(page.with_name("junit.xml")).find(".//failure") is not None
    assert kinds(night("the bug", names="ab", fresh=True)) == ["new_failure"] * 2


def test_a_resumed_sweep_replays_nothing_of_an_edited_checkout(night, bench, repo):
    with pytest.raises(KeyboardInterrupt):
        night(None, killed, names="ab", builds=[str(repo)])
    (repo / "vllm/__init__.py").write_text("raise ValueError")
    assert kinds(night("the bug", names="ab", builds=[str(repo)])) == ["new_failure"] * 2


def test_a_resumed_sweep_drops_the_runs_of_an_image_that_has_moved(night):
    def image(digest, **more):
        return {"build": BuildRecord(spec="image:nightly", id=digest), **more}

    with pytest.raises(KeyboardInterrupt):
        night(image("old"), killed, names="ab", builds=["image:nightly"])
    broken = image("new", failure=Failure.of(make_cause("python_exception", "the bug"), "s"))
    assert kinds(night(broken, names="ab", builds=["image:nightly"])) == ["new_failure"] * 2
    assert len(night(broken, names="ab", builds=["image:nightly"]).known) == 2


@pytest.fixture
def releases(monkeypatch):
    monkeypatch.setattr(
        "vrepro.search.bisect.history.list_releases", lambda: [f"0.{at}.0" for at in range(10)]
    )


@pytest.mark.usefixtures("releases")
def test_two_metrics_with_like_names_get_a_culprit_each(night):
    def behave(plan):
        def step(name, since):
            speed = 50 if int(plan.scenario.build[2]) >= since else 100
            return StepRecord(
                name=name,
                kind="bench",
                verdict="pass",
                metrics={"throughput": speed, "rounds": {"throughput": [speed] * 3}},
            )

        return {"steps": [step("prefill-4k", 3), step("prefill-16k", 7)]}

    night(behave)
    changes = night(behave, builds=["0.9.0"], bisect=True).changes
    assert {one.metric: one.culprit for one in changes} == {
        "prefill-4k.throughput": "0.3.0",
        "prefill-16k.throughput": "0.7.0",
    }


@pytest.mark.usefixtures("releases")
def test_the_culprit_of_a_second_missed_expectation(night):
    def behave(plan):
        return speeds(0.5, 0.1 if int(plan.scenario.build[2]) >= 4 else 1)

    night.text = TWO_STEPS
    night(behave)
    assert [change.culprit for change in night(behave, builds=["0.9.0"], bisect=True).changes] == ["0.4.0"]


def test_prune_keeps_the_last_finished_night_of_each_line(night, bench):
    night(None, names="ab")
    night("the bug", names="ab")
    night(None, names="ab", builds=["image:other"])
    with pytest.raises(KeyboardInterrupt):
        night(None, None, killed, names="abc")
    for journal in bench.store.glob("searches/*/journal.jsonl"):
        journal.write_text(journal.read_text() + '5\n{"run": []}\n')
    assert json.loads(vrepro("prune", "--days", "0", "--json", "--results", bench.store).stdout)["removed"]
    assert len(night("the bug", names="ab").known) == 2


def test_a_loss_stays_known_when_prune_follows_a_crashed_night(night, bench):
    for outcome in (kv(100), kv(50), "the bug"):
        night(outcome)
    for folder in expired(bench.store, 0):
        remove(folder)
    after = night(kv(50))
    assert (kinds(after), len(after.known)) == (["fixed"], 1)


def test_prune_names_a_store_that_it_cannot_write(night, bench, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    for _ in range(3):
        night({"metrics": Metrics()})
    [folder, *_] = expired(bench.store, 0)
    monkeypatch.setattr("os.unlink", refuse)
    with pytest.raises(InputError, match="Read-only file system; make the store writable"):
        remove(folder)


def test_our_own_weights_start_a_new_baseline_and_are_no_regression(night):
    night(kv(100, fixtures="old"))
    upgrade = night(kv(50, fixtures="new"))
    assert (upgrade.outcome, kinds(upgrade), len(upgrade.accepted)) == ("no_worse", [], 1)
    assert "a new baseline starts" in upgrade.notices[0].title
    after = night(kv(40, fixtures="new"))
    assert (kinds(after), after.changes[0].before, after.notices) == (["regressed"], 50, [])
    crash = night("the bug")
    assert (kinds(crash), crash.notices) == (["new_failure"], [])


def test_the_kv_cache_of_a_result_without_a_digest_is_still_compared(night):
    night(kv(100, command=["vllm"]))
    upgrade = night(kv(50, command=["vllm"], fixtures="new"))
    assert (kinds(upgrade), upgrade.accepted) == (["regressed"], [])
    assert upgrade.notices[0].title.endswith("failures, KV cache")
