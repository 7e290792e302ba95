"""Choose the one server that a paste starts, and write its scenario."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vrepro.errors import InputError
from vrepro.importer.discover import SERVERS_VARIABLE, Page
from vrepro.importer.launchers import Invocation, Invocations
from vrepro.importer.machine import Machine, collected_variables, read_machine
from vrepro.importer.page import page_text
from vrepro.importer.programs import Reading, read_launch
from vrepro.importer.prose import (
    AITER_SWITCH,
    guess_model,
    guess_prompt_tokens,
    guess_settings,
    shows_aiter,
)
from vrepro.importer.recipe import Recipe, is_recipe
from vrepro.importer.recipe_scenarios import recipe_document
from vrepro.importer.words import Word
from vrepro.redaction import is_secret_name, redact
from vrepro.scenario import dump_yaml, parse_scenario
from vrepro.syntax.flags import PARALLEL_SIZES, whole_number, world_size
from vrepro.text import printable
from vrepro_backends.gpus import GPUS_IN_NODE

MAX_BYTES = 8_000_000  # an exported script may carry a miniature model

_LINK = re.compile(r"https://github\.com/[\w.-]{1,100}/[\w.-]{1,100}/(?:issues|pull)/\d{1,9}")
_OF_THE_MACHINE = re.compile(r".*(?:PATH|HOME|DIR|CACHE|ROOT|PRELOAD|PROXY|proxy|VISIBLE_DEVICES)")
_OF_VLLM = re.compile(r"(?:VLLM|AITER)_\w+")
_SLURM_NODES = re.compile(r"^#SBATCH +(?:--nodes[= ]|-N ?)(?!1\b)\d", re.MULTILINE)
_OUTPUT_TOKENS = 16
_ONE_NODE = "a run uses one node and one server"


@dataclass(frozen=True)
class Imported:
    scenario: dict[str, Any]
    notes: list[str]
    """What was left out or decided, for standard error."""
    machine: Machine = field(default_factory=Machine)


@dataclass(frozen=True)
class Choices:
    variables: dict[str, str] = field(default_factory=dict)
    pick: int | None = None
    """Which of several servers, counted from 1."""
    file_name: str = ""
    """A script's name may be all that says which GPU it is for."""
    guesses: bool = False
    """Guess, with a note, in place of refusing: the first server, no unknown flag, and the prose's model."""
    model: str | None = None
    """With `guesses`, the model of a paste whose command names none."""
    last_resort: str | None = None
    """The same, if its sentences name none either."""


def parse_variables(settings: Iterable[str]) -> dict[str, str]:
    pairs = [setting.partition("=") for setting in settings]
    if wrong := [name for name, equals, _ in pairs if not (equals and name.isidentifier())]:
        raise InputError(f"--var: '{wrong[0][:80]}' is no assignment; write it as TP=8")
    return {name: value for name, _, value in pairs}


def import_paste(data: bytes, choices: Choices | None = None) -> Imported:
    """Raises InputError for a paste that is ambiguous, or starts no vLLM."""
    if len(data) > MAX_BYTES:
        raise InputError(
            f"the paste is over the limit of {MAX_BYTES // 10**6} MB; keep the part with the command"
        )
    launches = Invocations()
    try:
        imported = _import(page_text(data), choices or Choices(), launches)
    except InputError as error:
        raise InputError(printable(redact(str(error), launches.secrets))) from None
    notes = [printable(redact(note, launches.secrets))[:400] for note in imported.notes]
    return replace(imported, notes=list(dict.fromkeys(notes)))


