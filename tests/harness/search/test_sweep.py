"""Nights of made-up results: what is news, what is known, and which run is the baseline."""

import json
import random
import time
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.support.command import vrepro
from tests.support.nights import killed, kinds, kv
from vrepro.errors import InputError
from vrepro.nights.known import load_known_bugs
from vrepro.nights.retention import expired
from vrepro.records import Hardware, Metrics, StepRecord
from vrepro.report.site.pages import write_site
from vrepro.report.sweep import sweep_markdown
from vrepro.store.baselines import accept
from vrepro.store.index import INDEX_FILE, Index


def step(kind, figures, **files):
    record = StepRecord(name="s", kind=kind, verdict="pass", metrics=figures)
    return {"steps": [record], "files": {f"{name}.jsonl": records for name, records in files.items()}}


def answers(wrong):
    def record(at):
        return {"step": "s", "key": f"t/{at}", "question": {"text": f"Q{at}"}, "reply": str(at in wrong)}

    records = [record(at) | {"counts_as_correct": at not in wrong} for at in range(200)]
    return step("eval", {"accuracy": 1 - len(wrong) / 200}, questions=records)


def speed(*rounds):
    return step("bench", {"throughput": sum(rounds) / len(rounds), "rounds": {"throughput": rounds}})


def test_a_failure_is_new_once_then_standing_then_fixed(night):
    assert night(None).outcome == "no_worse"
    broken = night("the bug", builds=["0.2.0"])
    assert (broken.outcome, kinds(broken), broken.changes[0].since_build) == (
        "worse",
        ["new_failure"],
        "0.1.0",
    )
    again = night("the bug")
    assert (again.outcome, again.changes, len(again.standing), len(again.cells[0].runs)) == (
        "worse",
        [],
        1,
        1,
    )
    assert night("cannot test").outcome == "untested"
    assert kinds(night("another bug")) == ["new_failure"]
    assert kinds(night(None)) == ["fixed"]
    assert kinds(night("the bug")) == ["new_failure"]


def test_a_retry_never_hides_a_crash_and_a_flaky_one_is_news_once(night):
    first = night("the bug", None)
    assert (first.outcome, first.flaky[0].failed, first.flaky[0].tries, first.accepted) == ("worse", 1, 2, [])
    assert kinds(night(None)) == []
    later = night("the bug", None)
    assert (later.outcome, later.changes, later.flaky[0].failed, later.flaky[0].tries) == ("worse", [], 2, 5)


def test_a_slow_slide_does_not_drag_the_baseline(night):
    seen = [kinds(night(kv(gib))) for gib in (100, 99.4, 98.8, 98.8, 98.2, 97.6, 100)]
    assert seen == [[], [], ["regressed"], [], [], ["regressed"], ["improved"]]


def test_a_gain_becomes_the_baseline_and_a_loss_stands_until_accepted(night, bench):
    night(kv(232))
    assert night(kv(262)).accepted
    assert night(kv(232)).changes[0].title == "KV cache fell from 262 to 232 GiB (-11.5%)"
    standing = night(kv(232))
    assert (standing.outcome, standing.changes, len(standing.standing)) == ("worse", [], 1)
    accept(bench.store / standing.cells[0].runs[0], "user")
    assert night(kv(232)).outcome == "no_worse"


def test_a_baseline_never_crosses_hardware_or_content(night):
    night(kv(262))
    assert kinds(night(kv(100, hardware=Hardware(gpu="real", gpus=8, device="MI355X")))) == []
    assert kinds(night(kv(100), settings=["flags.block-size=64"])) == []
    assert kinds(night(kv(250), settings=["gates.kv_cache=5%", "about=other words"])) == []
    assert kinds(night(kv(100), settings=["about=other words"])) == ["regressed"]


