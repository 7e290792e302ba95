"""Sweeps through real Ray, and their site in Chromium."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.command import ROOT, users_env, vrepro
from tests.support.repositories import STAND_IN_SERVER, commit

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


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_site_works_from_its_folder_in_light_and_dark(nights):
    store, _, _, culprits = nights
    with sync_playwright() as playwright:
        env = users_env(TMPDIR="/tmp")  # Chromium's socket does not fit in a long one
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), env=env)
        page, asked, backgrounds = browser.new_page(), [], set()
        page.on("request", lambda request: asked.append(request.url))
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.goto((store / "report/index.html").as_uri())
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        expect(page.locator("h1")).to_have_text("1 new failure, 1 regressed")
        expect(page.locator("figure", has_text="KV cache").locator("circle")).to_have_count(2)
        page.get_by_role("link", name="bisect", exact=True).first.click()
        expect(page.locator("h3")).to_contain_text(culprits[0])
        page.go_back()
        page.locator(".square.fail").click()
        expect(page.locator("pre.log")).to_contain_text(HOSTILE)
        expect(page.locator(".phases")).to_contain_text("script-1")
        assert page.locator("script").count() == 0
        browser.close()
    assert len(backgrounds) == 2 and all(url.startswith("file:") for url in asked)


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


def test_a_gate_on_real_vllm_prints_a_table_and_junit(ray_address, tmp_path):
    patch = ROOT / "scenarios/patches/shared-expert-dispatch.patch"
    words = ["shared-expert-routing", "--against=0.35.0", "--patch", patch, "--retries=0"]
    done = vrepro("sweep", *words, "--junit=gate.xml", "--address", ray_address, cwd=tmp_path)
    assert done.returncode == 1 and "| pass | fail | WORSE: " in done.stdout, done.stderr
    assert 'failures="1"' in (tmp_path / "gate.xml").read_text()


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
        changes = sweep(tmp_path, *words, "--build", build, *more)[1]["changes"]
        return {(change["scenario"], change["change"], change["culprit"]) for change in changes}

    night("0.30.0")
    assert ("glm-boot", "fixed", None) in night("0.31.0")
    assert ("indexer-kv-size", "improved", None) in night("0.32.0")
    assert night("0.32.0") == set()
    assert ("indexer-kv-size", "regressed", "0.31.0") in night("0.31.0", "--bisect")
    assert ("glm-boot", "new_failure", "0.30.0") in night("0.30.0", "--bisect")
