"""Settings in a report's sentences, lists and tables."""

import pytest

from tests.support.small_build import small_known
from vrepro.importer import Choices, import_paste
from vrepro.importer.settings import settings_of, spelled

COMMAND = "```\nvllm serve org/Odd-7B -tp 2\n```\n"
TP, AITER = "--tensor-parallel-size", "VLLM_ROCM_USE_AITER"


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    known = small_known(tmp_path_factory.mktemp("build"))
    choices = Choices(guesses=True, last_resort="other", known=lambda machine: known)
    return lambda text: import_paste(text.encode(), choices)


@pytest.mark.parametrize(
    ("text", "failing", "working"),
    [
        (
            "It crashes with TP8 + EP, MTP 3 and an FP8 KV cache, but works in eager mode.",
            f'{TP} 8, --enable-expert-parallel, --speculative-config {{"method": "mtp", '
            '"num_speculative_tokens": 3}, --kv-cache-dtype fp8',
            ["--enforce-eager"],
        ),
        (
            "With `--block-size 1` it dies, with `--block-size 64` it works.",
            "--block-size 1",
            ["--block-size 64"],
        ),
        ("Disabling AITER or passing --seed 1 avoids it.", f"{AITER}=1", [f"{AITER}=0", "--seed 1"]),
        (f"{AITER}_MOE=0 fixes it", f"{AITER}=1", [f"{AITER}_MOE=0"]),
        ("It does not happen without `--enforce-eager`.", "--enforce-eager", ["without --enforce-eager"]),
        (
            "We use --max-num-seqs 32, and it hangs. I tried --seed 1, which did not help.",
            "--max-num-seqs 32",
            [],
        ),
        ("I cannot avoid `--seed 1`; the layout is fixed at `--block-size 8`.", "--block-size 8", []),
        (
            f"It sets {AITER}=0.\n- `--seed 1` — does not fix it\n- `{AITER}=0` — fixes it",
            f"{AITER}=1",
            [f"{AITER}=0"],
        ),
        ("After a `pip install a`, it runs. It dies at TP2.", f"{TP} 2", []),
        ("To avoid OOM we have good reasons for `--seed 1`. Nothing works at TP2.", f"--seed 1, {TP} 2", []),
        ("It hangs at TP2 unless I pass `--seed 1`.", f"{TP} 2", ["--seed 1"]),
        ("Going from TP8 to TP4 fixes it.", f"{TP} 8", [f"{TP} 4"]),
        (
            "ROCM_AITER_FA works, TRITON_ATTN dies.",
            "--attention-backend TRITON_ATTN",
            ["--attention-backend ROCM_AITER_FA"],
        ),
        ("It starts fine with TP4, then crashes.", f"{TP} 4", []),
        ("Short prompts work with a fp8 KV cache, but long ones do not.", "--kv-cache-dtype fp8", []),
        (
            "FULL_DECODE_ONLY faults; PIECEWISE is fine.",
            '--compilation-config {"cudagraph_mode": "FULL_DECODE_ONLY"}',
            ['--compilation-config {"cudagraph_mode": "PIECEWISE"}'],
        ),
        ("It dies with fuse_norm=true.", '--compilation-config {"pass_config": {"fuse_norm": true}}', []),
        ("vLLM picks ROCM_AITER_FA, and dies.", f"{AITER}=1", []),
        ("It worked on v0.34.0, and hangs with CUDA graphs disabled.", "--enforce-eager", ["vLLM 0.34.0"]),
        (
            "It dies with -cc &#39;{&quot;cudagraph_mode&quot;: 2}&#39;",
            '--compilation-config {"cudagraph_mode": 2}',
            [],
        ),
        (
            """It dies with `-cc '{"max_cudagraph_capture_size": N, "a": 1}'`""",
            '--compilation-config {"a": 1}',
            [],
        ),
        (
            "## Settings\n- **Prefix caching**: off\n- MoE backend: Triton\n- max model len: 131,072\n"
            "## Workaround\n- `VLLM_KV_CACHE_LAYOUT=HND`",
            "--no-enable-prefix-caching, --moe-backend triton, --max-model-len 131072",
            ["VLLM_KV_CACHE_LAYOUT=HND"],
        ),
        (
            "| Layout | DP=4, EP=4 |\n|-|-|\n| Attention | TRITON_ATTN |",
            "--data-parallel-size 4, --enable-expert-parallel, --attention-backend TRITON_ATTN",
            [],
        ),
        (
            "| TP | AITER | Result |\n|-|-|-|\n| 4 | on | OK |\n| 8 | on | crash |",
            f"{TP} 8, {AITER}=1",
            [f"{TP} 4, {AITER}=1"],
        ),
        ("| | Failing | Working |\n|-|-|-|\n| Block size | 1 | 16 |", "--block-size 1", ["--block-size 16"]),
        (
            f"# TRITON_ATTN dies with MTP\n{COMMAND}",
            f'{TP} 2, --speculative-config {{"method": "mtp", "num_speculative_tokens": 1}}, '
            "--attention-backend TRITON_ATTN",
            [],
        ),
        (f"{COMMAND}The MTP layer and AITER play no part, on 8x MI300X at TP4.", f"{TP} 2", []),
        (
            f"{COMMAND}Its variables:\n```\n{AITER}=1\n```\nThis helps:\n```\nexport {AITER}=0\n```",
            f"{TP} 2, {AITER}=1",
            [f"{AITER}=0"],
        ),
        (f"This works:\n{COMMAND}This crashes:\n{COMMAND.replace('2', '4')}", f"{TP} 4", [f"{TP} 2"]),
        (f"This works:\n{COMMAND}Adding `--seed 1` breaks it.", f"{TP} 2, --seed 1", ["without --seed"]),
        ("vllm serve org/Odd-7B -tp N --seed 1 --block-size <size>", "--seed 1", []),
        ("```\nvllm serve org/Odd-7B --seed 1 -cc '{\"a\": oops'\n```", "--seed 1", []),
    ],
)
def test_the_set_up_that_fails_and_those_that_work(imported, text, failing, working):
    found = imported(text)
    ours = ", ".join(spelled(*setting) for setting in settings_of(found.scenario).items())
    assert sorted(ours.split(", ")) == sorted(failing.split(", "))
    ways = found.prose.workarounds
    assert [
        (one.release and f"vLLM {one.release}") or ", ".join(map(str, one.changes)) for one in ways
    ] == working