def _import(text: str, choices: Choices, launches: Invocations) -> Imported:
    if is_recipe(text):
        scenario = recipe_document(Recipe.parse(text, "the recipe"))
        parse_scenario(dump_yaml(scenario), "the recipe's scenario")
        return Imported(scenario, [], Machine(accelerators=tuple(scenario["needs"]["accelerator"])))
    page = Page(text, choices.variables, launches)
    found = page.find()
    if choices.guesses:
        found = _with_guesses(found, page, choices)
    if not found and choices.guesses:
        raise InputError(
            "the report has no command that starts vLLM, and names no model; give --set model=NAME"
        )
    if not found:
        raise InputError(
            "found no command that starts vLLM; paste `vllm serve`, `docker run`, a manifest, `LLM(...)`, "
            "the server's log, `vllm bench`, `lm_eval` or `pytest`"
        )
    server = _the_server(found, choices, launches)
    found = _its_own(found, server, launches.notes)
    line, image = server.launch.line, server.launch.image
    notes = launches.notes + [f"line {one.launch.line}: {note}" for one in found for note in one.notes]
    launches.secrets |= {v for name, v in server.flags.items() if is_secret_name(name) and isinstance(v, str)}
    collected = {name: Word(value) for name, value in collected_variables(text).items()}
    if added := [name for name in collected if name not in server.launch.environment]:
        notes.append(f"taken from the output of collect_env: {', '.join(added)}")
        server.launch.environment = collected | server.launch.environment
    flags = _flags(server, launches.secrets, notes)
    env, unknown = _environment(server, launches.secrets, notes)
    _check_gaps(server, found, unknown, notes if choices.guesses else None)
    if choices.guesses:
        flags = {name: value for name, value in flags.items() if not server.unknown.get(name)}
    if (server.model or "").startswith("~"):
        notes.append(f"the model's folder starts with ~; write {server.model} out in full")
    image_name = image.text if image and not image.unknown else ""
    machine = read_machine(page.lines, image_name, " ".join([*choices.variables.values(), choices.file_name]))
    notes += _machine_notes(machine, has_image=bool(image_name))
    gpus = _gpus(flags) if server.model else server.launch.gpus
    notes += _node_notes(flags, launches.needs_nodes or bool(_SLURM_NODES.search(text)))
    scenario = {
        "version": 1,
        "name": _name(server),
        "links": list(dict.fromkeys(_LINK.findall(text)))[:10],
        "model": server.model,
        "needs": {"gpus": gpus}
        | ({"accelerator": list(machine.accelerators)} if machine.accelerators else {}),
        "build": f"image:{image_name}" if image_name else machine.build,
        "env": env,
        "flags": flags,
        "steps": _steps(found) or (_guessed_steps(page.lines, flags, notes) if choices.guesses else []),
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
    return Imported(scenario, notes, machine)


def _with_guesses(found: list[Reading], page: Page, choices: Choices) -> list[Reading]:
    model, notes = choices.model or guess_model(page.lines) or choices.last_resort, page.launches.notes
    engines = [one for one in found if one.starts_engine and (one.flags or not one.stray)]
    implied = _guessed_aiter_switch(page, engines)
    if not engines and (model := next((one.model for one in found if one.steps and one.model), model)):
        arguments, variables = guess_settings(page.lines)
        launch = Invocation(
            1, "serve", [Word(model), *arguments], implied | variables | page.environment(), None
        )
        notes.append(
            "no command starts a server, so its model, flags and variables are guessed from the text"
        )
        if not any("parallel-size" in word.text for word in arguments):
            notes.append(
                "the text gives no number of GPUs; it is 1 unless --set flags.tensor-parallel-size gives it"
            )
        return [read_launch(launch), *(one for one in found if not one.starts_engine)]
    for engine in engines:
        engine.launch.environment = implied | engine.launch.environment
        is_hidden = not engine.model or (
            engine.unknown.get("model") and not re.fullmatch(r"[\w.-]+/[\w./-]+", engine.model)
        )
        if model and is_hidden:
            notes.append(
                f"line {engine.launch.line}: the command hides its model; it is guessed to be {model}"
            )
            engine.model = model
        if model or not is_hidden:
            engine.unknown["arguments"] = engine.unknown.pop("model", [])
    return found


def _guessed_aiter_switch(page: Page, engines: list[Reading]) -> dict[str, Word]:
    """A command and collect_env say what ran, so a sentence counts only where both are silent."""
    notes = page.launches.notes
    if (page.has_only_a_log or not engines) and shows_aiter(page.lines):
        notes.append(f"the text shows AITER at work, so {AITER_SWITCH}=1 is guessed")
        return {AITER_SWITCH: Word("1")}
    stated = set(collected_variables("\n".join(page.lines)))
    stated.update(*(one.launch.environment for one in engines))
    if not engines or AITER_SWITCH in stated:
        return {}
    if not (mentioned := guess_settings(page.lines)[1].get(AITER_SWITCH)):
        return {}
    notes.append(f"{AITER_SWITCH}={mentioned.text} is taken from the text, since no command sets it")
    return {AITER_SWITCH: mentioned}


def _check_gaps(server: Reading, found: list[Reading], unknown: list[str], notes: list[str] | None) -> None:
    """With `notes`, only a missing model is refused."""
    line, image = server.launch.line, server.launch.image
    unknown = [*unknown, *(image.unknown if image else ())]
    for one in found:
        wanted = [
            name for name in one.unknown if not is_secret_name(name) and (one is server or name != "model")
        ]
        unknown += [reason for name in wanted if name not in ("host", "port") for reason in one.unknown[name]]
    causes = "; ".join(list(dict.fromkeys(unknown))[:10])
    if notes is not None and not server.unknown.get("model"):
        notes += [f"line {line}: what depends on this is left out: {causes}"] if unknown else []
        notes += [f"line {line}: stray words are left out: {' '.join(server.stray)}"] if server.stray else []
    elif unknown:
        raise InputError(
            f"line {line}: {causes}. Give it with --var NAME=VALUE, or put the real value in its place"
        )
    elif server.stray:
        raise InputError(
            f"line {line}: '{server.stray[0][:80]}' is neither the model ('{(server.model or '')[:80]}') "
            "nor a flag's value; remove it, or quote the value that it belongs to"
        )
    if not server.model and server.launch.program != "pytest":
        raise InputError(f"line {line}: the command names no model; add it, as in `vllm serve MODEL`")


def _name(server: Reading) -> str:
    tests = [word for step in server.steps for word in step.get("pytest", ()) if word.startswith("tests")]
    source = server.model or "".join(tests[:1]).partition(".py")[0]
    name = re.sub(r"[^a-z0-9.]+", "-", source.rstrip("/").rpartition("/")[2].lower())
    return name[:60].strip("-.") or "imported"


def _machine_notes(machine: Machine, has_image: bool) -> Iterator[str]:
    if machine.version and not machine.build and not has_image:
        yield f"vLLM {machine.version} is no release, and its commit is not given; choose one with --build"
    if machine.gpu and machine.described not in machine.accelerators:
        yield f"{machine.gpu} cannot be described; a run with no GPU describes an {machine.described}"


def _is_split(flags: dict[str, Any]) -> bool:
    """Whether the server only prefills, or only decodes."""
    transfer = json.dumps(flags.get("kv-transfer-config"))
    return bool(re.search(r"kv_producer|kv_consumer|(?:Nixl|MoRIIO|P2pNccl|Mooncake)Connector", transfer))


def _spans_nodes(flags: dict[str, Any]) -> bool:
    def size(name: str) -> int:
        return whole_number(flags.get(name)) or 0

    is_part = 0 < size("data-parallel-size-local") < size("data-parallel-size") or "headless" in flags
    return is_part or size("nnodes") > 1 or world_size(flags) > GPUS_IN_NODE


def _node_notes(flags: dict[str, Any], needs_nodes: bool) -> Iterator[str]:
    if needs_nodes or _spans_nodes(flags):
        yield f"the paste needs several nodes, but {_ONE_NODE}"
    if _is_split(flags):
        yield f"the paste needs a prefill and a decode server, but {_ONE_NODE}"


def _the_server(found: list[Reading], choices: Choices, launches: Invocations) -> Reading:
    engines = [one for one in found if one.starts_engine]
    servers: list[Reading] = []
    for one in engines or [one for one in found if one.model] or found[:1]:
        servers += [] if any(_settings(one) == _settings(other) for other in servers) else [one]
    if choices.pick and choices.pick > len(servers):
        raise InputError(f"--pick {choices.pick}: the paste starts only {len(servers)}; count from 1")
    chosen = servers[(choices.pick or 1) - 1]
    work_together = all(_is_split(one.flags) or _spans_nodes(one.flags) for one in servers)
    if servers[1:] and not (choices.pick or choices.guesses or work_together):
        first, other = servers[:2]
        ours, theirs = _settings(first), _settings(other)
        differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        lines = first.launch.line, other.launch.line
        where = f"line {lines[0]} starts" if lines[0] == lines[1] else "lines {} and {} start".format(*lines)
        models = f" ({first.model} and {other.model})" if "model" in differing else ""
        raise InputError(
            f"the paste has more than one server command: {where} two different servers, which differ in "
            f"{', '.join(differing[:8])}{models}. Choose one with --pick N, from 1 to {len(servers)}"
        )
    if servers[1:]:
        number = servers.index(chosen) + 1
        chosen.notes.append(f"this is server {number} of {len(servers)}; --pick N takes another")
    if not engines and chosen.model:
        chosen.notes.append("this is only a client: the paste does not say how its server was started")
    return chosen


def _its_own(found: list[Reading], server: Reading, notes: list[str]) -> list[Reading]:
    """The server and its clients, or else the pytest commands that share its variables."""
    kept = []
    for one in found:
        if one.launch.program != "pytest":
            kept += [one] if not one.starts_engine or _settings(one) == _settings(server) else []
        elif server.model or one.launch.environment != server.launch.environment:
            notes.append(f"line {one.launch.line}: a pytest command is left out; import it by itself")
        else:
            kept.append(one)
    return kept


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
            notes.append(f"a flag is left out, since it holds a secret: --{name}")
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
        elif value.unknown and (
            _OF_THE_MACHINE.fullmatch(name) or (value.is_conditional and not _OF_VLLM.fullmatch(name))
        ):
            notes.append(f"{name} is left out: {value.unknown[0]}")
        elif value.unknown:
            unknown += [
                f"{reason} (for {name})" if name not in reason else reason for reason in value.unknown
            ]
        else:
            env[name] = value.text
    unexported = [name for name in server.launch.unexported if name not in server.launch.environment]
    if lost := list(filter(SERVERS_VARIABLE.fullmatch, unexported)):
        notes.append(f"left out, since the server would not see them (not exported to it): {', '.join(lost)}")
    return env, unknown


def _gpus(flags: dict[str, Any]) -> int:
    for name in PARALLEL_SIZES:
        if not re.fullmatch(r"[1-9][0-9]{0,3}", size := str(flags.get(name, 1))):
            raise InputError(f"--{name} takes a number of GPUs, not '{size[:40]}'")
    return world_size(flags)


def _guessed_steps(lines: list[str], flags: dict[str, Any], notes: list[str]) -> list[dict[str, Any]]:
    """Only within a stated context, since a refused request would look like a failure."""
    tokens = guess_prompt_tokens(lines)
    if not tokens or tokens + _OUTPUT_TOKENS > (whole_number(flags.get("max-model-len")) or 0):
        return []
    notes.append(f"the text speaks of long prompts, so one of {tokens:,} tokens is sent")
    traffic = {"count": 1, "concurrency": 1, "prompt_tokens": tokens, "output_tokens": _OUTPUT_TOKENS}
    return [{"requests": traffic}]


def _steps(found: list[Reading]) -> list[dict[str, Any]]:
    steps = {json.dumps(step): None for one in found for step in one.steps}
    return [json.loads(step) for step in steps]
