import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vrepro.errors import InputError
from vrepro.importer import MAX_BYTES, import_paste

CASES = Path(__file__).parents[1] / "cases"
SERVE = "vllm serve org/m -tp 2 --enforce-eager"
SECRET = "made-up-secret-value"


def scenario(text):
    return import_paste(text.encode()).scenario


# Every one of these says the same: org/m, A=1, two ranks, eager.
SAME = {
    "prefix": f"A=1 {SERVE}",
    "export": f"export A=1\n{SERVE}",
    "export later": f"A=1\nB=2 C=3\nexport A; {SERVE}\nexport D=4",
    "export on the same line": f"export A=1 {SERVE}",
    "unset": f"export A=1 B=2\nunset B\n{SERVE}",
    "set -a": f"set -a\nA=1\nset +a\nB=2\n{SERVE}",
    "subshell": f"(export B=2)\n(\nexport A=1\n{SERVE}\n)",
    "wrappers": f"export B=2\nsudo -E env -u B A=1 nohup numactl -N 0 timeout 1h /venv/bin/{SERVE} &",
    "list": f"cd /app && export A=1 && {SERVE} 2>&1 | tee log",
    "after a pipeline": f"export A=1\ncat a | cat | cat\n{SERVE} > log",
    "redirection in the middle": "A=1 vllm serve org/m >log 2>&1 -tp 2 --enforce-eager",
    "model last": "A=1 vllm serve --tp=2 --enforce-eager org/m",
    "module": "A=1 python3 -u -m vllm.entrypoints.openai.api_server --model=org/m -tp 2 --enforce_eager",
    "variables": 'O=org; N=m\nX="--enforce-eager"\nA=1 vllm serve $O/${N} -tp ${TP:-$((1 + 1))} $X ${U:+--x}',
    "trimmed": 'P=/data/org/m.tar\nP=${P#/*/}\n: "${T:=2}"\nA=1 vllm serve "${P%.*}" -tp $T --enforce-eager',
    "array": 'ARGS=(\n  -tp 2  # two\n)\nARGS+=(--enforce-eager)\nA=1 vllm serve org/m "${ARGS[@]}"',
    "function": 'start() {\n  local m=$1\n  ls\n  vllm serve "$m" -tp 2 --enforce-eager\n}\n'
    "export A=1\nstart org/m",
    "function never called": f"function start {{\n  A=1 {SERVE}\n}}",
    "bash -c": f"export A=1\nbash -lc '{SERVE}'",
    "script in a heredoc": f"cat > run.sh <<'EOF'\nexport A=1\n{SERVE}\nEOF",
    "other heredoc": f"python - <<'EOF' &\nvllm serve other/m --x 1\nEOF\nA=1 {SERVE}",
    "prompts": f"(env) me@box:~/a$ export A=1\nroot@c0ffee:/app# {SERVE}\nINFO it's up (pid 3",
    "root prompt": f"# export A=1\n# {SERVE}",
    "second prompt": "$ A=1 vllm serve org/m \\\n> -tp 2 \\\n> --enforce-eager",
    "trace": f"+ export A=1\n+ {SERVE}",
    "commented out": f"# vllm serve old/m -tp 8\nA=1 {SERVE}",
    "gaps": "A=1 \\\n\nvllm serve org/m \\ # why\n\n  # --x 1 \\\n  -tp 2 \\\n  --enforce-eager \\\n",
    "lost backslashes": "A=1 vllm serve org/m\n  -tp 2\n  --enforce-eager",
    "joined lines": "A=1 vllm serve org/m \\ -tp 2 \\   --enforce-eager",
    "dangling backslash": f"A=1 {SERVE} \\\n\nThen it hangs.\n",
    "typography": "export A=“1”\nvllm\u00a0serve ‘org/m’\u200b —tensor-parallel-size 2 –-enforce-eager",
    "inline code": f"I ran `A=1 {SERVE}` and it's stuck.",
    "label": f"Command: A=1 {SERVE}",
    "quoted fence": "> ```sh\n> A=1 vllm serve org/m \\\n>   -tp 2 --enforce-eager\n> ```",
    "glued fences": "```A=1 vllm serve org/m \\\n -tp 2 --enforce-eager```\nIt's stuck.",
    "list item": f"1. export A=1\n2. Run: {SERVE}",
    "twice": f"export A=1\n{SERVE}\n{SERVE}",
    "report": f"""vllm serve hangs when it's busy
<details>

```text
VLLM_TARGET=rocm
python version : 3.12 (main
for each GPU (8)
```
</details>

1. Set this, if you don't have it:
   ```bash
   export A=1
   ```
2. Run `vllm serve` like so:
   ~~~
   {SERVE}
   ~~~
```python
vllm = LLM("x")
```
""",
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_one_command(name):
    assert scenario(SAME[name]) == {
        "version": 1,
        "name": "m",
        "model": "org/m",
        "needs": {"gpus": 2},
        "env": {"A": "1"},
        "flags": {"tensor-parallel-size": "2", "enforce-eager": True},
    }


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        (
            "-O3 -ep -q fp8",
            {"optimization-level": "3", "enable-expert-parallel": True, "quantization": "fp8"},
        ),
        ("--seed -1 --port 8001 --seed=-2", {"seed": "-2", "port": "8001"}),
        ("--disable-log-for /health", {"disable-log-for": "/health"}),
        ("--enable-x --no-enable-x", {"no-enable-x": True}),
        ("--served-model-name a b", {"served-model-name": ["a", "b"]}),
        (
            "-cc.a_b.c=false -cc.ops+ +x,-y -cc.n 2k",
            {"compilation-config": {"a_b": {"c": False}, "ops": ["+x", "-y"], "n": 2000}},
        ),
        ('--x-config "{\\"a\\": [1, 2]}"', {"x-config": {"a": [1, 2]}}),
        ('--x-config {"a": [1, 2]}', {"x-config": {"a": [1, 2]}}),
        ('--x-config="{"a": "b c"}"', {"x-config": {"a": "b c"}}),
        ("--x-config '{\n  “a”: true\n}'", {"x-config": {"a": True}}),
        ("--x-config \"{'a': True}\"", {"x-config": {"a": True}}),
        ("--chat-template '{{ a }} $HOME'", {"chat-template": "{{ a }} $HOME"}),
        ("--x $'a\\tb' --y a\\ b --port $PORT", {"x": "a\tb", "y": "a b"}),
    ],
)
def test_flags(arguments, flags):
    assert scenario(f"vllm serve org/m {arguments}")["flags"] == flags


