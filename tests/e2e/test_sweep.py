"""Sweeps through real Ray, and their site in Chromium."""

import json
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from tests.support.bench import Bench
from tests.support.command import ROOT, users_env, vrepro
from tests.support.nights import Nights, kv
from tests.support.repositories import STAND_IN_SERVER, commit
from tests.support.site import Page, crawl
from vrepro.records import BuildRecord, Metrics, StepRecord
from vrepro.report.site.pages import write_site

pytestmark = pytest.mark.slow

HOSTILE = "<script>document.title = 'ran'</script>"
MAIN = "vllm/entrypoints/cli/main.py"


@pytest.fixture(scope="module")
def sweep(ray_address):
    def sweep(store, *words):
        done = vrepro("sweep", *words, "--json", "--results", store, "--address", ray_address)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, json.loads(done.stdout)

    return sweep


@pytest.fixture(scope="module")
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def nights(sweep, webhook, tmp_path_factory):
    """Two sweeps at once on a sound commit, and then one after a crash and a loss of KV cache came in."""
    folder = tmp_path_factory.mktemp("nights")
    (folder / "probe.py").write_text("import vllm.layer")
    (folder / "probe.yaml").write_text("{name: probe, steps: [{script: probe.py}]}")
    (folder / "served.yaml").write_text("{name: served, model: m}")
    commit(folder / "vllm", STAND_IN_SERVER | {"vllm/layer.py": ""})
    options = ["--build", f"{folder}/vllm@HEAD", "--webhook", f"http://127.0.0.1:{webhook.server_port}/"]
    with ThreadPoolExecutor() as pool:
        quiet = list(
            pool.map(
                lambda name: sweep(folder / "results", folder / name, *options), ["probe.yaml", "served.yaml"]
            )
        )
    culprits = [
        commit(folder / "vllm", {"vllm/layer.py": f"raise ValueError({HOSTILE!r})"}),
        commit(folder / "vllm", {MAIN: STAND_IN_SERVER[MAIN].replace("12.50", "10.00")}),
    ]
    return folder / "results", quiet, sweep(folder / "results", folder, *options, "--bisect"), culprits


def test_a_night_hands_over_the_culprits_and_only_news_is_posted(nights, webhook):
    _, quiet, (code, night), culprits = nights
    assert [(code, night["changes"]) for code, night in quiet] == [(0, [])] * 2
    found = [(change["scenario"], change["change"], change["culprit"]) for change in night["changes"]]
    assert (code, found) == (1, [("probe", "new_failure", culprits[0]), ("served", "regressed", culprits[1])])
    [post] = webhook.posts
    assert "1 new failure, 1 regressed" in post["text"] and "<script>" not in post["text"]


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        env = users_env(TMPDIR="/tmp")  # Chromium's socket does not fit in a long one
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), env=env, args=quiet)


def test_a_copy_of_the_site_works_in_light_and_dark(nights, browser, tmp_path):
    store, _, _, culprits = nights
    crawl(shutil.copytree(store / "report", tmp_path / "site", symlinks=True))
    page, asked, backgrounds = browser.new_page(), [], set()
    page.on("request", lambda request: asked.append(request.url))
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.goto((tmp_path / "site/index.html").as_uri())
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    expect(page.locator("h1")).to_have_text("1 new failure, 1 regressed")
    expect(page.locator("figure", has_text="KV cache, GiB").locator("circle")).to_have_count(2)
    page.get_by_role("link", name="bisect", exact=True).first.click()
    expect(page.locator("h3")).to_contain_text(culprits[0])
    page.go_back()
    page.locator(".square.fail").click()
    expect(page.locator("pre.log mark")).to_contain_text(HOSTILE)
    expect(page.locator(".phases")).to_contain_text("script-1")
    assert page.locator("script").count() == 0
    assert len(backgrounds) == 2 and all(url.startswith("file:") for url in asked)


@pytest.fixture(scope="module")
def crowded_site(nights, tmp_path_factory):
    """The real nights, and then many made-up ones with long names, long failures and long answers."""
    folder = tmp_path_factory.mktemp("crowded")
    night = Nights(Bench(shutil.copytree(nights[0], folder / "results")), folder)

    def answers(right):
        asked = {"step": "s", "question": "q" * 900, "reply": "r" * 900, "counts_as_correct": right}
        step = StepRecord(name="s", kind="eval", verdict="pass", metrics={"accuracy": int(right)})
        return kv(
            100, steps=[step], files={"questions.jsonl": [asked | {"key": str(at)} for at in range(40)]}
        )

    names = ["a-scenario-with-a-name-that-goes-on-and-on-and-on"]
    night(answers(True), "E" * 400, names=names, builds=["0.2.0"], against="0.1.0")
    for day, outcome in enumerate([*[answers(True)] * 20, "E" * 400, answers(False)], 1):
        night(outcome, names=names, builds=[f"image:rocm/vllm-dev:nightly_main_202612{day:02}"])
    for version in ("W" * 60, "夜" * 60):
        wide = {"metrics": Metrics(kv_cache_tokens=123_456_789_012, throughput=9_999_999)}
        night(wide | {"build": BuildRecord(spec="0.2.0", version=version)}, names=["wide"], against="0.2.0")
    return write_site(folder / "results")[0]