def test_each_build_of_a_sweep_is_held_against_itself(night):
    def by_build(plan):
        return "the bug" if plan.scenario.build == "0.1.0" else kv(int(plan.scenario.build[2]) * 100)

    assert kinds(night(by_build, builds=["0.1.0", "0.2.0", "0.3.0"])) == ["new_failure"]
    again = night(by_build, builds=["0.1.0", "0.2.0", "0.3.0"])
    assert (again.changes, [one.build for one in again.standing]) == ([], ["0.1.0"])


def test_accuracy_is_held_question_by_question(night, bench):
    night(answers(range(10)))
    assert kinds(night(answers(range(4, 15)))) == []
    assert bench.plans[0].baselines["CPU"]["s"]["t/10"] is True
    [change] = night(answers(range(25))).changes
    assert (change.change, change.before, change.after) == ("regressed", 0.95, pytest.approx(0.875))
    assert [(flip.question, flip.was_right) for flip in change.flipped[:1]] == [("Q10", True)]


def test_logprob_drift_ignores_a_few_outliers(night):
    def logprobs(*values):
        return step("logprobs", {"mean_logprob": 0}, logprobs=[{"step": "s", "logprobs": values}])

    nights = [logprobs(-1, -2, -3), logprobs(-1.01, -2, -9), logprobs(-0.5, -1, -2), logprobs(-1, -2, -3)]
    assert [kinds(night(one)) for one in nights] == [[], [], ["regressed"], ["improved"]]


def test_speed_must_move_by_more_than_its_noise_twice(night):
    night(speed(100, 101, 99))
    assert kinds(night(speed(50, 120, 70))) == []
    assert kinds(night(speed(70, 71, 69), speed(100, 99, 98))) == []
    assert kinds(night(speed(70, 71, 69))) == ["regressed"]


def test_another_backend_is_noticed_without_failing_the_night(night):
    night({"backends": {"attention": "A"}})
    moved = night({"backends": {"attention": "B"}})
    assert (moved.outcome, [notice.title for notice in moved.notices]) == ("no_worse", ["attention: A → B"])
    assert night({"backends": {"attention": "B"}}).notices == []


def test_known_bugs_carry_their_links_and_a_wrong_file_names_its_line(night, tmp_path):
    file = tmp_path / "known.yaml"
    file.write_bytes("\ufeffbugs:\r\n  - {title: the bug, links: 'https://example.org/1'}\r\n".encode())
    listed = night("the\N{NO-BREAK SPACE}bug", known=file)
    assert (listed.outcome, listed.known[0].links) == ("no_worse", ["https://example.org/1"])
    file.write_text("bugs:\n  - {titel: the bug}\n")
    with pytest.raises(InputError, match=r"known.yaml:2.*did you mean 'title'"):
        load_known_bugs([file])


@pytest.mark.parametrize(("newest", "again"), [("0.10.0", "b"), ("0.11.0", "ab")])
def test_a_killed_sweep_goes_on_only_while_its_build_is_the_same(night, bench, monkeypatch, newest, again):
    monkeypatch.setattr("vrepro.builds.releases.list_releases", lambda: ["0.10.0", "0.11.0rc1", "0.9.0"])
    with pytest.raises(KeyboardInterrupt):
        night("the bug", killed, names="ab", builds=["latest"], retries=0)
    monkeypatch.setattr("vrepro.builds.releases.list_releases", lambda: [newest])
    resumed = night(None, names="ab", builds=["latest"], retries=0)
    assert (resumed.builds, kinds(resumed)) == ({"latest": newest}, ["new_failure"] * (again == "b"))
    assert [(plan.scenario.name, plan.scenario.build) for plan in bench.plans] == [
        (one, newest) for one in again
    ]


def test_the_longest_goes_first_and_what_does_not_fit_is_named(night, bench):
    night(None, names="abc")
    for seconds, file in zip(
        (5, 50, 5000),
        sorted(bench.store.glob("*/result.json"), key=lambda file: file.parent.name[16]),
        strict=True,
    ):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"seconds": seconds}))
    short = night(None, names="abc", seconds=100)
    assert [plan.scenario.name for plan in bench.plans] == ["b", "a"]
    assert [(remark.scenario, "time was up" in remark.title) for remark in short.untestable] == [("c", True)]


