"""Ways in which a regression could come out green, or a healthy build red."""

import json
from xml.etree import ElementTree

import pytest

from tests.support.command import vrepro
from tests.support.nights import killed, kinds, kv
from tests.support.repositories import commit
from vrepro.diagnose import make_cause
from vrepro.errors import InputError, RunCancelledError
from vrepro.nights.retention import expired, remove
from vrepro.process.tools import git
from vrepro.records import BuildRecord, Failure, Hardware, Metrics, Night, PhaseTime, StepRecord
from vrepro.report.site.pages import write_site
from vrepro.report.sweep import headline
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
    assert len(night("the bug", patched=True).standing) == 1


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


def test_a_side_branch_is_not_last_night(night, repo):
    def on(branch, outcome):
        return kinds(night(outcome, builds=[f"{repo}@{branch}"]))

    on("night", kv(100))
    assert on("pr", kv(200)) == ["improved"]
    assert on("night", kv(100)) == []
    assert on("pr", "the bug") == ["new_failure"]
    git(repo, "merge", "-q", "--ff-only", "pr")
    assert on("night", "the bug") == ["new_failure"]
    commit(repo, {})
    assert on("night", "the bug") == []


@pytest.mark.parametrize("form", ["{repo}@c{number}", "{url}@c{number}", "image:ci:c{number}"])
def test_tags_are_one_history(night, repo, form):
    def on(number, outcome):
        git(repo, "tag", f"c{number}", commit(repo, {}))
        return kinds(night(outcome, builds=[form.format(repo=repo, url=repo.as_uri(), number=number)]))

    outcomes = [kv(100), kv(200), kv(100), "the bug", "the bug"]
    assert list(map(on, range(5), outcomes)) == [[], ["improved"], ["regressed"], ["new_failure"], []]


def test_a_slow_decline_is_not_handed_from_one_new_line_to_the_next(night):
    outcomes = [
        night(kv(gib), builds=[f"image:ci:pr-{at}"]).outcome for at, gib in enumerate([100, 99.3, 98.6])
    ]
    assert outcomes == ["no_worse", "no_worse", "worse"]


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
    lines = {
        line_of(Night(sweep="", build=name, is_branch=True), BuildRecord(spec=name)) for name in (one, other)
    }
    assert (len(lines) == 1) == is_one_line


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
    assert (both.outcome, len(both.standing)) == ("worse", 1) and second.title.endswith(" in b")
    assert first.signature != second.signature
    assert kinds(night(speeds(1, 0.1))) == ["fixed"]


def test_a_signature_without_the_step_still_lists_a_bug(night):
    night.text = TWO_STEPS
    stored = make_cause("expectation", "throughput is not as expected").signature
    assert night(speeds(0.5, 1), known=[{"signature": stored}]).outcome == "no_worse"


def test_the_same_crash_in_an_earlier_step_is_new(night):
    def crash(at, *passed):
        steps = [StepRecord(name=name, kind="eval", verdict="pass") for name in passed]
        return {"failure": Failure.of(make_cause("python_exception", "the bug"), at), "steps": steps}

    night(crash("b", "a"))
    assert kinds(night(crash("b", "a"))) == []
    assert kinds(night(crash("a"))) == ["new_failure"]


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_a_flake_that_fails_every_try_is_news_again(night, retries):
    assert [kinds(night("the bug", None)) for _ in range(2)] == [["new_failure"], []]
    assert [kinds(night("the bug", retries=retries)) for _ in range(9)] == [["new_failure"], *[[]] * 8]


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
    assert (standing.changes, standing.notices, len(standing.standing)) == ([], [], 1)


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
    assert len(night(broken, names="ab", builds=["image:nightly"]).standing) == 2


def test_a_sweep_that_was_killed_after_its_last_run_checks_that_the_image_is_the_same(night, bench):
    sound = night(
        {"build": BuildRecord(spec="image:nightly", id="old")}, names="ab", builds=["image:nightly"]
    )
    folder = bench.store / "searches" / sound.id
    (folder / "sweep.json").unlink()
    (folder / "journal.jsonl").write_text(
        "".join((folder / "journal.jsonl").read_text().splitlines(True)[:-1])
    )
    assert kinds(night("the bug", names="ab", builds=["image:nightly"])) == ["new_failure"] * 2


def test_a_killed_sweep_does_not_go_on_with_the_old_commit_of_a_branch(night, repo):
    with pytest.raises(KeyboardInterrupt):
        night(None, killed, names="ab", builds=[f"{repo}@night"])
    moved = commit(repo, {})
    resumed = night(
        lambda plan: "the bug" if moved in plan.scenario.build else None, names="ab", builds=[f"{repo}@night"]
    )
    assert kinds(resumed) == ["new_failure"] * 2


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
    assert len(night("the bug", names="ab").standing) == 2


def test_a_loss_stays_standing_when_prune_follows_a_crashed_night(night, bench):
    for outcome in (kv(100), kv(50), "the bug"):
        night(outcome)
    for folder in expired(bench.store, 0):
        remove(folder)
    after = night(kv(50))
    assert (kinds(after), len(after.standing)) == (["fixed"], 1)


def test_prune_names_a_store_that_it_cannot_write(night, bench, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    for _ in range(3):
        night({"metrics": Metrics()})
    [folder, *_] = expired(bench.store, 0)
    monkeypatch.setattr("os.unlink", refuse)
    with pytest.raises(InputError, match="Read-only file system; make the store writable"):
        remove(folder)


def test_a_loss_after_our_own_weights_changed_is_neither_green_nor_the_builds_fault(night):
    def ran(matches, fixtures):
        return night({"metrics": Metrics(fusions={"all_reduce": matches}), "fixtures": fixtures})

    ran(5, "old")
    for _ in range(2):
        upgrade = ran(1, "new")
        assert (upgrade.outcome, kinds(upgrade), upgrade.accepted) == ("untested", [], [])
    assert "vrepro's own weights" in upgrade.untestable[0].title
    assert len(ran(5, "new").accepted) == 1
    assert kinds(ran(1, "new")) == ["regressed"]


@pytest.mark.parametrize("fixtures", [None, "old"])
def test_the_kv_cache_is_compared_whatever_the_weights(night, fixtures):
    night(kv(100, command=["vllm"], fixtures=fixtures))
    upgrade = night(kv(50, command=["vllm"], fixtures="new"))
    assert (kinds(upgrade), upgrade.accepted) == (["regressed"], [])
