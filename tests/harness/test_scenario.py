import json

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from vrepro.errors import InputError
from vrepro.paths import shipped_paths, shipped_scenarios
from vrepro.scenario import dump_yaml, load_scenario, parse_scenario
from vrepro.scenario.files import gather_inputs
from vrepro.scenario.json_schema import json_schema
from vrepro.scenario.secrets import join_secrets, split_secrets
from vrepro.steps import Requests
from vrepro.syntax.flags import to_arguments

CLEAN = """\
name: clean
about: naïve
model: some/model
flags:
  max-num-batched-tokens: 16384
steps:
  - requests: {count: 2, prompt_tokens: 20000}
"""


def resolve(text, *arguments, **options):
    return parse_scenario(text, "s.yaml").resolve(*arguments, **options)


def refusal(text, *arguments, **options):
    with pytest.raises(InputError) as caught:
        resolve(text, *arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("max-num-batched-tokens", "max_num_batched_tokens").encode(),
        CLEAN.replace("max-num", "--max-num").encode(),
        CLEAN.replace("16384", "16_384").replace("20000", "20_000").encode(),
        f"---\n{CLEAN}---\n".encode(),
        CLEAN.replace("  ", "\u00a0\u00a0").encode(),
        CLEAN.replace("name: ", "name:\u00a0").encode(),
        f"```yaml\r\n{CLEAN}```\r\n".encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(data, tmp_path):
    (tmp_path / "s.yaml").write_bytes(data)
    assert load_scenario(str(tmp_path / "s.yaml")).resolve() == resolve(CLEAN)


def test_yaml_does_not_change_what_was_meant():
    scenario = resolve("""
name: no
model: 1.10
build: 0.30
env: {A: on, B: no, C: 1.10, D: 007, E: 1:30, F: true, G: 16_384, H: 1_2}
flags:
  served-model-name: no
  revision: 1.10
  gpu-memory-utilization: 0.30
  enable-prefix-caching: no
  enforce-eager: on
  disable-log-stats: false
  kernel-config: {enable_jit_warmup: off, mode: off, ratio: 0.30, size: "8", sizes: [1, 2]}
""")
    assert (scenario.name, scenario.model, scenario.build) == ("no", "1.10", "0.30")
    assert list(scenario.env.values()) == ["on", "no", "1.10", "007", "1:30", "true", "16384", "1_2"]
    assert to_arguments(scenario.flags) == [
        *("--served-model-name", "no", "--revision", "1.10", "--gpu-memory-utilization", "0.30"),
        *("--no-enable-prefix-caching", "--enforce-eager", "--kernel-config"),
        '{"enable_jit_warmup": false, "mode": "off", "ratio": 0.3, "size": "8", "sizes": [1, 2]}',
    ]


@pytest.mark.parametrize(
    ("addition", "said"),
    [
        ("modle: x", ["s.yaml:3", "did you mean 'model'"]),
        ("backend: bundeld", ["s.yaml:3", "did you mean 'bundled'"]),
        ("needs:\n  gpus: eight", ["s.yaml:4", "needs.gpus", "whole number", "'eight'"]),
        ("needs: {gpus: true}", ["whole number"]),
        ("needs: {gpus: 8, accelerator: MI355}", ["s.yaml:3", "did you mean 'MI355X'"]),
        (
            "steps:\n  - idle: 1s\n  - requests: {promt_tokens: 5}",
            ["s.yaml:5", "did you mean 'prompt_tokens'"],
        ),
        ("steps:\n  - {idle: soon}", ["s.yaml:4", "5s"]),
        ("steps:\n  - {idle: 1s, eval: gsm8k}", ["s.yaml:4", "exactly one"]),
        ("steps:\n  - {script: nowhere/probe.py}", ["s.yaml:4", "no file 'nowhere/probe.py'"]),
        ("steps: [{requests: {prompt_tokens: [9, 3]}}]", ["backwards"]),
        ("profiles:\n  mini:\n    flgas: {}", ["s.yaml:5", "did you mean 'flags'"]),
        ("profiles:\n  mini: {model: mini/gml}", ["s.yaml:4", "did you mean 'mini/glm'"]),
        ("backends:\n  bundled: {expect: {ops: {indexr: x}}}", ["s.yaml:4", "did you mean 'indexer'"]),
        ("model: other", ["s.yaml:3", "duplicate key 'model'", "s.yaml:2"]),
        ("flags:\n  block-size: 1\n  block_size: 2", ["s.yaml:5", "duplicate key 'block-size'"]),
        ("flags: {tp: 8}", ["did you mean 'tensor-parallel-size'"]),
        ("flags: [--enforce-eager]", ["s.yaml:3", "mapping"]),
        ("env: {A=1: x}", ["no variable name"]),
        ("steps: [{eval: gsm8k}]\nexpect: {accuracy: {min: 93}}", ["s.yaml:4", "0.93"]),
        ("expect: {accuracy: {min: 0.9}}", ["needs a step"]),
        ("version: 2", ["s.yaml:3", "upgrade"]),
        ("flags:\n\ta: 1", ["s.yaml:4", "tabs"]),
        ("about: !!python/object/apply:os.getcwd []", ["tags"]),
        ("---\nname: b", ["second document"]),
    ],
)
def test_a_mistake_is_named_with_its_line_and_its_fix(addition, said):
    message = refusal(f"name: a\nmodel: m\n{addition}\n")
    assert all(part in message for part in said), message


def test_input_past_a_limit_is_refused(tmp_path):
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
    assert "aliases" in refusal(bomb)
    assert "no anchor" in refusal("a: &a [*a]")
    assert "deeper" in refusal("a: " + "[" * 99 + "]" * 99)
    (tmp_path / "big.yaml").write_text(CLEAN + "#" * 1_000_000)
    with pytest.raises(InputError, match="1 MB"):
        load_scenario(str(tmp_path / "big.yaml"))


LAYERED = """
name: a
model: m
env: {KEPT: 1, GONE: 1}
flags: {block-size: 16, kernel-config: {a: 1}}
steps: [{name: first, requests: {count: 1}}]
backends: {bundled: {flags: {block-size: 48}}}
profiles:
  mini: {env: {GONE: null}, flags: {block_size: 32, kernel-config.b: 2}}
"""


def test_layers_merge_in_order():
    mini = resolve(LAYERED, "mini")
    assert mini.env == {"KEPT": "1"}
    assert mini.flags == {"block-size": 32, "kernel-config": {"a": 1, "b": 2}}
    assert resolve(LAYERED, "mini", backend="bundled").flags["block-size"] == 48
    assert resolve(LAYERED, "mini", ["flags.block_size=64"], "bundled").flags["block-size"] == 64
    assert resolve(LAYERED).flags["block-size"] == 16


def test_settings_reach_steps_and_keep_text():
    scenario = resolve(LAYERED, "full", ["steps.first.requests.count=7", "env.X=a: [b", "env.Y=0.30"])
    assert scenario.steps[0].requests.count == 7
    assert (scenario.env["X"], scenario.env["Y"]) == ("a: [b", "0.30")
    assert "--set flag.x: flag: unknown key; did you mean 'flags'" in refusal(LAYERED, "full", ["flag.x=1"])
    assert "KEY=VALUE" in refusal(LAYERED, "full", ["flags.x"])
    assert "did you mean 'mini'" in refusal(LAYERED, "mimi")


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12)
TRICKY = st.sampled_from(["on", "no", "1.10", "0.30", "16_384", "null", "true", "~", "1e3", "-x", "y"])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(TEXT | TRICKY)
def test_a_stored_scenario_reads_back_the_same(text):
    document = {"name": "a", "model": "m", "env": {"A": text}, "flags": {"enable-a": text, "b": {"c": text}}}
    scenario = resolve(dump_yaml(document))
    assert (scenario.env, scenario.flags) == (document["env"], document["flags"])
    assert resolve(dump_yaml(scenario.to_document())) == scenario