@pytest.mark.parametrize(
    ("first", "second", "culprit"), [("0.1.0", "0.9.0", "0.6.0"), ("0.9.0", "0.1.0", "0.5.0")]
)
def test_bisect_names_the_first_build_with_each_change(night, monkeypatch, first, second, culprit):
    def behave(plan):
        is_new = int(plan.scenario.build[2]) >= 6
        return {
            "a": "the bug" if is_new else None,
            "b": "the bug" if is_new else None,
            "c": kv(100 + 50 * is_new),
        }[plan.scenario.name]

    monkeypatch.setattr(
        "vrepro.search.bisect.history.list_releases", lambda: [f"0.{minor}.0" for minor in range(10)]
    )
    night(behave, names="abc", builds=[first])
    changes = night(behave, names="abc", builds=[second], bisect=True).changes
    assert [change.culprit for change in changes] == [culprit] * 3
    assert len({change.bisect for change in changes}) == 2


def test_the_index_follows_the_folders_and_names_what_it_cannot_read(night, bench):
    runs = [night(kv(100)).cells[0].runs[0] for _ in range(3)]
    (bench.store / runs[1] / "result.json").write_text('{"format": 1')
    (bench.store / runs[2] / "result.json").write_text('{"format": 2}')
    for _ in range(2):
        index = Index(bench.store)
        assert (
            [entry.id for entry in index.entries()]
            == [entry.id for entry in index.baselines().values()]
            == runs[:1]
        )
        assert sorted(("damaged" in text, "newer vrepro" in text) for text in index.problems()) == [
            (False, True),
            (True, False),
        ]
        index.close()
        (bench.store / INDEX_FILE).write_bytes(random.Random(0).randbytes(5000))
    done = vrepro("baseline", "--json", "--results", bench.store)
    assert (json.loads(done.stdout)[0]["id"], runs[1] in done.stderr) == (runs[0], True)


def test_retention_keeps_the_baseline_and_the_last_night(night, bench):
    runs = [night(kv(100)).cells[0].runs[0] for _ in range(3)]
    assert expired(bench.store, 1) == []
    time.sleep(0.02)
    assert [folder.name for folder in expired(bench.store, 0) if folder.parent == bench.store] == runs[1:2]


def test_a_log_line_stays_text_in_every_report(night, bench):
    sweep = night("<script>alert(1)</script> ]]> \x0b [a](javascript:b) | `c`")
    (bench.store / sweep.cells[0].runs[0] / "server.log").write_text("</pre><script>alert(2)</script>")
    folder = write_site(bench.store)[0].parent
    pages = "".join(page.read_text() for page in folder.rglob("*.html"))
    assert "<script" not in pages and "&lt;script&gt;alert(2)" in pages
    html = MarkdownIt().render(sweep_markdown(sweep))
    assert "<script" not in html and "href" not in html and "&lt;script&gt;" in html
    junit = ElementTree.parse(folder / "junit.xml")
    assert junit.find(".//script") is None and "<script>" in junit.find(".//failure").get("message")


def test_a_fall_from_aiter_and_a_lost_fusion_are_regressions(night):
    def ran(experts, matches):
        return {"kernels": {"experts": experts}, "metrics": Metrics(fusions={"all_reduce": matches})}

    night(ran(["AiterExperts", "aiter.fused_moe"], 5))
    assert night(ran(["AiterUnquantizedExperts", "aiter.fused_moe"], 5)).outcome == "no_worse"
    worse = night(ran(["TritonExperts"], 1))
    assert (worse.outcome, kinds(worse).count("regressed")) == ("worse", 2)
    assert any("experts fell from AITER" in change.title for change in worse.changes)


def test_a_fusion_that_gives_way_to_a_larger_one_is_no_regression(night):
    night({"metrics": Metrics(fusions={"small": 8, "large": 0})})
    assert "regressed" not in kinds(night({"metrics": Metrics(fusions={"small": 0, "large": 15})}))