TEXTS_OUTSIDE_THEIR_PLOTS = """texts => texts.filter(text => {
    const inner = text.getBoundingClientRect(), outer = text.closest('svg').getBoundingClientRect();
    return inner.left < outer.left || inner.right > outer.right
        || inner.top < outer.top || inner.bottom > outer.bottom;
}).map(text => text.textContent)"""


def test_no_text_leaves_its_plot(crowded_site, browser):
    page, count = browser.new_page(), 0
    for path in (crowded_site, *crowded_site.parent.glob("scenarios/*.html")):
        page.goto(path.as_uri())
        assert page.locator("svg text").evaluate_all(TEXTS_OUTSIDE_THEIR_PLOTS) == [], path.name
        count += page.locator("svg text").count()
    assert count > 60


@pytest.mark.parametrize("kind", ["gate", "sweep", "bisect"])
def test_on_a_phone_each_runs_cause_is_in_view(crowded_site, browser, kind):
    page, causes = browser.new_page(viewport={"width": 390, "height": 800}), []
    for path in crowded_site.parent.glob(f"searches/{kind}-*.html"):
        page.goto(path.as_uri())
        causes += [cell.bounding_box() for cell in page.locator(".runs .words:visible").all()]
    assert causes and all(0 <= box["x"] <= 390 - box["width"] for box in causes)