def test_secrets_are_split_off_and_joined_again():
    scenario = resolve("{name: a, model: m, env: {HF_TOKEN: opensesame, A: b}, flags: {api-key: swordfish}}")
    stored, secrets = split_secrets(scenario)
    assert not {"opensesame", "swordfish"} & {*stored.env.values(), *stored.flags.values()}
    assert join_secrets(stored, secrets) == scenario
    assert join_secrets(stored, "{}").env == {"A": "b"}


def test_a_script_travels_with_the_siblings_that_it_imports(tmp_path):
    for name, text in {
        "probe.py": "import helper",
        "helper.py": "from deep import x",
        "deep.py": "",
        "private.py": "",
    }.items():
        (tmp_path / name).write_text(text)
    scenario = parse_scenario("{name: a, steps: [{script: probe.py}]}", folder=tmp_path).resolve()
    portable, files = gather_inputs(scenario)
    assert portable.steps[0].script.path == "inputs/1/probe.py"
    assert {file.name for file in files.values()} == {"probe.py", "helper.py", "deep.py"}


def test_the_committed_json_schema_is_current():
    assert (shipped_scenarios() / "schema.json").read_text() == json_schema(), "run `make schema`"


@pytest.mark.parametrize("name", shipped_paths())
def test_a_shipped_scenario_is_valid_for_us_and_for_editors(name):
    path = shipped_paths()[name]
    assert load_scenario(str(path)).resolve().name == name
    document, schema = yaml.safe_load(path.read_text()), json.loads(json_schema())
    jsonschema.validate(document, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"profiles": {"mini": {"modle": "x"}}}, schema)


def test_the_profiles_for_one_gpu_leave_the_extensible_kv_cache_on():
    files = [load_scenario(str(path)) for path in shipped_paths().values()]
    flags = [file.resolve("mini-gpu").flags for file in files if "mini-gpu" in file.profiles]
    assert flags
    assert not {"kv-cache-memory-bytes", "num-gpu-blocks-override"} & {name for one in flags for name in one}


def test_a_stored_scenario_keeps_the_name_of_its_profile():
    stored = parse_scenario("{name: s, model: m, profile: mini}")
    assert stored.profiles == ["mini"]
    assert stored.resolve("mini") == stored.resolve("full") == parse_scenario("{name: s, model: m}").resolve()


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ("profile: dry", "run with --profile dry"),
        ("profile: mini, profiles: {mini: {}}", "run with --profile mini"),
        ("profile: {mini: {}}", "overrides go under 'profiles'"),
    ],
)
def test_the_key_profile_is_not_taken_for_a_choice(keys, says):
    with pytest.raises(InputError, match=says):
        parse_scenario(f"{{name: s, model: m, {keys}}}")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"api": "pooling", "abort_after_tokens": 2}, "streams no tokens"),
        ({"api": "pooling", "images": 1}, "takes no 'images'"),
        ({"api": "transcriptions"}, "needs sound"),
    ],
)
def test_a_request_that_its_api_cannot_send_is_refused(keys, said):
    with pytest.raises(ValueError, match=said):
        Requests(**keys)
