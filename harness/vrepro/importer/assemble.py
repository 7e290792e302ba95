"""Write the scenario of the server, or the servers, that a paste starts or describes."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vrepro.errors import InputError
from vrepro.importer.choices import Choices
from vrepro.importer.clauses import Clause, Role, read_clauses
from vrepro.importer.discover import SERVERS_VARIABLE, Page
from vrepro.importer.guesses import (
    GPU_COUNT,
    described_server,
    drop_gaps,
    guessed_steps,
    launches_on,
    uncover_model,
)
from vrepro.importer.known import Known
from vrepro.importer.launchers import Invocations
from vrepro.importer.layout import (
    TRANSFER_FLAG,
    Command,
    Layout,
    fold,
    is_dropped,
    nodes_of,
    sized,
    transfer_of,
)
from vrepro.importer.machine import Machine, collected_variables, read_machine
from vrepro.importer.page import page_text
from vrepro.importer.programs import Reading
from vrepro.importer.prose import (
    SIZES,
    Prose,
    Workaround,
    add_aiter_from_log,
    read_prose,
)
from vrepro.importer.recipe import Recipe, is_recipe
from vrepro.importer.recipe_scenarios import recipe_document
from vrepro.importer.servers import is_split, its_own, role_of, the_server
from vrepro.importer.settings import (
    Evidence,
    Settings,
    Source,
    difference,
    flags_of,
    settings_of,
    variables_of,
)
from vrepro.importer.together import layout_of, partners, router_lines
from vrepro.importer.words import Word
from vrepro.redaction import is_secret_name, redact
from vrepro.scenario import dump_yaml, parse_scenario
from vrepro.syntax.flags import PARALLEL_SIZES, world_size
from vrepro.text import printable

MAX_BYTES = 8_000_000  # an exported script may carry a miniature model

_LINK = re.compile(r"https://github\.com/[\w.-]{1,100}/[\w.-]{1,100}/(?:issues|pull)/\d{1,9}")
_OF_THE_MACHINE = re.compile(r".*(?:PATH|HOME|DIR|CACHE|ROOT|PRELOAD|PROXY|proxy|VISIBLE_DEVICES)")
_OF_VLLM = re.compile(r"(?:VLLM|AITER)_\w+")
_SLURM_NODES = re.compile(r"^#SBATCH +(?:--nodes[= ]|-N ?)(?!1\b)\d", re.MULTILINE)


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
    clauses, found = read_clauses(page.lines), launches_on(page, choices)
    everything, server = found, the_server(found, clauses, choices) if found else None
    image = server and server.launch.image
    image_name = image.text if image and not image.unknown else ""
    hints = " ".join([*choices.variables.values(), choices.file_name])
    machine = read_machine(page.lines, clauses, image_name, hints)
    known = choices.known(machine)
    has_engine = bool(server and server.starts_engine and (server.flags or not server.stray))
    has_command = has_engine and not page.has_only_a_log and not (server and server.unknown.get("model"))
    if not server or (choices.guesses and not has_engine):
        server = described_server(server, found, page, choices, known)
        found = [server, *(one for one in found if not one.starts_engine)]
    elif choices.guesses:
        uncover_model(server, page, choices, known)
    found, line = its_own(found, server, launches.notes), server.launch.line
    notes = launches.notes + [f"line {one.launch.line}: {note}" for one in found for note in one.notes]
    launches.secrets |= {v for name, v in server.flags.items() if is_secret_name(name) and isinstance(v, str)}
    collected = {name: Word(value) for name, value in collected_variables(text).items()}
    if added := [name for name in collected if name not in server.launch.environment]:
        notes.append(f"taken from the output of collect_env: {', '.join(added)}")
        server.launch.environment = collected | server.launch.environment
    failing = [
        one for one in everything if one.model == server.model and role_of(one, clauses) is Role.FAILING
    ]
    # A server that was picked runs alone, with its own connector.
    together = (
        [] if choices.pick and is_split(server.flags) else partners(server, [] if choices.pick else failing)
    )

    def settings(one: Reading) -> tuple[dict[str, Any], dict[str, str]]:
        if choices.guesses:
            drop_gaps(one, notes)
        flags, (env, unknown) = (
            _flags(one, launches.secrets, notes),
            _environment(one, launches.secrets, notes),
        )
        _check_gaps(
            one,
            [one, *(other for other in found if other is not server)],
            unknown,
            notes if choices.guesses else None,
        )
        return flags, env

    for one in together:
        launches.secrets |= {
            v for name, v in one.flags.items() if is_secret_name(name) and isinstance(v, str)
        }
    layout = layout_of(together, page.lines, settings) if together else Layout(*settings(server))
    commanded = settings_of({"env": layout.env, "flags": layout.flags})
    of_routers = router_lines(page.lines)
    sentences = [one for one in clauses if one.line not in of_routers]
    prose = with_prose(commanded, server, everything if has_engine else [], sentences, known)
    if not has_command:
        add_aiter_from_log(prose, page.lines, clauses)
    _drop(prose, lambda name, value: _holds_a_secret(name, value, launches.secrets))
    if "servers" in layout.keys:
        if f"--{TRANSFER_FLAG}" in prose.settings:
            prose.notes.append(f"the text's --{TRANSFER_FLAG} is left out; put it under 'transfer.options'")
        _drop(prose, is_dropped)
    elif layout.keys:
        _drop(prose, lambda name, value: is_dropped(name, value) and name != TRANSFER_FLAG)
    notes += prose.notes
    flags, env = flags_of(prose.settings), variables_of(prose.settings)
    if (server.model or "").startswith("~"):
        notes.append(f"the model's folder starts with ~; write {server.model} out in full")
    notes += _machine_notes(machine, has_image=bool(image_name))
    gpus = _gpus(flags) if server.model else server.launch.gpus
    if not together and server.model and nodes_of(flags) > 1:  # The sentences give its size.
        layout = fold([Command(flags, env)])
        flags, env = layout.flags, layout.env
    notes += [*layout.notes, *_node_notes(layout, launches.needs_nodes or bool(_SLURM_NODES.search(text)))]
    scenario = {
        "version": 1,
        "name": _name(server),
        "links": list(dict.fromkeys(_LINK.findall(text)))[:10],
        "model": server.model,
        "needs": {"gpus": gpus}
        | ({"accelerator": list(machine.accelerators)} if machine.accelerators else {})
        | layout.keys.get("needs", {}),
        "build": f"image:{image_name}" if image_name else machine.build,
        "env": env,
        "flags": flags,
        **{key: layout.keys.get(key) for key in ("servers", "transfer")},
        "steps": _steps(found) or guessed_steps(clauses, flags, notes),
    }
    scenario = {key: value for key, value in scenario.items() if value}
    scenario = sized(scenario) if layout.keys else scenario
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


def with_prose(
    commanded: Settings, server: Reading, launched: list[Reading], clauses: list[Clause], known: Known
) -> Prose:
    """`launched` is every command on the page, or empty if none starts a server."""
    line, lines = server.launch.line, {one.launch.line for one in launched}
    # The shell has read these blocks, and all code outside a fence.
    read = {one.group for one in clauses if one.is_code and one.line in lines} | ({-1} if launched else set())
    is_working = bool(launched) and role_of(server, clauses) is Role.WORKING
    prose = read_prose(
        [one for one in clauses if not (one.is_code and one.group in read)] if server.model else [],
        Prose(commanded, dict.fromkeys(commanded, Source(Evidence.COMMAND, line))),
        known.vocabulary,
        has_command=bool(launched),
        overrules=is_working,
    )
    for other in launched:
        if other.starts_engine and other.model == server.model and role_of(other, clauses) is Role.WORKING:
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


def _node_notes(layout: Layout, needs_nodes: bool) -> Iterator[str]:
    if needs_nodes and not layout.keys:
        yield "the paste needs several nodes, but its flags fit on one; 'needs.nodes' spreads the server"
    if is_split(layout.flags):
        why = (
            "it was picked"
            if transfer_of(layout.flags)
            else "vrepro cannot put its connector behind a router"
        )
        yield f"the paste needs a prefill and a decode server, but this one runs alone, since {why}"


def _holds_a_secret(name: str, value: Any, secrets: set[str]) -> bool:
    text = value if isinstance(value, str) else json.dumps(value)
    long_enough = [secret for secret in secrets if len(secret) >= 8]  # "EMPTY" or "test" may be in anything
    return (is_secret_name(name) and value is not True) or redact(text, long_enough) != text


def _drop(prose: Prose, is_unwanted: Callable[[str, Any], bool]) -> None:
    def is_safe(name: str, value: Any) -> bool:
        return not is_unwanted(name.removeprefix("--"), value)

    prose.settings = {name: value for name, value in prose.settings.items() if is_safe(name, value)}
    prose.workarounds = [
        replace(way, changes=tuple(one for one in way.changes if is_safe(one.name, one.value)))
        for way in prose.workarounds
    ]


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
        if not GPU_COUNT.fullmatch(size := str(flags.get(name, 1))):
            raise InputError(f"--{name} takes a number of GPUs, not '{size[:40]}'")
    return world_size(flags)


def _steps(found: list[Reading]) -> list[dict[str, Any]]:
    steps = {json.dumps(step): None for one in found for step in one.steps}
    return [json.loads(step) for step in steps]
