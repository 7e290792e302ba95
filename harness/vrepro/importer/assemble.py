"""Choose the one server that a paste starts, and write its scenario."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vrepro.errors import InputError
from vrepro.importer.clauses import Clause, Role, read_clauses
from vrepro.importer.discover import SERVERS_VARIABLE, Page
from vrepro.importer.known import Known
from vrepro.importer.launchers import Invocation, Invocations
from vrepro.importer.machine import Machine, collected_variables, read_machine
from vrepro.importer.page import page_text
from vrepro.importer.programs import Reading, read_launch
from vrepro.importer.prose import (
    SIZES,
    Prose,
    Workaround,
    add_aiter_from_log,
    guess_model,
    guess_prompt_tokens,
    read_prose,
)
from vrepro.importer.recipe import Recipe, is_recipe
from vrepro.importer.recipe_scenarios import recipe_document
from vrepro.importer.settings import Evidence, Settings, Source, difference, flags_of, settings_of
from vrepro.importer.words import Word
from vrepro.paths import shipped_paths
from vrepro.redaction import is_secret_name, redact
from vrepro.scenario import dump_yaml, load_scenario, parse_scenario
from vrepro.syntax.flags import PARALLEL_SIZES, whole_number, world_size
from vrepro.text import printable
from vrepro_backends.gpus import GPUS_IN_NODE

MAX_BYTES = 8_000_000  # an exported script may carry a miniature model

_LINK = re.compile(r"https://github\.com/[\w.-]{1,100}/[\w.-]{1,100}/(?:issues|pull)/\d{1,9}")
_OF_THE_MACHINE = re.compile(r".*(?:PATH|HOME|DIR|CACHE|ROOT|PRELOAD|PROXY|proxy|VISIBLE_DEVICES)")
_OF_VLLM = re.compile(r"(?:VLLM|AITER)_\w+")
_SLURM_NODES = re.compile(r"^#SBATCH +(?:--nodes[= ]|-N ?)(?!1\b)\d", re.MULTILINE)
OUTPUT_TOKENS = 16
_SIZE = re.compile(r"[1-9][0-9]{0,3}")
_ONE_NODE = "a run uses one node and one server"


@dataclass(frozen=True)
class Imported:
    scenario: dict[str, Any]
    notes: list[str]
    """What was left out or decided, for standard error."""
    machine: Machine = field(default_factory=Machine)
    prose: Prose = field(default_factory=lambda: Prose({}, {}))
    """Where each setting came from, and what the paste says works."""
    has_command: bool = True
    """Whether a whole command starts the server, so that what it lacks was not set."""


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
    known: Callable[[Machine], Known] = lambda _: Known()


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
    clauses, found = read_clauses(page.lines), _launches(page, choices)
    everything, server = found, _the_server(found, clauses, choices) if found else None
    image = server and server.launch.image
    image_name = image.text if image and not image.unknown else ""
    hints = " ".join([*choices.variables.values(), choices.file_name])
    machine = read_machine(page.lines, clauses, image_name, hints)
    known = choices.known(machine)
    has_engine = bool(server and server.starts_engine and (server.flags or not server.stray))
    has_command = has_engine and not page.has_only_a_log and not (server and server.unknown.get("model"))
    if not server or (choices.guesses and not has_engine):
        server = _described_server(server, found, page, choices, known)
        found = [server, *(one for one in found if not one.starts_engine)]
    elif choices.guesses:
        _uncover_model(server, page, choices, known)
    found, line = _its_own(found, server, launches.notes), server.launch.line
    notes = launches.notes + [f"line {one.launch.line}: {note}" for one in found for note in one.notes]
    launches.secrets |= {v for name, v in server.flags.items() if is_secret_name(name) and isinstance(v, str)}
    collected = {name: Word(value) for name, value in collected_variables(text).items()}
    if added := [name for name in collected if name not in server.launch.environment]:
        notes.append(f"taken from the output of collect_env: {', '.join(added)}")
        server.launch.environment = collected | server.launch.environment
    if choices.guesses:
        _drop_gaps(server, notes)
    flags = _flags(server, launches.secrets, notes)
    env, unknown = _environment(server, launches.secrets, notes)
    _check_gaps(server, found, unknown, notes if choices.guesses else None)
    commanded = settings_of({"env": env, "flags": flags})
    prose = _with_prose(commanded, server, everything if has_engine else [], clauses, known)
    if not has_command:
        add_aiter_from_log(prose, page.lines)
    prose.settings = {
        name: value
        for name, value in prose.settings.items()
        if not _holds_a_secret(name.removeprefix("--"), value, launches.secrets)
    }
    notes += prose.notes
    flags = flags_of(prose.settings)
    env = {name: value for name, value in prose.settings.items() if not name.startswith("--")}
    if (server.model or "").startswith("~"):
        notes.append(f"the model's folder starts with ~; write {server.model} out in full")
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
        "steps": _steps(found) or _guessed_steps(clauses, flags, notes),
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
    return Imported(scenario, notes, machine, prose, has_command)


def _launches(page: Page, choices: Choices) -> list[Reading]:
    try:
        return page.find()
    except InputError as error:
        if not choices.guesses:
            raise
        page.launches.notes.append(
            f"the commands cannot be read whole, so only their settings count: {error}"
        )
        return []


def _guessed_model(page: Page, choices: Choices, known: Known) -> str | None:
    models = [*known.recipes.models, *_shipped_models()]
    return choices.model or guess_model(page.lines, models) or choices.last_resort


@functools.cache
def _shipped_models() -> list[str]:
    return sorted({str(load_scenario(str(path)).document.get("model")) for path in shipped_paths().values()})


def _described_server(
    chosen: Reading | None, found: list[Reading], page: Page, choices: Choices, known: Known
) -> Reading:
    """For a paste in which no command starts one."""
    model = next((one.model for one in found if one.steps and one.model), None)
    if not (model := model or _guessed_model(page, choices, known)):
        if chosen:
            return chosen
        raise InputError(
            "the report has no command that starts vLLM, and names no model; give --set model=NAME"
            if choices.guesses
            else "found no command that starts vLLM; paste `vllm serve`, `docker run`, a manifest, "
            "`LLM(...)`, the server's log, `vllm bench`, `lm_eval` or `pytest`"
        )
    page.launches.notes.append("no command starts a server, so its model and settings are read from the text")
    return read_launch(Invocation(1, "serve", [Word(model)], dict(page.launches.script_environment), None))


def _uncover_model(server: Reading, page: Page, choices: Choices, known: Known) -> None:
    name = server.model or ""
    is_hidden = not name or (server.unknown.get("model") and not re.fullmatch(r"[\w.-]+/[\w./-]+", name))
    is_hidden = bool(is_hidden or re.fullmatch(r"[A-Z_]+|/?path/to/model|your\W.*", name))
    if is_hidden and (model := _guessed_model(page, choices, known)):
        server.notes.append(f"the command hides its model; it is guessed to be {model}")
        server.model, is_hidden = model, False
    if not is_hidden:
        server.unknown["arguments"] = server.unknown.pop("model", [])


def _drop_gaps(server: Reading, notes: list[str]) -> None:
    """A value that is not given costs its flag, or only its key in the flag's JSON."""
    for name, value in list(server.flags.items()):
        if name in PARALLEL_SIZES and not server.unknown.get(name) and not _SIZE.fullmatch(str(value)):
            notes.append(f"--{name} is left out, since '{str(value)[:40]}' is no number of GPUs")
        elif not server.unknown.get(name) or (isinstance(value, dict) and "$" not in json.dumps(value)):
            continue
        del server.flags[name]