@pytest.mark.parametrize(
    "text",
    [
        "export B=2\nsudo docker run -dit --gpus all -p1:1 -eA=1 vllm/x:1 org/m -tp 2",
        "export A=1\npodman run --rm --env A --entrypoint vllm vllm/x:1 serve org/m -tp 2",
        "docker run --entrypoint /bin/bash vllm/x:1 -c 'export A=1 && vllm serve org/m \\\n -tp 2'",
        "docker run -it --network host -e A=1 vllm/x:1 bash\nvllm serve org/m -tp 2",
        "I=vllm/x:1\ndocker run -d --name c $I sleep infinity\ndocker exec -e A=1 c vllm serve org/m -tp 2",
    ],
)
def test_containers(text):
    found = scenario(text)
    assert (found["build"], found["model"], found["env"]) == ("image:vllm/x:1", "org/m", {"A": "1"})
    assert found["flags"] == {"tensor-parallel-size": "2"}


def test_clients_become_steps_and_add_no_flag():
    found = scenario(
        f"See https://github.com/o/r/issues/5.\n{SERVE} -pp 2 &\n"
        "for c in 1 8; do\n  B=1 vllm bench serve --model org/m --port $PORT --random-input-len 900 \\\n"
        "    --num-prompts $((c * 2)) --max-concurrency $c\ndone\n"
        "lm_eval --model local-completions --model_args model=org/m,base_url=$URL,num_concurrent=4 "
        "--tasks a,b --limit 9"
    )
    assert (found["links"], found["needs"]) == (["https://github.com/o/r/issues/5"], {"gpus": 4})
    assert "env" not in found
    assert len(found["flags"]) == 3
    assert found["steps"] == [
        {"bench": {"count": 2, "prompt_tokens": 900, "output_tokens": 128, "concurrency": 1}},
        {"bench": {"count": 16, "prompt_tokens": 900, "output_tokens": 128, "concurrency": 8}},
        {"eval": {"task": "a", "concurrency": 4, "limit": 9}},
        {"eval": {"task": "b", "concurrency": 4, "limit": 9}},
    ]


def test_an_offline_benchmark_keeps_only_the_engine_flags():
    found = scenario(
        "vllm bench latency --model org/m --batch-size 4 --num-iters 3 --input-len 7 --dtype half"
    )
    assert found["flags"] == {"dtype": "half"}
    assert found["steps"] == [
        {"requests": {"count": 12, "prompt_tokens": 7, "output_tokens": 128, "concurrency": 4}}
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        """'pretrained=m,enforce_eager=False,x_config={"a": 1, "b": 2},device=0,max_length=64'""",
        """'{"pretrained":"m", "enforce_eager":false, "x_config":{"a":1, "b":2}, "max_model_len": 64}'""",
    ],
)
def test_the_model_arguments_of_lm_eval(arguments):
    found = scenario(f"python -m lm_eval --model vllm --model_args {arguments} --tasks gsm8k")
    assert found["flags"] == {"no-enforce-eager": True, "x-config": {"a": 1, "b": 2}, "max-model-len": "64"}


