"""The site of made-up nights: what its pages say, and that it is whole."""

import re
import shutil
from datetime import UTC, datetime

import pytest

from tests.support.command import vrepro
from tests.support.nights import kv
from tests.support.repositories import commit
from tests.support.site import Page, crawl
from vrepro.diagnose import make_cause
from vrepro.process.tools import git
from vrepro.records import BuildRecord, Failure, Hardware, Metrics
from vrepro.report.site.pages import write_site
from vrepro.runs import Plan
from vrepro.scenario import parse_scenario
from vrepro.search.bisect.result import BisectResult, RunRecord
from vrepro.search.triage.result import Reported, Triage, TriageRun

pytestmark = pytest.mark.slow


@pytest.fixture
def page(bench):
    def page(name="index"):
        return Page(write_site(bench.store)[0].parent / f"{name}.html")

    return page


def store_search(bench, name, file, document):
    (bench.store / "searches" / name).mkdir(parents=True)
    (bench.store / "searches" / name / file).write_text(document.model_dump_json())


def test_a_copy_has_no_dead_link_and_reaches_every_night(night, bench, tmp_path):
    nights = [night(outcome) for outcome in [kv(100), "the bug", kv(90), *[kv(90)] * 20]]
    night("the bug", builds=["0.2.0"], against="0.1.0")
    (bench.store / nights[1].cells[0].runs[0] / "odd #name?.log").write_text("words")
    found = crawl(shutil.copytree(write_site(bench.store)[0].parent, tmp_path / "copy", symlinks=True))
    assert {f"{one.id}.html" for one in nights} | {"odd #name?.log"} <= {path.name for path in found}
    assert vrepro("prune", "--days", "0", "--results", bench.store).returncode == 0
    left = crawl(shutil.copytree(bench.store / "report", tmp_path / "pruned", symlinks=True))
    assert len(left) < len(found) / 4 and not list(tmp_path.glob("pruned/runs/*/odd*"))


def test_a_log_opens_at_a_crash_in_its_middle(night, bench, page):
    [run] = night("ValueError: the shapes differ", retries=0).cells[0].runs
    lines = [f"line {number}" for number in range(100_000)]
    lines[50_000] = "(Worker pid=7) ERROR ValueError: the shapes differ"
    (bench.store / run / "server.log").write_text("\n".join(lines))
    shown = page(f"runs/{run}")
    assert shown.texts("mark") == [lines[50_000]] and shown.texts("log")[0].startswith("line 49990")
    assert f"{run}/server.log" in shown.links and run in shown.text


def test_a_fall_leads_to_what_it_was_compared_with(night, page):
    def tokens(count):
        return {"metrics": Metrics(kv_cache_gib=100, kv_cache_tokens=count)}

    before, after = night(tokens(1000)), night(tokens(972), builds=["0.2.0"])
    shown = page(f"runs/{after.cells[0].runs[0]}")
    assert "KV cache fell from 1,000 to 972 tokens (-2.8%)" in shown.text and "worse" in shown.texts("h1")[0]
    assert {f"../runs/{before.cells[0].runs[0]}.html", f"../searches/{after.id}.html"} <= set(shown.links)
    assert "KV cache, tokens" in page().texts("figcaption")


def test_a_page_written_during_a_sweep_learns_of_its_night(night, bench, page):
    def second(_):
        write_site(bench.store)
        return kv(50)

    night(kv(100), names="ab")
    run = night(kv(50), second, names="ab").cells[0].runs[0]
    assert "KV cache fell" in page(f"runs/{run}").text


def test_a_plot_has_one_position_a_night_and_marks_crashes_and_edits(night, page):
    night(kv(100), builds=["0.1.0"])
    night("the bug", builds=["0.2.0"], retries=2)
    night(kv(100), builds=["0.3.0"])
    night(kv(50), builds=["0.4.0"], settings=["flags.block-size=64"])
    shown = page()
    labels = [text.split() for text in shown.texts("text", "build")]
    assert [build for build, _ in labels] == ["0.1.0", "0.2.0", "0.3.0", "0.4.0"]
    assert all(re.fullmatch(r"\d\d-\d\d", day) for _, day in labels)
    assert (shown.texts("text", "mark"), len(shown.texts("circle")), len(shown.texts("edit"))) == (
        ["✗"],
        3,
        1,
    )


def test_runs_of_no_night_are_dots_in_the_order_of_their_versions(bench, page):
    scenario = parse_scenario("{name: toy, model: m}").resolve()
    builds = [
        BuildRecord(spec="0.35.0", version="0.35.0", commit="ced6857af" * 4 + "0123"),
        BuildRecord(spec="0.9.0", version="0.9.0", patches=["fix.patch"]),
        BuildRecord(spec="/src/vllm", version="0.30.1.dev7+gabc", commit="abc"),
        BuildRecord(spec="/src/vllm", version="0.0.0.dev0+g123456789", commit="1234567890" * 4),
    ]
    for build in builds:
        bench.behaviour = lambda *_, build=build: kv(100, build=build)
        bench.run(Plan(scenario, "full"), None, None)
    shown = page("scenarios/toy")
    names = [text.split()[0] for text in shown.texts("text", "build")]
    assert names == ["123456789", "0.9.0*", "0.30.1.dev7", "0.35.0"] and not shown.texts("polyline")


