"""What a triage takes from a report: its safe settings, its failure, and its text from GitHub."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.harness.diagnose.logs import traceback
from tests.support.command import vrepro
from vrepro.diagnose import diagnose_bytes
from vrepro.errors import InputError, UntestableError
from vrepro.importer import Choices
from vrepro.records import Failure, Result
from vrepro.search.triage.github import fetch_issue
from vrepro.search.triage.reading import corrects_the_report, read_report
from vrepro.search.triage.symptom import read_symptom

SERVE = "vllm serve org/m -tp 2"


def read(text, trust=False):
    return read_report(text.encode(), Choices(guesses=True), trust=trust)


VARIABLES = [
    *(
        "LD_PRELOAD=x",
        "PYTHONPATH=x",
        "PATH=x",
        "BASH_ENV=x",
        "VREPRO_EMULATION=x",
        "HF_ENDPOINT=x",
        "HOME=x",
    ),
    *("VLLM_PLUGINS=x", "VLLM_NCCL_SO_PATH=x", "VLLM_LOGGING_CONFIG_PATH=1", "VLLM_CACHE_ROOT=x"),
    *("VLLM_ALLOW_INSECURE_SERIALIZATION=1", "VLLM_NO_USAGE_STATS=0", "TRITON_CACHE_MANAGER=x"),
    *("HSA_TOOLS_LIB=x", "NCCL_DEBUG_FILE=x", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1", "VLLM_NEW=/x"),
    *("VLLM_NEW=os.system", "VLLM_NEW=os:system", "VLLM_NEW=..", "VLLM_NEW=10.0.0.1"),
]
FLAGS = [
    *("--trust-remote-code", "--trust", "--tr", "--worker-cls a", "--worker-ext a", "--middleware a"),
    *("--tool-parser-plugin a", "--download-dir a", "--chat-template a", "--config a", "--new-flag a/b"),
    *("--distributed-executor-backend ray", "--new-flag=--trust-remote-code", "--tokenizer ../a", "--uds a"),
    *("--logits-processors a", '--kv-transfer-config \'{"kv_connector": "A"}\'', "--master-a a"),
    *("-cc.cache_dir=a", "-cc.backend=a.b", "-cc.inductor_passes.a=b", "--hf-overrides.auto_map.A=b"),
    *("-sc.model=/a", "-sc.model=a.B", "--spec-model a.B"),
    *("--x-config.a.b_path=c", "--profiler-config.profiler=torch", "--x-config.a+ b,c/d"),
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
def test_what_could_load_code_or_write_files_needs_trust(text):
    report = read(text)
    assert report.scenario == read(SERVE).scenario
    assert report.withheld and report.withheld[0] in report.notes[-1]
    assert read(text, trust=True).scenario != report.scenario


def test_an_ordinary_recipe_loses_nothing():
    text = """VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=1 VLLM_ROCM_QUICK_REDUCE_QUANTIZATION=INT4 NCCL_DEBUG=INFO \\
      PYTORCH_ALLOC_CONF=expandable_segments:True HSA_OVERRIDE_GFX_VERSION=9.4.2 \\
      VLLM_DISABLE_COMPILE_CACHE=1 \\
      vllm serve /models/m --served-model-name org/m --gpu-memory-utilization 0.9 --reasoning-parser glm45 \\
      --distributed-executor-backend mp --no-enable-prefix-caching --seed -1 --tool-call-parser glm47 \\
      -cc '{"custom_ops": ["-rms_norm"], "splitting_ops": ["vllm::attention"], "pass_config": {"a": true}}' \\
      -sc '{"model": "org/draft-1.5", "num_speculative_tokens": 3}' --disable-log-stats --max-model-len 32k
    vllm bench serve --num-prompts 9"""
    assert read(text).scenario == read(text, trust=True).scenario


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
def test_the_aiter_switch_may_stand_apart_from_the_command(text, env):
    assert read(text).scenario.get("env") == env


def test_collect_env_outranks_a_sentence():
    collected = "Environment Variables\n==============================\nVLLM_ROCM_USE_AITER=1"
    report = read(f"I also tried `VLLM_ROCM_USE_AITER=0`.\n```\n{collected}\n```\n```\n{SERVE}\n```")
    assert report.scenario["env"] == {"VLLM_ROCM_USE_AITER": "1"}


@pytest.mark.parametrize(("gpus", "is_noted"), [("MI300X", True), ("8x MI300X", False)])
def test_a_missing_number_of_gpus_is_noted(gpus, is_noted):
    notes = read(f"deepseek-ai/DeepSeek-R1 dies on {gpus}.").notes
    assert any("no number of GPUs" in note for note in notes) == is_noted


def test_a_variable_that_removes_the_failure_is_not_guessed():
    text = "org/Model-7B dies with VLLM_A=1.\nSetting VLLM_B=0 eliminates it."
    assert read(text).scenario["env"] == {"VLLM_A": "1"}


def test_a_strangers_commit_is_not_the_saved_build():
    report = read(f"vLLM Version: 0.29.1rc1.dev187+gaf1c01499\n{SERVE}")
    assert (report.reported.commit, report.scenario.get("build")) == ("af1c01499", None)


def test_the_users_corrections_become_part_of_the_scenario():
    settings = ["model=org/n", "flags.tensor-parallel-size=4", "env.A=1", "env.HF_TOKEN=x", "dry.rank=1"]
    corrections = list(filter(corrects_the_report, settings))
    choices = Choices(guesses=True, model="org/n")
    scenario = read_report(b"vllm serve s3://bucket/m -tp 2", choices, corrections=corrections).scenario
    assert [scenario[key] for key in ("model", "needs", "env")] == ["org/n", {"gpus": 4}, {"A": "1"}]


def test_a_model_behind_a_url_is_refused():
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
            status, body = answers.get(self.path.partition("?")[0], (404, {}))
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
    github[PATH] = 200, {"title": "It dies", "body": SERVE, "user": author, "comments": 2}
    github[f"{PATH}/comments"] = 200, [{"user": other, "body": "me too"}, {"user": author, "body": "the log"}]
    link, text = fetch_issue(f"{ISSUE}#issuecomment-1")
    assert (link, text.decode()) == (ISSUE, f"# It dies\n\n{ISSUE}\n\n{SERVE}\n\nthe log")
    assert github["token"] == "Bearer made-up"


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


def test_the_command_reads_a_url_and_refuses_a_report_without_a_model(github, tmp_path):
    github[PATH] = 200, {"title": "It dies", "body": None, "user": {}, "comments": 0}
    done = vrepro("triage", ISSUE, "--results", tmp_path / "results")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, []) and "--set model=" in done.stderr
    with pytest.raises(InputError, match="no GitHub issue"):
        fetch_issue("https://github.com/o/r")
