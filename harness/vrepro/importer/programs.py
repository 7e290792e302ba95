"""What each program's command line says about the server, and about the traffic sent to it."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from vrepro.errors import InputError
from vrepro.importer.launchers import Invocation
from vrepro.importer.options import Options, parse_mapping, read_options, set_flag
from vrepro.importer.words import Word

MOST_CONCURRENT = 4096

# An offline benchmark takes the engine's flags too; these are its own.
BENCHMARK_OPTIONS = re.compile(
    r"backend|n|batch-size|profile(?:-result-dir)?|use-beam-search|async-engine|prequeue-requests"
    r"|no-oversample|no-stream|no-reranker|disable-(?:detokenize|shuffle|frontend-multiprocessing)"
    r"|enable-multimodal-chat|skip-chat-template|num-(?:prompts|warmups|iters.*)|(?:input|output|prefix)-len"
    r"|output-json|dataset.*|lora-(?:path|assignment)"
    r"|hf-(?:subset|split|name|output-len|max-batch-size|enable-torch-compile)"
    r"|(?:random|sonnet|sharegpt|prefix-repetition|spec-bench|speed-bench|blazedit|asr|bfcl|timed-trace)-.*"
    r"|custom-(?:output-len|skip-chat-template|ensure-client-side-data)"
)
_LM_EVAL_ALIASES = {
    "m": "model",
    "M": "model",
    "a": "model-args",
    "t": "tasks",
    "f": "num-fewshot",
    "L": "limit",
}
_LM_EVAL_OWN = {
    *("add_bos_token", "prefix_token_id", "max_gen_toks", "batch_size", "max_batch_size", "lora_local_path"),
    *("enable_thinking", "chat_template_args", "think_end_token", "truncation_side", "device"),
}
_TEST_PATH = re.compile(r"(?!-)[\w./*-]*(?:\.py(?:::.*)?|/[\w.*-]*)")
_PYTEST_TAKES_A_PATH = ("--ignore", "--deselect")
_PAIR = re.compile(r"""(?:"[^"]*"|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}|\[[^\[\]]*\]|[^,])+""")


@dataclass
class Reading:
    launch: Invocation
    starts_engine: bool
    model: str | None = None
    flags: dict[str, Any] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)
    unknown: dict[str, list[str]] = field(default_factory=dict)  # by flag or "model"
    stray: list[str] = field(default_factory=list)  # words that are neither the model nor a flag's value
    notes: list[str] = field(default_factory=list)


def read_launch(launch: Invocation) -> Reading:
    try:
        if launch.program == "lm_eval":
            return _lm_eval(launch)
        if launch.program == "pytest":
            return _pytest(launch)
        return _serve(launch) if launch.program == "serve" else _benchmark(launch)
    except InputError as error:
        raise InputError(f"line {launch.line}: {error}") from error


def _engine(launch: Invocation, options: Options) -> Reading:
    reading = Reading(launch, True, flags=options.flags, unknown=options.unknown, notes=options.notes)
    reading.notes += [
        f"{name} is left out, since its value is a placeholder" for name in options.placeholders
    ]
    named = options.flags.pop("model", None)
    models = options.positional + ([Word(named)] if isinstance(named, str) else [])
    for word in models:
        if word.text in ("...", "…") or re.fullmatch(r"\[[\w .-]+\]", word.text):
            word = Word(word.text, (f"'{word.text}' stands for something left out",))
        if word.unknown:
            reading.unknown.setdefault("model", []).extend(word.unknown)
        if reading.model is None:
            reading.model = word.text
        elif word.text != reading.model and not word.unknown:
            reading.stray.append(word.text)
    return reading


def _serve(launch: Invocation) -> Reading:
    arguments = launch.arguments
    # How an exported script ends: on loopback, at whatever port its caller chooses.
    if [word.text for word in arguments[-4:-1]] == ["--host", "127.0.0.1", "--port"] and arguments[
        -1
    ].defaulted:
        arguments = arguments[:-4]
    return _engine(launch, read_options(arguments))


def _pytest(launch: Invocation) -> Reading:
    """vLLM's CI starts pytest in `tests`, and a step starts it at the top of the repository."""
    arguments, has_tests = [], False
    for before, word in pairwise([Word(""), *launch.arguments]):
        option = next((f"{name}=" for name in _PYTEST_TAKES_A_PATH if word.text.startswith(f"{name}=")), "")
        path = word.text.removeprefix(option)
        if _TEST_PATH.fullmatch(path) and (before.text in _PYTEST_TAKES_A_PATH or not _takes_a_value(before)):
            has_tests = True
            path = "tests/" + re.sub(r"^(?:\./|(?:[^:]*?/)??tests/)", "", path)
        elif not word.text.startswith("-") and re.fullmatch(r"-[vsxq]+", before.text):
            has_tests, path = True, path if path == "tests" else f"tests/{path}"
        arguments.append(option + path)
    unknown = {"pytest": [reason for word in launch.arguments for reason in word.unknown]}
    return Reading(launch, False, steps=[{"pytest": arguments}] if has_tests else [], unknown=unknown)


def _takes_a_value(word: Word) -> bool:
    return bool(re.fullmatch(r"-\w*[kmpcon]|--(?!verbose|forked|exitfirst|optional)[\w-]+", word.text))