@pytest.mark.parametrize(
    "text",
    [
        f"export HF_TOKEN={SECRET}\n{SERVE}",
        f"HF_TOKEN=<your token> {SERVE} --api-key {SECRET}",
        f"export HF_TOKEN=$(cat token)\n{SERVE} --hf-token $HF_TOKEN",
        f"MY_KEY={SECRET}\nexport COPY=$MY_KEY\n{SERVE}",
        f"export HTTPS_PROXY=http://me:{SECRET}@proxy:1\n{SERVE}",
        f"""{SERVE} --x-config '{{"password": "{SECRET}"}}'""",
    ],
)
def test_secrets_are_left_out_with_a_note(text):
    imported = import_paste(text.encode())
    assert imported.scenario == scenario(SERVE)
    assert "secret" in imported.notes[0]
    assert SECRET not in str(imported.notes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no command"),
        ("It crashes.", "no command"),
        ("vllm serve $M -tp $N", r"\$M is not defined"),
        ("export VLLM_X=$Y\nvllm serve org/m", r"\$Y is not defined"),
        ("vllm serve <model> -tp 2", "<model> is a placeholder"),
        ("vllm serve org/m ... -tp 2", "left out"),
        ("vllm serve org/m -tp `nproc`", "command substitution"),
        (f"{SERVE}\nvllm serve org/m -tp 4", "lines 1 and 2.*--tensor-parallel-size"),
        ("for t in 1 2; do vllm serve org/m -tp $t; done", "two different servers"),
        (f"if [ -e x ]; then\n  export VLLM_X=1\nfi\n{SERVE}", "VLLM_X depends on the condition in line 1"),
        ("vllm serve org/m --x 'abc", "never closed"),
        ("vllm serve org/m -cc '{\"a\": }'", "not valid JSON"),
        ("vllm serve org/m -tp 2 and more", "'and' is neither"),
        ("vllm serve org/m -tp two", "number of GPUs"),
        ("vllm serve --config my.yaml", "no model"),
        ("f() { f; }\nf", "too deeply nested"),
        ("A=aaaaaaaa\n" + "A=$A$A$A$A\n" * 20 + SERVE, "grows past"),
        pytest.param(SERVE + ">" * 40_000, "too much shell code", id="operators"),
        pytest.param("x" * (MAX_BYTES + 1), "over the limit", id="oversized"),
    ],
)
def test_refusals_name_their_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        scenario(text)


def test_nothing_is_run(tmp_path):
    mark = tmp_path / "mark"
    assert scenario(f"touch {mark}\nX=$(touch {mark})\nbash -c 'touch {mark}'\n{SERVE}") == scenario(SERVE)
    assert not mark.exists()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_encodings(encoding):
    assert import_paste("vllm serve “org/m” \\\r\n -tp 2\r\n".encode(encoding)).scenario["needs"] == {
        "gpus": 2
    }


SCRIPT = """#!/usr/bin/env bash
set -euo pipefail
export NOTE={value}
PORT="${{PORT:-8000}}"
stop() {{
  if kill -0 "$SERVER" 2>/dev/null; then kill -- "-$SERVER"; fi
}}
trap 'stop' EXIT
vllm() {{ env OURS=1 python3 -m vllm.entrypoints.cli.main "$@"; }}
base64 -d <<'END' | tar -xzf -
export X=1
END
vllm serve 'org/m' \\
  --chat-template {value} \\
  --host 127.0.0.1 --port "$PORT" >log 2>&1 &
SERVER=$!
until curl -s "localhost:$PORT/health"; do sleep 1; done
python3 - "$PORT" <<'CLIENT'
model = "it's (not shell"
CLIENT
"""
hostile = st.lists(
    st.sampled_from(
        [*"'\"\\$`#;&|<>(){}\n\t “’—é", "$(x)", "\n```\n", "\nvllm serve x --y\n", "\n> ", "<<E", " \\\n"]
    )
).map(lambda pieces: "a" + "".join(pieces))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(hostile)
def test_any_quoted_text_in_a_script_comes_back_unchanged(value):
    found = scenario(SCRIPT.format(value=shlex.quote(value)))
    assert (found["env"], found["flags"]) == ({"NOTE": value}, {"chat-template": value})


def test_the_labelled_commands():
    for path in sorted([*CASES.rglob("*.txt"), *CASES.parent.glob("reports/commands/*.txt")]):
        wanted = json.loads(path.with_suffix(".json").read_text())
        if "refuse_has" in wanted:
            with pytest.raises(InputError) as refusal:
                import_paste(path.read_bytes())
            assert all(part in str(refusal.value) for part in wanted["refuse_has"])
            continue
        imported = import_paste(path.read_bytes())
        for key in ("model", "env", "flags"):
            assert imported.scenario.get(key, {}) == wanted[key], path.name
        build = imported.scenario.get("build", "")
        assert (build[6:] if build.startswith("image:") else None) == wanted["image"], path.name
        assert not any(secret in str(imported) for secret in wanted["secrets"])