def _role_of(reading: Reading, clauses: list[Clause]) -> Role:
    there = [one for one in clauses if one.line == reading.launch.line]
    return next((one.role for one in there if one.is_code or "vllm" in one.text), Role.FAILING)


def _with_prose(
    commanded: Settings, server: Reading, launched: list[Reading], clauses: list[Clause], known: Known
) -> Prose:
    """`launched` is every command on the page, or empty if none starts a server."""
    line, lines = server.launch.line, {one.launch.line for one in launched}
    # The shell has read these blocks, and all code outside a fence.
    read = {one.group for one in clauses if one.is_code and one.line in lines} | ({-1} if launched else set())
    is_working = bool(launched) and _role_of(server, clauses) is Role.WORKING
    prose = read_prose(
        [one for one in clauses if not (one.is_code and one.group in read)] if server.model else [],
        Prose(commanded, dict.fromkeys(commanded, Source(Evidence.COMMAND, line))),
        known.vocabulary,
        has_command=bool(launched),
        overrules=is_working,
    )
    for other in launched:
        if other.starts_engine and other.model == server.model and _role_of(other, clauses) is Role.WORKING:
            env = {name: word.text for name, word in other.launch.environment.items() if not word.unknown}
            flags = {name: value for name, value in other.flags.items() if not other.unknown.get(name)}
            before = prose.settings if other is server else commanded
            changes = difference(before, settings_of({"env": env, "flags": flags}))
            # Beside another change, a parallel size that is gone was only not typed again.
            rest = [one for one in changes if not (one.is_absent and one.name in SIZES)]
            prose.workarounds.append(Workaround(other.launch.line, tuple(rest or changes)))
    return prose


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


def _the_server(found: list[Reading], clauses: list[Clause], choices: Choices) -> Reading:
    engines = [one for one in found if one.starts_engine]
    servers: list[Reading] = []
    for one in engines or [one for one in found if one.model] or found[:1]:
        servers += [] if any(_settings(one) == _settings(other) for other in servers) else [one]
    if choices.pick and choices.pick > len(servers):
        raise InputError(f"--pick {choices.pick}: the paste starts only {len(servers)}; count from 1")
    failing = [one for one in servers if _role_of(one, clauses) is not Role.WORKING] or servers
    failing.sort(key=lambda one: _role_of(one, clauses) is Role.ASIDE)
    chosen = servers[choices.pick - 1] if choices.pick else failing[0]
    work_together = all(_is_split(one.flags) or _spans_nodes(one.flags) for one in servers)
    if failing[1:] and not (choices.pick or choices.guesses or work_together):
        first, other = failing[:2]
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
        if not _SIZE.fullmatch(size := str(flags.get(name, 1))):
            raise InputError(f"--{name} takes a number of GPUs, not '{size[:40]}'")
    return world_size(flags)


def _guessed_steps(clauses: list[Clause], flags: dict[str, Any], notes: list[str]) -> list[dict[str, Any]]:
    """A quarter longer than the length in the text, but within the context."""
    if not (said := guess_prompt_tokens(clauses)):
        return []
    tokens, context = said[0] * 5 // 4, whole_number(flags.get("max-model-len"))
    tokens = min(tokens, context - OUTPUT_TOKENS) if context else tokens
    if tokens < 1:
        return []
    notes.append(f"line {said[1]} speaks of prompts of {said[0]:,} tokens, so one of {tokens:,} is sent")
    traffic = {"count": 1, "concurrency": 1, "prompt_tokens": tokens, "output_tokens": OUTPUT_TOKENS}
    return [{"requests": traffic}]


def _steps(found: list[Reading]) -> list[dict[str, Any]]:
    steps = {json.dumps(step): None for one in found for step in one.steps}
    return [json.loads(step) for step in steps]