@pytest.mark.parametrize(
    ("branch", "name"), [("main", "main {}"), ("rocm/a-branch-with-a-long-name", "rocm/a-bra…-long-name")]
)
def test_a_night_on_a_branch_is_plotted_under_that_branch(night, page, tmp_path, branch, name):
    head = commit(tmp_path / "vllm", {"vllm/__init__.py": ""})
    git(tmp_path / "vllm", "branch", "-M", branch)
    night(kv(100), builds=[f"{tmp_path}/vllm@{branch}"])
    assert page().texts("text", "build")[0].rpartition(" ")[0] == name.format(head[:9])


def test_a_scenarios_runs_say_which_regressed_and_which_are_a_gates(night, page):
    night(kv(100))
    night(kv(50), retries=0)
    gate = night(None, "the bug", builds=["0.2.0"], against="0.1.0", retries=0)
    rows = [" ".join(cell.split()) for cell in page("scenarios/toy").texts("td")]
    assert list(zip(rows[1::6], rows[2::6], strict=True)) == [
        ("fail", "gate, the change"),
        ("pass", "gate, the base"),
        ("regressed", "night"),
        ("pass, accepted", "night"),
    ]
    assert f"searches/{gate.id}.html" in page().links
    shown = page(f"searches/{gate.id}")
    assert dict(zip(shown.texts("dt"), shown.texts("dd"), strict=True)) == {
        "the change": "0.2.0",
        "the base": "0.1.0",
    }


def test_only_the_plot_of_the_metric_that_fell_marks_the_regression(night, page):
    for tokens in (1000, 900):
        night({"metrics": Metrics(kv_cache_gib=100, kv_cache_tokens=tokens, boot_seconds=5)})
    marked = [("↓" in figure, "tokens" in figure) for figure in page().texts("figure")]
    assert marked == [(False, False), (True, True), (False, False)]


def test_accuracy_says_what_was_scored_and_real_gpus_have_their_own_row(night, page):
    scored = {"metrics": Metrics(accuracy=1, accuracy_label="generated word problems, not GSM8K")}
    night(scored | {"hardware": Hardware(gpu="described", described="MI355X", device="cpu")})
    night({"hardware": Hardware(gpu="real", gpus=8, device="MI355X")})
    night("cannot run")
    shown = page()
    assert shown.texts("figcaption") == ["Accuracy on generated word problems, not GSM8K"]
    rows = [" ".join(row.split()) for row in shown.texts("tr")[1:]]
    assert rows == ["toyfull, upstream, 8×MI355X ✓ ?", "toyfull, upstream, MI355X described on CPU ✓"]


def test_each_square_stands_under_its_build(night, page):
    def behave(plan):
        return "the bug" if plan.scenario.build == "0.1.0" else None

    night(behave, builds=["0.1.0", "0.2.0"])
    last = night(behave, builds=["0.2.0", "0.1.0"])
    shown = page()
    assert [text[-5:] for text in shown.texts("th")[1:5]] == ["0.1.0", "0.2.0", "0.2.0", "0.1.0"]
    assert shown.texts("square") == ["✗", "✓", "✓", "✗"]
    assert [text.split()[-1] for text in page(f"searches/{last.id}").texts("td", "fail")] == ["fail"]


@pytest.mark.parametrize(
    ("builds", "label"),
    [
        ((), "0.35.0"),
        (["image:rocm/vllm-dev:nightly_main_20261225"], "nightly_main_20261225"),
        (["https://example.org/vllm@0123456789abcdef0123"], "012345678"),
    ],
)
def test_a_night_is_labelled_with_its_version_or_tag_and_its_time(night, page, builds, label):
    for _ in range(2):
        night(
            lambda plan: {"build": BuildRecord(spec=plan.scenario.build or "default", version="0.35.0")},
            builds=builds,
        )
    heading = page().texts("th")[1]
    assert label in heading and ":" in heading.partition(label)[0]


