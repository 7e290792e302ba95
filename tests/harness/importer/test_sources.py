"""Conditions, manifests, Python, logs, and what a page says about the machine."""

import subprocess

import pytest

from tests.support.command import vrepro
from vrepro.builds.spec import UPSTREAM
from vrepro.errors import InputError
from vrepro.importer import Choices, import_paste
from vrepro.scenario import parse_scenario

SERVE = "vllm serve org/m -tp 2 --enforce-eager"
FLAGS = {"tensor-parallel-size": "2", "enforce-eager": True}
SECRET = "made-up-secret-value"


def imported(text, **choices):
    return import_paste(text.encode(), Choices(**choices))


def notes(text, **choices):
    return "\n".join(imported(text, **choices).notes)


CONDITIONS = [
    *('[ "$N" -gt 3 ]', '[ "$N" -lt 3 ]', '[ "$U" -gt 1 ]', "[[ $U -lt 1 ]]", '[ -n "$U" ]'),
    *('[ -z "${U:-}" ]', "[[ ( $N == 4 || $N == 5 ) && -z $S ]]", '! test -n "$S"'),
    *('[ "$S" = ab -a "$N" = 5 ]', '[ "$S" = x -o "$N" = 4 ]', "[[ $S == a* ]]", '[[ $S == "a*" ]]'),
    *('[[ "$S" != /* && ! -v U ]]', "[[ -v S || $N -eq 1 && $N -eq 2 ]]"),
    *("(( N <= 4 ))", "(( N * 2 == 9 ))", "(( U ))", "[[ $N == 4 ]] && (( ${U:-7} > 6 && N ))"),
    *("[[ $N =~ ^[0-9]+$ ]]", "[[ $S =~ ^(x|y)$ ]]", '[ "$U" ] || [ "$S" ]', "false", '[ -d "$U" ]'),
    *('echo "$S $N" | grep -q b', "printf '%s\\n' $S $N | grep -qxF -- a"),
]  # fmt: skip
SCRIPTS = [
    *(f"if {test}; then\n  R=1\nelse\n  R=2\nfi" for test in CONDITIONS),
    'if [ $N = 1 ]; then\n R=1\nelif [ $N = 4 ]\nthen\n R=2\nelif [ -e x ]; then\n R=3\nfi',
    'case "$S" in\n  "") R=1 ;;\n  x | a*)\n    R=2\n    ;;\n  *) R=3 ;;\nesac',
    'case "$U" in\n  "")\n    R=1\n    ;;\n  *)\n    R=2\n    exit 1\n    ;;\nesac',
    "[ $N = 4 ] && R=1 || R=2",
    "[ $N = 5 ] && R=1 || R=2",
    "f() {\n  R=1\n  if [ $N = 4 ]; then\n    return\n  fi\n  R=2\n}\nf",
    "R=$(seq -s, 2 $N)",
]  # fmt: skip


@pytest.mark.parametrize("script", SCRIPTS)
def test_branches_are_taken_as_bash_takes_them(script):
    script = f"N=4\nS=ab\n{script}\n"
    wanted = subprocess.run(["/bin/bash", "-c", script + "echo $R"], capture_output=True, text=True, env={})
    assert imported(f"{script}vllm serve org/m --x $R").scenario["flags"] == {"x": wanted.stdout.strip()}


def test_given_variables_decide_and_unset_ones_are_noted():
    script = 'if [ "$EP" -gt 1 ]; then X=-ep; else X=; fi\nvllm serve $MODEL $X'
    found = imported(script, variables={"MODEL": "org/m", "EP": "8"}).scenario
    assert (found["flags"], found.get("env")) == ({"enable-expert-parallel": True}, None)
    assert "taken as empty in conditions: $EP" in notes(script, variables={"MODEL": "org/m"})
    with pytest.raises(InputError, match="--var"):
        imported(script)