@pytest.mark.parametrize(
    "unused",
    ["--no-such-flag", "foo_bar=2", "VLLM_KV_CACHE_LAYOUT", "Batch size: 64", "--seed N", "--block-size 8"],
)
def test_what_looks_like_a_setting_and_is_not_used_gets_a_note(imported, unused):
    notes = imported(f"vllm serve org/Odd-7B --block-size 1\n\n- {unused}").notes
    assert any(note.startswith("not used") and unused in note for note in notes)


def test_a_secret_in_a_sentence_goes_nowhere(imported):
    found = imported(f"{COMMAND}It has VLLM_API_KEY=swordfish1. Maybe VLLM_API_KEY=swordfish2 would do.")
    assert "swordfish" not in str([found.scenario, found.notes])
    working = imported(f"{COMMAND}This works:\n{COMMAND.replace('vllm', 'HF_TOKEN=swordfish3 vllm')}")
    assert working.prose.workarounds and "swordfish" not in str(working.prose)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        *((text, 4096) for text in ("over 4,096 tokens", "a 4096-token input", "ISL=4096, OSL=9000")),
        *((text, 8192) for text in ("prompts longer than 8k", "at 8K context", "input length: 8192")),
        ("Prompts under 1000 tokens are fine", 1000),
        ("after generating 2000 tokens", 0),
        ("max batched tokens of 8192 tokens", 0),
    ],
)
def test_a_prompts_length(imported, text, tokens):
    steps = imported(f"It faults: {text}.").scenario.get("steps", [])
    assert sum(step["requests"]["prompt_tokens"] for step in steps) == tokens * 5 // 4


@pytest.mark.parametrize(
    ("text", "version", "commit"),
    [
        ("### vLLM version\n\n0.34.0", "0.34.0", None),
        ("**Version**\n`v0.33.1`", "0.33.1", None),
        ("### Commit\n\n```\n7c1d90ab2ffe\n```", "None", "7c1d90ab2ffe"),
        ("AITER 0.11.3.dev2+gabcdef123\n\nA nightly (v0.31.1.dev54+g7c1d90ab2)", "0.31.1.dev54", "7c1d90ab2"),
        ("vLLM 0.29.0 is fine, and vLLM 0.30.0 dies.", "0.30.0", None),
    ],
)
def test_a_version_or_a_commit(imported, text, version, commit):
    machine = imported(text).machine
    assert (str(machine.version), machine.commit) == (version, commit)


@pytest.mark.parametrize("pair", ["KV-write/paged-read", "prefill/decode-only", "FP8-weights/BF16-cache"])
def test_two_words_and_a_slash_are_no_model(imported, pair):
    assert imported(f"It hangs in the {pair} path.").scenario["model"] == "other"