def _benchmark(launch: Invocation) -> Reading:
    offline = launch.program != "bench serve"
    options = read_options(launch.arguments, strict=offline)
    own = {
        name: value
        for name, value in options.flags.items()
        if not offline or BENCHMARK_OPTIONS.fullmatch(name)
    }
    unknown = {name: options.unknown.pop(name) for name in own if name in options.unknown}
    if offline:
        options.flags = {name: value for name, value in options.flags.items() if name not in own}
        reading = _engine(launch, options)
        reading.notes.append(f"`vllm {launch.program}` runs offline; the scenario sends its load to a server")
    else:
        reading = Reading(launch, False, _text(own.get("model")), unknown={"model": unknown.get("model", [])})

    def number(default: int, *names: str) -> int:
        name = next((name for name in names if name in own), None)
        if name in unknown:
            reading.unknown[f"{name} of the benchmark"] = unknown[name]
        return default if name is None or name in unknown else _whole_number(name, own[name])

    latency = launch.program == "bench latency"
    batch = number(8, "batch-size") if latency else 0
    count = batch * number(30, "num-iters") if latency else number(1000, "num-prompts")
    prefix = number(0, "random-prefix-len", "prefix-len")
    requests = {
        "count": count,
        "prompt_tokens": prefix + number(32 if latency else 1024, "random-input-len", "input-len"),
        "output_tokens": number(128, "random-output-len", "output-len"),
        "concurrency": min(batch or number(count, "max-concurrency") or count, count, MOST_CONCURRENT),
    }
    kind = "requests" if offline else "bench"
    reading.steps = [{kind: requests | ({"shared_prefix_tokens": prefix} if prefix else {})}]
    if own.get("dataset-name", "random") != "random" or "dataset-path" in own:
        reading.notes.append("the benchmark's data set is replaced by random prompts; check their lengths")
    if lost := [
        f"--{name}" for name in ("request-rate", "random-range-ratio", "n", "lora-path") if name in own
    ]:
        reading.notes.append(f"the benchmark's {', '.join(lost)} is left out")
    return reading


def _lm_eval(launch: Invocation) -> Reading:
    options = read_options(launch.arguments, _LM_EVAL_ALIASES, strict=False)
    own = options.flags
    arguments = _pairs(own.get("model-args"))
    model = _text(arguments.pop("pretrained", None) or arguments.pop("model", None))
    backend = _text(own.get("model")) or "hf"
    reading = Reading(launch, backend.startswith("vllm"), model)
    unknown = options.unknown.get("model-args", [])
    step: dict[str, Any] = {}
    if reading.starts_engine:
        engine = Options()
        for name, value in arguments.items():
            if name not in _LM_EVAL_OWN and value is not None:
                flag = "max-model-len" if name == "max_length" else name.replace("_", "-")
                set_flag(engine, flag, value if isinstance(value, bool | dict | str) else str(value))
        reading.flags, reading.unknown = engine.flags, {"model-args": unknown}
        if lost := sorted(_LM_EVAL_OWN.intersection(arguments)):
            reading.notes.append(f"lm_eval's own {', '.join(lost)} is left out")
    elif "completions" not in backend:
        reading.model = None
        reading.notes.append(f"lm_eval is left out: --model {backend} does not use vLLM")
        return reading
    else:
        reading.unknown = {"model": unknown if re.search(r"[$<`]", model or "") else []}
        if str(arguments.get("num_concurrent", "")).isdecimal():
            step["concurrency"] = min(
                _whole_number("num_concurrent", arguments["num_concurrent"]), MOST_CONCURRENT
            )
    for name, key in (("num-fewshot", "fewshot"), ("limit", "limit"), ("tasks", "")):
        if name in options.unknown:
            reading.unknown[name] = options.unknown[name]
        elif key and re.fullmatch(r"0?\.\d+", str(own.get(name))):
            reading.notes.append(f"lm_eval's --{name} is left out: give it as a count, not a fraction")
        elif key and name in own:
            step[key] = _whole_number(name, own[name])
    if "chat" in backend or "apply-chat-template" in own:
        step["chat"] = True
    if generation := _pairs(own.get("gen-kwargs")):
        step["gen_kwargs"] = {name: _typed(value) for name, value in generation.items()}
    tasks = re.findall(r"[^,\s]+", _text(own.get("tasks")) or "")
    reading.steps = [{"eval": {"task": task, **step}} for task in tasks]
    return reading


def _text(value: Any) -> str | None:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else None


def _pairs(value: Any) -> dict[str, Any]:
    """lm_eval's `name=value,name=value`, which may also be a JSON object."""
    if isinstance(value, dict):
        return dict(value)
    pairs: dict[str, Any] = {}
    for pair in _PAIR.findall((_text(value) or "")[:8000]):
        name, equals, text = pair.strip().partition("=")
        if equals:
            text = text.strip("\"'")
            words = {"true": True, "false": False, "none": None}
            pairs[name] = words.get(text.lower(), parse_mapping(text) or text)
    return pairs


def _typed(value: Any) -> Any:
    number = parse_mapping(f'{{"value": {value}}}') if isinstance(value, str) else None
    return number.get("value", value) if number else value


def _whole_number(name: str, value: Any) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value)):
        raise InputError(f"--{name} takes a whole number, not '{str(value)[:40]}'")
    return int(value)