def test_a_dry_night_is_marked(night, page, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    night.text = "model: m, hf_config: config.json"
    night(None, profile="dry")
    assert page().texts("badge")[0].startswith("A dry night: real shapes and no values")


def test_a_run_shows_its_deviations_kernels_and_fault(night, page):
    fault = Failure.of(
        make_cause("gpu_memory_fault", "a load in _slots", excerpt="64 bytes past the end"), "s"
    )
    facts = {"failure": fault, "deviations": ["tp is 1, not 8"], "kernels": {"experts": ["AiterExperts"]}}
    text = page(f"runs/{night(facts).cells[0].runs[0]}").text
    assert all(
        words in text for words in ("64 bytes past the end", "tp is 1, not 8", "experts: AiterExperts")
    )


@pytest.mark.parametrize(
    ("confirmation", "tone", "words"),
    [
        ("refuted", "note", "still bad with this commit reverted"),
        ("does_not_revert", "good", "does not revert cleanly"),
    ],
)
def test_a_bisect_is_told_as_on_the_terminal(bench, page, confirmation, tone, words):
    run = RunRecord(
        id="gone",
        stage="search",
        build="b" * 40,
        verdict="pass",
        sign="good",
        value=0.9484457922668689,
        seconds=1,
    )
    about = {
        "scenario": "toy",
        "profile": "mini",
        "backend": "upstream",
        "journal": "",
        "reason": "",
        "runs": [run],
    }
    found = {
        "outcome": "found",
        "culprit": "a" * 40,
        "confidence": 0.996,
        "find": "culprit",
        "good": "1",
        "bad": "2",
    }
    answer = BisectResult(
        **about, **found, confirmation=confirmation, marked_nodes={"node-3": "it alone fails"}
    )
    store_search(bench, "bisect-toy-0", "bisect.json", answer)
    shown = page("searches/bisect-toy-0")
    assert (
        words in shown.texts("card", tone)[0]
        and "0.9484" in shown.texts("td")
        and "_revert" not in shown.text
    )
    assert "node-3: it alone fails" in shown.text and " UTC" in shown.texts("quiet")[0]


def test_a_culprit_is_a_sentence_also_when_tonight_is_older(night, page, monkeypatch):
    def behave(plan):
        return "the bug" if plan.scenario.build < "0.4.0" else None

    monkeypatch.setattr(
        "vrepro.search.bisect.history.list_releases", lambda: [f"0.{at}.0" for at in range(10)]
    )
    night(behave, builds=["0.9.0"])
    night(behave, builds=["0.1.0"], bisect=True)
    assert page().texts("b") == [
        "Tonight's build is the older one. 0.3.0 is the last build like it, and 0.4.0 fixed this."
    ]
    [bisect] = [link for link in page().links if "bisect-" in link][:1]
    runs = [link for link in page(bisect.removesuffix(".html")).links if link.startswith("../runs/")]
    assert runs and all(f"../{bisect}" in page(run[3:].removesuffix(".html")).links for run in runs)


def test_a_gate_and_a_triage_have_pages(night, bench, page):
    gate = night(lambda plan: kv(100 / int(plan.scenario.build[2])), builds=["0.2.0"], against="0.1.0")
    assert "WORSE: KV cache fell from 100 to 50 GiB (-50.0%)" in page(f"searches/{gate.id}").texts("td")
    run = TriageRun(
        id=gate.cells[0].runs[0],
        stage="reproduce",
        build="0.2.0",
        method="dry",
        verdict="pass",
        shows_it=False,
        seconds=1,
    )
    about = {
        "name": "toy",
        "started": datetime.now(UTC),
        "reported": Reported(title="<b>hang</b>", link="javascript:1"),
    }
    store_search(
        bench,
        "triage-toy-0",
        "triage.json",
        Triage(**about, outcome="not_reproduced", next_step="Run it on real GPUs.", runs=[run]),
    )
    shown = page("searches/triage-toy-0")
    assert "Run it on real GPUs." in shown.texts("card", "note")[0] and "<b>hang</b>" in shown.texts("dd")
    assert "javascript:1" not in shown.links
    assert {f"{gate.id}.html", "triage-toy-0.html"} <= {path.name for path in crawl(bench.store / "report")}


@pytest.mark.parametrize(
    "fields",
    [
        {"posted_scenario": "name: toy\n", "posted_command": "vrepro run scenario.yaml --profile dry"},
        {"scenario_text": "name: toy\n", "command": "vrepro run '/my runs/s.yaml' --profile dry"},
    ],
)
def test_a_triages_command_needs_only_files_of_the_site(bench, page, fields):
    about = {"name": "toy", "started": datetime.now(UTC), "reported": Reported(), "outcome": "reproduced"}
    triage = Triage(**about, **fields, scenario="/my runs/s.yaml", markdown="**Reproduced.**")
    store_search(bench, "triage-toy-0", "triage.json", triage)
    shown = page("searches/triage-toy-0")
    assert shown.texts("command") == ["vrepro run scenario.yaml --profile dry", "**Reproduced.**"]
    saved = {path.name: path.read_text() for path in crawl(write_site(bench.store)[0].parent)}
    assert (saved["scenario.yaml"], saved["comment.md"]) == ("name: toy\n", "**Reproduced.**")


def test_a_scenario_of_the_first_release_is_published_with_its_profile_and_no_secret(night, bench):
    night.text += ", profiles: {mini: {}}"
    [run] = night(None, profile="mini").cells[0].runs
    (bench.store / run / "scenario.yaml").write_text(
        "name: toy\nsteps:\n- script:\n    args:\n    - --api-key\n    - s3cr3t-value\n"
    )
    text = (write_site(bench.store)[0].parent / "runs" / run / "scenario.yaml").read_text()
    assert "s3cr3t" not in text and text.endswith("profile: mini\n")