@pytest.mark.parametrize("width", [390, 1280])
def test_no_page_is_wider_than_the_screen_and_last_night_is_in_view(crowded_site, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    pages = sorted(path for path in crawl(crowded_site.parent) if path.suffix == ".html")
    # Most made-up nights are alike, so one page of each size stands for them.
    for path in {(path.parent, path.stat().st_size // 200): path for path in pages}.values():
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path.name
    page.goto(crowded_site.as_uri())
    last_night = page.locator(".grid th", has_text="20261222"), page.locator(".square.regressed").first
    last_position = page.locator("figure", has_text="KV cache").first.locator(".position").last
    for element in (*last_night, page.locator(".grid th", has_text="a-scenario"), last_position):
        box = element.bounding_box()
        assert 0 <= box["x"] <= width - box["width"]


@pytest.mark.parametrize("name", ["probe", "served"])
def test_the_command_on_a_failed_runs_page_fails_the_same_way(ray_address, tmp_path, name):
    crash = "raise KeyError('the indexer')"
    commit(tmp_path / "vllm", STAND_IN_SERVER | {MAIN: crash})
    (tmp_path / "probe.py").write_text("import helper")
    (tmp_path / "helper.py").write_text("import vllm.entrypoints.cli.main")
    keys = {"probe": "steps: [{script: probe.py}]", "served": "model: m"}[name]
    (tmp_path / "a.yaml").write_text(
        f"{{name: {name}, {keys}, needs: {{gpus: 8}}, profiles: {{mini: {{needs: null}}}}}}"
    )
    words = ("run", "a.yaml", "--profile=mini", "--build=vllm@HEAD", "--json")
    first = json.loads(vrepro(*words, cwd=tmp_path, RAY_ADDRESS=ray_address).stdout)
    shown = Page(write_site(tmp_path / "results")[0].parent / "runs" / f"{first['id']}.html")
    (tmp_path / "helper.py").unlink()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    program, *words = shlex.split(shown.texts("command")[0])
    again = json.loads(vrepro(*words, "--json", cwd=elsewhere, RAY_ADDRESS=ray_address).stdout)
    assert (program, again["verdict"], again["profile"]) == ("vrepro", "fail", "mini")
    assert again["failure"]["signature"] == first["failure"]["signature"]
    assert any("inputs/" in link for link in shown.links) == (name == "probe")


@pytest.mark.extended
def test_a_collapse_on_real_vllm_stops_early_and_shows_the_flips(sweep, tmp_path):
    words = ["deepseek-gsm8k", "--profile=mini", "--backend=upstream", "--retries=0"]
    words += ["--set=steps.0.eval.limit=30", "--set=steps.0.eval.concurrency=15"]
    code, sound = sweep(tmp_path, *words)
    assert (code, sound["changes"]) == (0, []) and sound["runs"][0]["steps"][1]["metrics"]["tokens"] > 50
    code, broken = sweep(tmp_path, *words, "--patch", ROOT / "scenarios/patches/shared-expert-dispatch.patch")
    [run], (_, regression) = broken["runs"], broken["changes"]
    assert (code, run["verdict"], regression["change"]) == (1, "fail", "regressed")
    assert run["metrics"]["accuracy"] < 0.2 and run["steps"][0]["metrics"]["questions"] < 30
    assert regression["flipped"][0]["before"] != regression["flipped"][0]["after"]


def test_a_listed_exit_code_excuses_no_other_and_a_named_token_is_stored_nowhere(ray_address, tmp_path):
    commit(tmp_path / "vllm", {"vllm/__init__.py": ""})
    (tmp_path / "token.txt").write_text("q7Made0Up1For2This3\n")
    (tmp_path / "probe.py").write_text(
        "import sys\nprint(open('token.txt').read())\nsys.exit(int(sys.argv[1]))"
    )
    (tmp_path / "a.yaml").write_text(
        "{name: a, build: ./vllm, steps: [{script: {path: probe.py, args: [3]}}]}"
    )

    def sweep(*words):
        return vrepro("sweep", "a.yaml", "--retries=0", *words, cwd=tmp_path, RAY_ADDRESS=ray_address)

    said = sweep().stdout
    (tmp_path / "known-bugs.yaml").write_text(said[said.index("bugs:\n") :].partition("\n\n")[0])
    assert [sweep().returncode, sweep("--set=steps.0.script.args=[4]").returncode] == [0, 1]
    stored = (file for file in (tmp_path / "results").rglob("*") if file.is_file())
    assert not [file for file in stored if b"Made0Up" in file.read_bytes()]


def test_a_gate_on_real_vllm_prints_a_table_and_junit(ray_address, tmp_path):
    patch = ROOT / "scenarios/patches/shared-expert-dispatch.patch"
    words = [
        "shared-expert-routing",
        "--profile=mini",
        "--backend=upstream",
        "--against=0.36.0",
        "--patch",
        patch,
        "--retries=0",
    ]
    done = vrepro("sweep", *words, "--junit=gate.xml", "--address", ray_address, cwd=tmp_path)
    assert done.returncode == 1 and "| pass | fail | WORSE: " in done.stdout, done.stderr
    assert 'failures="1"' in (tmp_path / "gate.xml").read_text()


def test_each_shipped_entry_excuses_its_bug_on_the_pinned_release(sweep, tmp_path):
    listed = ROOT / "scenarios/known/bugs.yaml"
    names = {bug["scenario"] for bug in yaml.safe_load(listed.read_text())["bugs"]}
    code, night = sweep(tmp_path, *names, "--profile=mini", "--known", listed)
    assert (code, night["unseen"], {one["scenario"] for one in night["known"]}) == (0, [], names)


def test_the_bundled_backend_does_not_hide_a_bug_of_the_release(sweep, tmp_path):
    # Once 0.30.0 has booted, the memory check finds its other bug, which is not this test's subject.
    options = ("--profile=mini", "--build=0.30.0", "--retries=0", "--set=memory_check=false")
    code, night = sweep(tmp_path, "glm-boot", *options)
    verdicts = {run["backend"]: run["verdict"] for run in night["runs"]}
    assert (code, verdicts) == (1, {"bundled": "pass", "upstream": "fail"})
    assert "record_logical_topk_ready" in night["changes"][0]["title"]


@pytest.mark.extended
def test_real_releases_as_nights(sweep, tmp_path):
    def night(build, *more):
        words = ["glm-boot", "indexer-kv-size", "--profile=mini", "--backend=upstream", "--retries=0"]
        words += ["--set=expect=null"]  # With no bound on the cache, only the baseline shows its loss.
        changes = sweep(tmp_path, *words, "--build", build, *more)[1]["changes"]
        return {(change["scenario"], change["change"], change["culprit"]) for change in changes}

    night("0.30.0")
    assert ("glm-boot", "fixed", None) in night("0.31.0")
    assert ("indexer-kv-size", "improved", None) in night("0.32.0")
    assert night("0.32.0") == set()
    assert ("indexer-kv-size", "regressed", "0.31.0") in night("0.31.0", "--bisect")
    assert ("glm-boot", "new_failure", "0.30.0") in night("0.30.0", "--bisect")