def test_a_condition_on_the_machine_matters_only_for_what_vllm_reads():
    script = "v=$(rocm-smi)\nif [[ $v -lt 9 ]]; then\n  export %s=1\nfi\n" + SERVE
    for name in ("HIP_VISIBLE_DEVICES", "HSA_X"):
        assert f"{name} is left out" in notes(script % name)
    with pytest.raises(InputError, match="VLLM_X depends on the condition"):
        imported(script % "VLLM_X")
    assert imported(script % "VLLM_X", variables={"v": "1"}).scenario["env"] == {"VLLM_X": "1"}


CONTAINERS = {
    "compose, with an anchor and an entry point": f"""Here it is:
x-base: &base
  image: vllm/x:${{TAG:-1}}
services:
  db: {{image: postgres, environment: [B=2]}}
  llm:
    <<: *base
    entrypoint: [vllm, serve]
    environment: {{A: 1, HF_TOKEN: {SECRET}}}
    command: org/m -tp 2 --enforce-eager
It hangs.""",
    "compose, with a shell": """> ```yaml
> services:
>   llm:
>     image: vllm/x:1
>     command: >
>       bash -c "export A=1; T=2;
>       vllm serve org/m -tp $$T --enforce-eager"
> ```""",
    "a pod": """kind: Pod
spec:
  initContainers:
  - {image: vllm/x:0, args: [other/m]}
  containers:
  - image: vllm/x:1
    env:
    - {name: A, value: "1"}
    - {name: KEY, valueFrom: {secretKeyRef: {name: a, key: b}}}
    command: [/bin/sh, -c]
    args:
    - |
      vllm serve org/m \\
        -tp $((A + $(A))) --enforce-eager""",
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_manifest_keeps_its_image_and_variables(name):
    found = imported(CONTAINERS[name])
    assert [found.scenario[key] for key in ("build", "model", "env")] == [
        "image:vllm/x:1",
        "org/m",
        {"A": "1"},
    ]
    assert found.scenario["flags"] == FLAGS
    assert SECRET not in str(found)


def test_what_a_manifest_loses_is_noted():
    assert "left out of the container: KEY" in notes(CONTAINERS["a pod"])
    template = f"containers:\n- image: {{{{ .vllm }}}}:1\n  args:\n  - |\n    {SERVE}"
    assert "The image and the variables there are left out" in notes(template)


SAME = {
    "python": """I ran this:
```python
import os
os.environ.setdefault("A", "1")
NAME = "org/m"
more = dict(enforce_eager=True)
def main():
    llm = vllm.LLM(NAME,
        tensor_parallel_size=1 + 1, **more)
```
  File "x.py", line 3, in main
    llm = LLM(model=other)""",
    "python, started by a command": "$ A=1 python x.py\n"
    ">>> LLM(model='org/m', tensor_parallel_size=2, enforce_eager=True)",
    "python -c": "A=1 python -c \"import vllm; n = 2; vllm.LLM('org/m', tensor_parallel_size=n, "
    'enforce_eager=True).generate(1)"',
    "a log": "export A=1\nINFO non-default args: {'model_tag': 'org/m', 'tensor_parallel_size': 2, "
    "'enforce_eager': True, 'x_config': XConfig(a=None, b=[])}",
    "a log that fills a command's gaps": "A=1 vllm serve $MODEL ...\n"
    "INFO non-default args: {'model': 'org/m', 'tensor_parallel_size': 2, 'enforce_eager': True}",
    "an engine's settings": "export A=1\nINFO Initializing a V1 LLM engine (v0.1.dev1) with config: "
    "model='org/m', tensor_parallel_size=2, pipeline_parallel_size=1, enforce_eager=True, dtype=auto",
    "a config file": "cat > c.yaml <<EOF\nmodel: org/m\ntensor_parallel_size: 8\nenforce-eager: true\nEOF\n"
    "A=1 vllm serve --config c.yaml -tp 2",
    "an eval config": "model_name: org/m\nserver_args: -tp 2 --enforce-eager\nenv: {A: 1}",
    "a Buildkite step": f"steps:\n- label: Serve\n  env: {{A: 1}}\n  commands:\n  - {SERVE}",
    "a prompt with no sign": f"me@box: export A=1\n(v) me@box:~/a {SERVE}",
    "oh-my-zsh": f"➜  ~ export A=1\n➜  vllm git:(main) ✗ {SERVE}",
    "oh-my-zsh in a folder named vllm": f"➜  export A=1\n➜  vllm {SERVE}",
    "fish": f"me@box ~/a (main)> A=1 {SERVE}",
}


@pytest.mark.parametrize("name", SAME)
def test_other_ways_to_start_one_engine(name):
    found = imported(SAME[name]).scenario
    assert [found.get(key) for key in ("model", "env", "flags")] == ["org/m", {"A": "1"}, FLAGS]


def test_python_is_never_run(tmp_path):
    with pytest.raises(InputError, match="worked out as the Python runs"):
        imported(f"llm = LLM('org/m', seed=open('{tmp_path}/mark', 'w').write('x'))")
    assert not list(tmp_path.iterdir())


def test_pytest_commands_become_steps():
    step = "- label: K\n  num_gpus: 2\n  commands:\n  - export A=1\n"
    step += "  - pytest -v -s kernels/test_a.py::t -k 'a/b'"
    found = imported(step).scenario
    assert found["steps"] == [{"pytest": ["-v", "-s", "tests/kernels/test_a.py::t", "-k", "a/b"]}]
    assert (found["name"], found["needs"], found["env"]) == ("test-a", {"gpus": 2}, {"A": "1"})
    assert imported("python -m pytest /w/tests/v1/ -x").scenario["steps"] == [{"pytest": ["tests/v1/", "-x"]}]
    assert "a pytest command is left out" in notes(f"{SERVE}\npytest tests/test_a.py")
    with pytest.raises(InputError, match="no command"):
        imported("pytest fails for me")


@pytest.mark.parametrize(
    ("text", "build"),
    [
        ("pip install vllm==0.30.0 --extra-index-url x", "0.30.0"),
        ("vLLM Version                 : 0.27.1+rocm721\nvllm 0.20.0 was faster", "0.27.1"),
        ("INFO 01-01 00:00:00 [a.py:1] vLLM API server version 0.28.0", "0.28.0"),
        ("It works on vLLM 0.29.0, but vLLM v0.30.0 crashes.", "0.30.0"),
        ("Image: `rocm/vllm:rocm7.0.0_vllm_0.11.2_20251210`", "0.11.2"),
        ("vLLM Version: 0.29.1rc1.dev187+gaf1c01499", f"{UPSTREAM}@af1c01499"),
        ("It crashes in v0.27.1. This does not happen on v0.26.0.", "0.27.1"),
        ("A clean install of vLLM 0.30.0 dies.", "0.30.0"),
        ("torch 2.11.0+gitd0c8b1f, ROCm 7.2.0, vllm-ascend 0.9.1", None),
    ],
)
def test_the_version(text, build):
    assert imported(f"{text}\n{SERVE}").scenario.get("build") == build


@pytest.mark.parametrize(
    ("text", "accelerators"),
    [
        ("On 8xMI300X; it works on MI355X.", ["MI300X"]),
        ("AMD Instinct mi325", ["MI325X"]),
        ("PYTORCH_ROCM_ARCH: gfx90a;gfx942\nName: gfx950:sramecc+", ["MI355X", "MI350X"]),
        ("Unlike the MI300X\nGPU models and configuration : (gfx90a:xnack-)", ["MI250X", "MI250", "MI210"]),
        ("Radeon RX 7900 XTX", None),
    ],
)
def test_the_gpu(text, accelerators):
    found = imported(f"{text}\n{SERVE}")
    assert found.scenario["needs"].get("accelerator") == accelerators
    assert ("cannot be described" in str(found.notes)) == (not accelerators or "MI210" in accelerators)


def test_a_miniature_keeps_the_images_version_and_the_gpu():
    paste = "On MI300X:\ndocker run vllm/vllm-openai-rocm:v0.30.0 org/m\ndocker run vllm/x:1 org/other"
    done = vrepro("import", "-", "--mini", "llama", "--pick", "1", stdin=paste)
    mini = parse_scenario(done.stdout).resolve("mini")
    assert (mini.build, mini.describe) == ("0.30.0", "MI300X")


def test_picking_a_server():
    paste = f"{SERVE}\nvllm serve org/m -tp 4"
    assert imported(paste, pick=2).scenario["needs"] == {"gpus": 4}
    with pytest.raises(InputError, match="only 2"):
        imported(paste, pick=3)


@pytest.mark.parametrize(
    "text",
    [
        f"#SBATCH --nodes=2\nsrun {SERVE}",
        f"ray start --address=head:6379\n{SERVE}",
        "\n".join(
            f'{SERVE} --kv-transfer-config \'{{"kv_role": "kv_{role}"}}\''
            for role in ("producer", "consumer")
        ),
    ],
)
def test_nodes_or_servers_that_cannot_be_folded_get_a_note(text):
    assert "the paste needs" in notes(text)
    assert "the paste needs" not in notes(SERVE)


def test_a_report_with_no_command_is_read_from_its_sentences():
    report = (
        "Serving `org/Big-7B` (see docs/Usage-1.md, vllm/v1/core.py) at TP8 "
        "with `VLLM_A=1` and `--block-size 1`.\n"
        "Workaround: `VLLM_B=0` or `--enforce-eager`."
    )
    found = imported(report)
    assert (found.scenario["model"], found.scenario["env"]) == ("org/Big-7B", {"VLLM_A": "1"})
    assert found.scenario["flags"] == {"block-size": "1", "tensor-parallel-size": "8"}
    assert "read from the text" in found.notes[0]
    with pytest.raises(InputError, match="no command"):
        imported(report.replace("org/Big-7B", "it"))


AITER = {"VLLM_ROCM_USE_AITER": "1"}
LOG = "INFO non-default args: {'model': 'org/m'}\nINFO Using %s backend out of ['ROCM_AITER_FA']"
LONG_PROMPT = {"requests": {"count": 1, "concurrency": 1, "prompt_tokens": 20480, "output_tokens": 16}}
CUT_PROMPT = {"requests": LONG_PROMPT["requests"] | {"prompt_tokens": 19984}}


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("GLM-5.3-Flash (fp8) dies.", "model", "zai-org/GLM-5.3-Flash"),
        ("GLM-5.3-Flash-Mini dies.", "model", "other"),
        ("On 4x AMD MI300X.", "flags", {"tensor-parallel-size": "4"}),
        ("On 8×MI300X at TP2.", "flags", {"tensor-parallel-size": "2"}),
        ("| `--enforce-eager` | Clean |", "flags", None),
        ("## Workaround\nPass `--seed 1`.\n## Config\n`--block-size 1`", "flags", {"block-size": "1"}),
        ("Built with `VLLM_TARGET_DEVICE=rocm python3 setup.py bdist_wheel`.", "env", None),
        ("'ROCMAiterImpl' object has no hook", "env", AITER),
        ("ROCMAiterImpl is never chosen without VLLM_ROCM_USE_AITER.", "env", None),
        (f"{SERVE}\n'ROCMAiterImpl' object has no hook", "env", None),
        (LOG % "ROCM_AITER_FA", "env", AITER),
        (LOG % "ROCM_ATTN", "env", None),
        (f"A 16K-token prompt faults.\n{SERVE} --max-model-len 32768", "steps", [LONG_PROMPT]),
        (f"A 16K-token prompt faults.\n{SERVE} --max-model-len 20000", "steps", [CUT_PROMPT]),
    ],
)
def test_what_the_sentences_imply(text, key, value):
    assert imported(text, guesses=True, last_resort="other").scenario.get(key) == value


def test_guesses_fill_a_commands_gaps():
    found = imported("With org/Big-7B:\nvllm serve <model> -tp 2 --seed $S ...", guesses=True)
    assert (found.scenario["model"], found.scenario["flags"]) == ("org/Big-7B", {"tensor-parallel-size": "2"})
    assert "$S is not defined" in str(found.notes)
