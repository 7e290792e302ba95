"""What a triage takes from a report: its safe settings, its failure, and its text from GitHub."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.harness.diagnose.logs import traceback
from tests.support.command import ROOT, vrepro
from vrepro.builds.spec import PINNED_RELEASE
from vrepro.diagnose import diagnose_bytes
from vrepro.errors import InputError, UntestableError
from vrepro.records import Failure, Result
from vrepro.search.triage.github import fetch_issue, saved_issue
from vrepro.search.triage.reading import corrects_the_report
from vrepro.search.triage.symptom import read_symptom

SERVE = "vllm serve org/m -tp 2"


VARIABLES = [
    *("LD_PRELOAD=x", "PYTHONPATH=x", "PATH=x", "BASH_ENV=x", "VREPRO_X=x", "HF_ENDPOINT=x", "HOME=x"),
    *("VLLM_PLUGINS=x", "VLLM_CACHE_ROOT=1", "VLLM_ALLOW_INSECURE_SERIALIZATION=1", "VLLM_NO_USAGE_STATS=0"),
    *("TORCH_LOGS_OUT=name", "TORCH_LOGS_OUT=1", "TRITON_CACHE_MANAGER=x", "HSA_TOOLS_LIB=x", "AITER_NEW=1"),
    *("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1", "VLLM_NEW=1", "VLLM_PORT=80", "VLLM_KV_CACHE_LAYOUT=a/b"),
    *("HSA_NO_SCRATCH_RECLAIM=name", "NCCL_DEBUG=name"),
]
FLAGS = [
    *(
        "--trust-remote-code",
        "--trust",
        "--tr",
        "--no-no-trust-remote-code",
        "--worker-cls a",
        "--worker-c 1",
    ),
    *("--download-dir 1", "--chat-template a", "--new-flag 1", "--tokenizer ../a"),
    *("--distributed-executor-backend ray", "--seed=--trust-remote-code", "--reasoning-parser a.b"),
    *("-cc.cache_dir=a", "-cc.new=1", "-cc.inductor_passes.a=b", "--hf-overrides.auto_map.A=b"),
    *("-sc.model=/a", "-sc.model=a.B", "--profiler-config.profiler=torch", "-cc.custom_ops+ b,c/d"),
]


@pytest.mark.parametrize(
    "text",
    [
        *(f"{variable} {SERVE}" for variable in VARIABLES),
        *(f"{SERVE} {flag}" for flag in FLAGS),
        f"docker run some/vllm:1 {SERVE}",
        f"{SERVE}\nlm_eval --model local-completions --tasks humaneval",
    ],
)
def test_what_could_load_code_or_write_files_needs_trust(read, text):
    report = read(text)
    assert report.scenario == read(SERVE).scenario
    assert any(note.startswith("left out") for note in report.notes)
    assert read(text, trust=True).scenario != report.scenario


def test_an_ordinary_command_loses_nothing(read):
    text = """VLLM_ROCM_USE_AITER=1 VLLM_KV_CACHE_LAYOUT=HND NCCL_DEBUG=INFO HSA_NO_SCRATCH_RECLAIM=1 \\
      PYTORCH_ALLOC_CONF=expandable_segments:True HSA_OVERRIDE_GFX_VERSION=9.4.2 \\
      vllm serve /models/m --served-model-name org/m --reasoning-parser glm45 --max-model-len 32k \\
      --distributed-executor-backend mp --no-enable-prefix-caching --seed -1 --kv-cache-dtype fp8 \\
      -cc '{"custom_ops": ["-rms_norm"], "cudagraph_mode": "FULL", "pass_config": {"fuse_norm": true}}' \\
      -sc '{"model": "org/draft-1.5", "num_speculative_tokens": 3}' --hf-overrides.rope.factor=4.0
    vllm bench serve --num-prompts 9"""
    assert read(text).scenario == read(text, trust=True).scenario


RECIPE = {"VLLM_ROCM_USE_AITER": "1", "HSA_NO_SCRATCH_RECLAIM": "1", "--reasoning-parser": "big"}
RECIPE |= {"--tensor-parallel-size": "8", "--block-size": "64", "--moe-backend": "aiter"}


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("Big-9 hangs.", {}),
        ("vllm serve /data/Big-9 ... --seed 1", {"--seed": "1"}),
        ("acme/Big-9-FP8 hangs on MI300X.", {"--tensor-parallel-size": "4", "--block-size": "1"}),
        (
            "mine/Big-9-AWQ hangs at TP2, block size 16.",
            {"--tensor-parallel-size": "2", "--block-size": "16"},
        ),
        ("Big-9 hangs with DP4.", {"--tensor-parallel-size": None, "--data-parallel-size": "4"}),
        ("Big-9 hangs with AITER off.", {"VLLM_ROCM_USE_AITER": "0", "--moe-backend": None}),
        ("Big-9 hangs. `--block-size 64` fixes it.", {"--block-size": None}),
    ],
)
def test_what_a_report_states_lies_over_the_recipe(read, text, changes):
    assert read(text).settings == {name: value for name, value in (RECIPE | changes).items() if value}


def test_a_whole_command_gets_nothing_from_the_recipe(read):
    assert read("vllm serve acme/Big-9 --seed 1").settings == {"--seed": "1"}


@pytest.mark.parametrize(("layers", "gpus"), [(32, 1), (160, 2), (900, 8)])
def test_without_a_recipe_the_gpus_fit_the_model_and_the_prompt_its_context(read, tmp_path, layers, gpus):
    config = {"hidden_size": 8192, "intermediate_size": 16384, "max_position_embeddings": 9000}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    scenario = read("org/Odd-7B hangs on MI300X above 8k tokens.", hf_config=str(tmp_path)).scenario
    assert (scenario["needs"]["gpus"], scenario["steps"][0]["requests"]["prompt_tokens"]) == (gpus, 8984)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("# hipErrorIllegalAddress at the first step", "gpu_memory_fault"),
        ("It ends in hipErrorInvalidDeviceFunction.", "gpu_error"),
        ("It OOMs.", "out_of_memory"),
        ("The accuracy is fine, but it hangs.", "stall"),
    ],
)
def test_a_failure_that_is_only_named(text, kind):
    assert read_symptom(text).kind == kind


@pytest.mark.slow
def test_until_read_says_what_came_from_where_and_runs_nothing(tmp_path):
    text = f"GLM-5-FP8 hangs on vLLM {PINNED_RELEASE} with an FP8 KV cache."
    done = vrepro("triage", "-", "--until", "read", "--json", stdin=text, cwd=tmp_path, HF_HUB_OFFLINE="1")
    answer = json.loads(done.stdout)
    sources = {one["name"]: one["source"] for one in answer["understood"]}
    assert (done.returncode, answer["build"], answer["runs"]) == (0, PINNED_RELEASE, [])
    assert (sources["--kv-cache-dtype"], sources["VLLM_ROCM_USE_AITER"]) == (
        "the text, line 1",
        "vLLM's recipe",
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "env"),
    [
        (f"- vLLM: main, `VLLM_ROCM_USE_AITER=1`\n```\n{SERVE}\n```", {"VLLM_ROCM_USE_AITER": "1"}),
        (f"As a workaround, set `VLLM_ROCM_USE_AITER=1`.\n```\n{SERVE}\n```", None),
        (
            f"I tried `VLLM_ROCM_USE_AITER=1`.\n```\nVLLM_ROCM_USE_AITER=0 {SERVE}\n```",
            {"VLLM_ROCM_USE_AITER": "0"},
        ),
    ],
)
def test_the_aiter_switch_may_stand_apart_from_the_command(read, text, env):
    assert read(text).scenario.get("env") == env


def test_collect_env_outranks_a_sentence(read):
    collected = "Environment Variables\n==============================\nVLLM_ROCM_USE_AITER=1"
    report = read(f"I also tried `VLLM_ROCM_USE_AITER=0`.\n```\n{collected}\n```\n```\n{SERVE}\n```")
    assert report.scenario["env"] == {"VLLM_ROCM_USE_AITER": "1"}


@pytest.mark.parametrize(("gpus", "is_noted"), [("MI300X", True), ("8x MI300X", False)])
def test_a_missing_number_of_gpus_is_noted(read, gpus, is_noted):
    notes = read(f"deepseek-ai/DeepSeek-R1 dies on {gpus}.").notes
    assert any("no number of GPUs" in note for note in notes) == is_noted


def test_a_strangers_commit_is_not_the_saved_build(read):
    report = read(f"vLLM Version: 0.29.1rc1.dev187+gaf1c01499\n{SERVE}")
    assert (report.reported.commit, report.scenario.get("build")) == ("af1c01499", None)


def test_the_users_corrections_become_part_of_the_scenario(read):
    settings = ["model=org/n", "flags.tensor-parallel-size=4", "env.A=1", "env.HF_TOKEN=x", "dry.rank=1"]
    corrections = list(filter(corrects_the_report, settings))
    scenario = read("vllm serve s3://bucket/m -tp 2", model="org/n", corrections=corrections).scenario
    assert [scenario[key] for key in ("model", "needs", "env")] == ["org/n", {"gpus": 4}, {"A": "1"}]


def test_a_model_behind_a_url_is_refused(read):
    with pytest.raises(InputError, match="--trust"):
        read("vllm serve s3://bucket/m -tp 2")


LONG = "ValueError: No layout satisfies every supported set: [1, 2]"


@pytest.mark.parametrize(
    ("reported", "ours", "is_same"),
    [
        (f"It exits with `{LONG}`, twice.", LONG, True),
        ("# [Bug]: ValueError: No layout satisfies every supported set", LONG, True),
        (f"RuntimeError: Worker failed with error '{LONG[12:]}', please check the stack trace", LONG, True),
        (f"```\nKeyError: 'a'\n```\nand then\n```\n{LONG}\n```", LONG, True),
        (traceback(["vllm/a.py:run", "vllm/b.py:outer"], LONG), LONG, True),
        (traceback(["vllm/a.py:run", "vllm/b.py:elsewhere"], LONG), LONG, False),
        (LONG.replace("Value", "Type"), LONG, False),
        (LONG.replace("layout", "backend"), LONG, False),
        ("AssertionError: wrong", "AssertionError: wrong", False),
        (traceback(["vllm/b.py:inner"], "AssertionError: wrong"), "AssertionError: wrong", True),
        ("It crashes.", LONG, False),
        (f"RuntimeError: Worker failed with error '{LONG[12:47]}\nset: [1, 2]'", LONG, True),
        (f"RuntimeError: Worker failed with error '{LONG[12:47]}\ndtype'", LONG, False),
        ("It raises `OddLayerError`.", "OddLayerError: which one?", True),
        ("It raises `OddLayerError`.", LONG, False),
        ("It raises `NotImplementedError`.", "NotImplementedError: anything", False),
        (f"I first saw this, which was solved by upgrading:\n```\n{LONG}\n```\nNow it hangs.", LONG, False),
        (f"```\n{LONG}\n```\nThat one is tracked in #12. Mine:\n```\nKeyError: 'a'\n```", LONG, False),
        (f"Unlike #5 (`{LONG}`), it hangs.", LONG, False),
        (f"With TP2 I get a different error:\n```\n{LONG}\n```", LONG, False),
        (f"It hangs.\n## Related issues\n```\n{LONG}\n```", LONG, False),
        (f"# A KeyError at start\n```\n{LONG}\n```\n```\nKeyError: 'a'\n```", LONG, False),
        (f"It hangs.\n\n| Hypothesis | Test | Result |\n|-|-|-|\n| a | TP2 | `{LONG}` |", LONG, False),
        (f"I hit the error of #123 first:\n```\n{LONG}\n```\nWith its patch, it hangs.", LONG, False),
        (f"```\n{LONG}\n```\n(This is #123.) What I report is a hang.", LONG, False),
        (f"The first error\n```\n{LONG}\n```\nis gone, but now\n```\nKeyError: 'a'\n```", LONG, False),
        (f"It dies, see also #123:\n```\n{LONG}\n```", LONG, True),
        (f"It hangs and dies, similar to #123:\n```\n{LONG}\n```", LONG, True),
        (f"It was fixed in #5, but I still get:\n```\n{LONG}\n```", LONG, True),
        (f"The layout is fixed at 64.\n```\n{LONG}\n```", LONG, True),
    ],
)
def test_the_reported_failure_and_no_other(reported, ours, is_same):
    log = traceback(["vllm/a.py:run", "vllm/b.py:outer", "vllm/b.py:inner"], ours)
    failure = Failure.of(diagnose_bytes(log.encode(), failed=True).cause, None)
    assert read_symptom(reported).shows_in(Result.model_construct(verdict="fail", failure=failure)) == is_same


@pytest.fixture
def github(monkeypatch):
    """A mock on loopback. Fill the mapping with a status and a body for each path."""
    answers = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.get(self.path.replace("per_page=100&", ""), (404, {}))
            answers["token"] = self.headers["Authorization"]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("GITHUB_API_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GITHUB_TOKEN", "made-up")
        yield answers
        server.shutdown()


ISSUE, PATH = "https://github.com/o/r/issues/5", "/repos/o/r/issues/5"


def test_an_issue_is_its_title_its_body_and_its_authors_comments(github):
    author, other = {"login": "a", "id": 1}, {"login": "b", "id": 2}
    github[PATH] = 200, {"title": "It dies", "body": SERVE, "user": author, "comments": 101}
    github[f"{PATH}/comments?page=1"] = 200, [{"user": other, "body": "me too"}] * 100
    github[f"{PATH}/comments?page=2"] = 200, [{"user": author, "body": "the log"}]
    link, text = fetch_issue(f"{ISSUE}#issuecomment-1")
    assert (link, text.decode()) == (ISSUE, f"# It dies\n\n{ISSUE}\n\n{SERVE}\n\nthe log")
    assert github["token"] == "Bearer made-up"


def test_the_json_of_gh_reads_as_the_issue():
    comments = [{"author": {"login": login}, "body": f"by {login}"} for login in "ba"]
    issue = {"title": "It dies", "body": SERVE, "author": {"login": "a"}, "comments": comments, "url": ISSUE}
    link, text = saved_issue(json.dumps(issue).encode("utf-16"))
    assert (link, text.decode()) == (ISSUE, f"# It dies\n\n{ISSUE}\n\n{SERVE}\n\nby a")
    assert saved_issue(b'{"level": "error"}') == (None, b'{"level": "error"}')


@pytest.mark.parametrize(
    ("answer", "error", "said"),
    [
        ((404, {}), InputError, "no issue"),
        ((403, {}), UntestableError, "403"),
        ((200, []), UntestableError, "no issue"),
    ],
)
def test_githubs_refusals_name_the_fix(github, answer, error, said):
    github[PATH] = answer
    with pytest.raises(error, match=said):
        fetch_issue(ISSUE)


@pytest.mark.slow
def test_the_command_reads_a_url_and_refuses_a_report_without_a_model(github, tmp_path):
    github[PATH] = 200, {"title": "It dies", "body": None, "user": {}, "comments": 0}
    done = vrepro("triage", ISSUE, "--results", tmp_path / "results")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, []) and "--set model=" in done.stderr
    with pytest.raises(InputError, match="no GitHub issue"):
        fetch_issue("https://github.com/o/r")


def test_a_command_after_another_issues_link_is_no_failure_that_was_set_aside():
    symptom = read_symptom((ROOT / "examples/reports/glm-boot.md").read_text())
    assert symptom.causes and not symptom.set_aside
