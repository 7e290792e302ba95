"""Choose the one server that a paste starts, and write its scenario."""

import json
import re
from dataclasses import dataclass
from typing import Any

from vrepro.errors import InputError
from vrepro.redaction import is_secret_name, redact
from vrepro.scenario import dump_yaml, parse_scenario
from vrepro.scenario.paste.launchers import Invocations
from vrepro.scenario.paste.page import readings
from vrepro.scenario.paste.programs import Reading, read_launch
from vrepro.scenario.paste.shell import Shell
from vrepro.syntax.flags import PARALLEL_SIZES, world_size
from vrepro.text import decode_text, printable

MAX_BYTES = 8_000_000  # an exported script may carry a miniature model
_MOST_LAUNCHES = 200

_LINK = re.compile(r"https://github\.com/[\w.-]{1,100}/[\w.-]{1,100}/(?:issues|pull)/\d{1,9}")
_OF_THE_MACHINE = re.compile(r".*(?:PATH|HOME|DIR|CACHE|ROOT|PRELOAD|PROXY|proxy)")
_OF_THE_SERVER = re.compile(r"(?:VLLM|AITER|HIP|HSA|ROCR|NCCL|RCCL|AMD|TRITON)_\w+|CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Imported:
    scenario: dict[str, Any]
    notes: list[str]
    """What was left out or decided, for standard error."""


def import_paste(data: bytes) -> Imported:
    """Raises InputError for a paste that is ambiguous, or starts no vLLM."""
    if len(data) > MAX_BYTES:
        raise InputError(
            f"the paste is over the limit of {MAX_BYTES // 10**6} MB; keep the part with the command"
        )
    launches = Invocations()
    try:
        imported = _import(decode_text(data), launches)
    except InputError as error:
        raise InputError(printable(redact(str(error), launches.secrets))) from None
    notes = [printable(redact(note, launches.secrets))[:400] for note in imported.notes]
    return Imported(imported.scenario, list(dict.fromkeys(notes)))


def _import(text: str, launches: Invocations) -> Imported:
    found = _find(text, launches)
    server = _the_server(found)
    line = server.launch.line
    notes = launches.notes + [f"line {one.launch.line}: {note}" for one in found for note in one.notes]
    launches.secrets |= {v for name, v in server.flags.items() if is_secret_name(name) and isinstance(v, str)}
    flags = _flags(server, launches.secrets, notes)
    env, unknown = _environment(server, launches.secrets, notes)
    image = server.launch.image
    unknown += image.unknown if image else ()
    for one in found:
        wanted = [
            name for name in one.unknown if not is_secret_name(name) and (one is server or name != "model")
        ]
        reasons = [reason for name in wanted if name not in ("host", "port") for reason in one.unknown[name]]
        unknown += reasons
    if unknown:
        causes = "; ".join(list(dict.fromkeys(unknown))[:10])
        raise InputError(
            f"line {line}: {causes}. Put the real value in its place, or define it above the command"
        )
    if server.stray:
        raise InputError(
            f"line {line}: '{server.stray[0][:80]}' is neither the model ('{(server.model or '')[:80]}') "
            "nor a flag's value; remove it, or quote the value that it belongs to"
        )
    if not server.model:
        raise InputError(f"line {line}: the command names no model; add it, as in `vllm serve MODEL`")
    if server.model.startswith("~"):
        notes.append(f"the model's folder starts with ~; write {server.model} out in full")
    scenario = {
        "version": 1,
        "name": re.sub(r"[^a-z0-9.]+", "-", server.model.rstrip("/").rpartition("/")[2].lower())[:60].strip(
            "-."
        )
        or "imported",
        "links": list(dict.fromkeys(_LINK.findall(text)))[:10],
        "model": server.model,
        "needs": {"gpus": _gpus(flags)},
        "build": f"image:{image.text}" if image and image.text else None,
        "env": env,
        "flags": flags,
        "steps": _steps(found),
    }
    scenario = {key: value for key, value in scenario.items() if value}
    # A flag or variable can be left out, but not these.
    rest = json.dumps([scenario.get(key) for key in ("model", "build", "steps")])
    if redact(rest) != rest:
        raise InputError(
            f"line {line}: the model, image or traffic holds a credential; remove it from the paste"
        )
    try:
        parse_scenario(dump_yaml(scenario), "the scenario")
    except InputError as error:
        raise InputError(f"line {line}: the command makes no valid scenario: {error}") from error
    return Imported(scenario, notes)


def _find(text: str, launches: Invocations) -> list[Reading]:
    """The launches under the plainest reading of the page that finds a sound one."""
    unsound: list[Reading] = []
    for statements in readings(text):
        launches.found, launches.notes = [], []
        shell = Shell(launches)
        shell.run(statements)
        if not launches.found:
            shell.call_functions()
        if len(launches.found) > _MOST_LAUNCHES:
            raise InputError(f"the paste holds over {_MOST_LAUNCHES} vLLM commands; keep the one that fails")
        found = [read_launch(launch) for launch in launches.found]
        # "vllm serve hangs at start" is a sentence, and a bare `vllm serve` a mention.
        commands = [one for one in found if one.flags or one.steps or (one.model and not one.stray)]
        plain_words = [
            one for one in commands if not one.flags and not one.steps and (one.model or "").isalpha()
        ]
        if commands:
            return [one for one in commands if one not in plain_words] or commands
        unsound = unsound or found
    if unsound:
        return unsound[:1]
    raise InputError(
        "found no command that starts vLLM; paste `vllm serve`, its `python -m` form, "
        "`docker run`, `vllm bench` or `lm_eval`"
    )


def _the_server(found: list[Reading]) -> Reading:
    engines = [one for one in found if one.starts_engine]
    first, *others = engines or [one for one in found if one.model] or found
    for other in others:
        ours, theirs = _settings(first), _settings(other)
        if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            lines = first.launch.line, other.launch.line
            where = (
                f"line {lines[0]} starts" if lines[0] == lines[1] else "lines {} and {} start".format(*lines)
            )
            models = f" ({first.model} and {other.model})" if "model" in differing else ""
            raise InputError(
                f"the paste has more than one server command: {where} two different servers, which differ in "
                f"{', '.join(differing[:8])}{models}. Keep only the one to reproduce"
            )
    if not engines:
        first.notes.append("this is only a client: the paste does not say how its server was started")
    return first


def _settings(reading: Reading) -> dict[str, Any]:
    if not reading.starts_engine:
        return {"model": reading.model}
    return (
        {"model": reading.model, "image": reading.launch.image}
        | {f"--{name}": value for name, value in reading.flags.items() if name not in ("host", "port")}
        | {name: value.text for name, value in reading.launch.environment.items()}
    )


def _holds_a_secret(name: str, value: Any, secrets: set[str]) -> bool:
    text = value if isinstance(value, str) else json.dumps(value)
    long_enough = [secret for secret in secrets if len(secret) >= 8]  # "EMPTY" or "test" may be in anything
    return (is_secret_name(name) and value is not True) or redact(text, long_enough) != text


def _flags(server: Reading, secrets: set[str], notes: list[str]) -> dict[str, Any]:
    flags = {}
    for name, value in server.flags.items():
        if is_secret_name(name) or _holds_a_secret(name, value, secrets):
            notes.append(f"--{name} is left out: it holds a secret")
        elif name in ("host", "port") and server.unknown.get(name):
            notes.append(f"--{name} is left out: {server.unknown[name][0]}, and a run picks its own")
        else:
            flags[name] = value
    return flags


def _environment(server: Reading, secrets: set[str], notes: list[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that the server would see, and why any of them cannot be told."""
    env, unknown = {}, []
    for name, value in server.launch.environment.items():
        if _holds_a_secret(name, value.text, secrets):
            notes.append(f"{name} is left out: it holds a secret. Export it where the scenario runs")
        elif value.unknown and _OF_THE_MACHINE.fullmatch(name):
            notes.append(f"{name} is left out: {value.unknown[0]}")
        elif value.unknown:
            unknown += [
                f"{reason} (for {name})" if name not in reason else reason for reason in value.unknown
            ]
        else:
            env[name] = value.text
    if lost := [name for name in server.launch.unexported if _OF_THE_SERVER.fullmatch(name)]:
        notes.append(f"left out, since the server would not see them (not exported to it): {', '.join(lost)}")
    return env, unknown


def _gpus(flags: dict[str, Any]) -> int:
    for name in PARALLEL_SIZES:
        if not re.fullmatch(r"[1-9][0-9]{0,3}", size := str(flags.get(name, 1))):
            raise InputError(f"--{name} takes a number of GPUs, not '{size[:40]}'")
    return world_size(flags)


def _steps(found: list[Reading]) -> list[dict[str, Any]]:
    steps = {json.dumps(step): None for one in found for step in one.steps}
    return [json.loads(step) for step in steps]
