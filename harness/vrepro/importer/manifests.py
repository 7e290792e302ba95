"""Commands that stand inside YAML: Compose files, Kubernetes manifests, Buildkite steps and eval configs."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from vrepro.errors import InputError
from vrepro.importer.launchers import Invocation, Invocations
from vrepro.importer.options import as_arguments
from vrepro.importer.page import script_statements
from vrepro.importer.shell import Shell
from vrepro.importer.words import Word, interpolated
from vrepro.importer.yaml_blocks import Block
from vrepro.syntax.flags import typed, whole_number
from vrepro.syntax.yaml_text import Mapping

_HOLDS_COMMANDS = re.compile(r"^[ -]*(?:image|server_args|commands?):", re.MULTILINE)
_SPANS_NODES = ("leaderWorkerTemplate", "workerGroupSpecs")
_ENGINE_KEYS = re.compile(r"model|dtype|quantization|[a-z]+(?:[-_][a-z\d]+)+")


def read_manifest(block: Block, shell: Shell, launches: Invocations) -> bool:
    """Returns whether the block was one, so that its lines are not read as shell too."""
    if not _HOLDS_COMMANDS.search(block.text):
        return False
    if block.problem:
        if "image:" in block.text and "vllm" in block.text:
            launches.notes.append(f"{block.problem}. The image and the variables there are left out")
        return False
    before = len(launches.found)
    for parent, mapping in _mappings(block.value, ""):
        line = int(mapping.place.rpartition(":")[2])
        launches.needs_nodes |= parent in _SPANS_NODES or (whole_number(mapping.get("num_nodes")) or 1) > 1
        if "server_args" in mapping:
            _eval_config(mapping, line, shell, launches)
        elif parent != "initContainers" and ("image" in mapping or "build" in mapping):
            is_compose = not parent.endswith("ontainers") and not mapping.keys() & {"args", "env"}
            (_service if is_compose else _container)(mapping, line, shell, launches)
        elif mapping.keys() & {"command", "commands"} and (parent == "steps" or "label" in mapping):
            _buildkite_step(mapping, line, shell, launches)
    return len(launches.found) > before


def config_file(name: str, found: list[Block], lines: list[str], shell: Shell) -> list[Word] | None:
    """The arguments in the pasted file that `--config` names."""
    fitting = [
        block
        for block in found
        if isinstance(block.value, Mapping)
        and not _HOLDS_COMMANDS.search(block.text)
        and any(_ENGINE_KEYS.fullmatch(key) and value is not None for key, value in block.value.items())
    ]
    name = name.rpartition("/")[2]
    named = [one for one in fitting if name in "\n".join(lines[max(0, one.start - 5) : one.start + 1])]
    fenced = [one for one in fitting if re.search(r"```ya?ml", lines[one.start - 1])]
    if len(chosen := named or fenced) != 1:
        return None
    settings = {
        key: interpolated(value, shell.variables)
        if isinstance(value, str) and "$" in value
        else typed(value, key)
        for key, value in chosen[0].value.items()
        if key != name
    }
    inner = chosen[0].value.get(name)  # the file's name may stand above it like a key
    return as_arguments(settings | (typed(inner) if isinstance(inner, Mapping) else {}))


def _mappings(value: Any, parent: str) -> Iterator[tuple[str, Mapping]]:
    if isinstance(value, Mapping):
        yield parent, value
        for key, item in value.items():
            if not key.startswith("x-"):  # Compose's templates count where they are merged in
                yield from _mappings(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _mappings(item, parent)


def _texts(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _split(text: Word, line: int) -> list[Word]:
    try:
        parts = [part for part in shlex.split(text.text.replace("\\\n", " ")) if part.strip()]
    except ValueError as error:
        raise InputError(f"line {line}: a quote in the command is never closed; is it cut short?") from error
    return [Word(part.strip(), text.unknown if "$" in part else ()) for part in parts]


def _variables(value: Any, shell: Shell) -> dict[str, Word]:
    """From a mapping, or from a list of `NAME=value`."""
    pairs = (
        value.items()
        if isinstance(value, dict)
        else [
            (text.partition("=")[0], text.partition("=")[2] if "=" in text else None)
            for text in _texts(value)
        ]
    )
    return {
        name: interpolated(text if isinstance(text, str) else f"${name}", shell.variables)
        for name, text in pairs
        if isinstance(text, str) or name in shell.variables
    }


def _service(service: Mapping, line: int, shell: Shell, launches: Invocations) -> None:
    def words(key: str) -> list[Word]:
        parts = [interpolated(text, shell.variables) for text in _texts(service.get(key))]
        return _split(parts[0], line) if isinstance(service.get(key), str) else parts

    image = interpolated("".join(_texts(service.get("image"))), shell.variables)
    environment = _variables(service.get("environment"), shell)
    listed = service.get("environment")
    bare = [name for name in (listed if isinstance(listed, dict) else _texts(listed)) if "=" not in name]
    left_out = [name for name in bare if name not in environment]
    left_out += [f"its {key}" for key in ("env_file", "volumes", "build", "extends") if key in service]
    _start(shell, launches, line, image, environment, words("entrypoint"), words("command"), left_out)


def _container(container: Mapping, line: int, shell: Shell, launches: Invocations) -> None:
    environment: dict[str, Word] = {}
    left_out = [f"its {key}" for key in ("envFrom", "volumeMounts") if key in container]

    def filled(text: str) -> Word:
        known = environment | {name: value[0] for name, value in shell.given.items()}
        missing = [name for name in re.findall(r"\$\(([A-Z_]\w*)\)", text) if name not in known]
        text = re.sub(r"\$\((\w+)\)", lambda name: known.get(name[1], Word(name[0])).text, text, count=50)
        return Word(text[:100_000], tuple(f"${name} is not defined in the paste" for name in missing))

    for _, entry in _mappings(container.get("env"), ""):
        if isinstance(entry.get("name"), str) and isinstance(entry.get("value"), str):
            environment[str(entry["name"])] = filled(entry["value"])
        elif "valueFrom" in entry:
            left_out.append(str(entry.get("name")))
    image = Word("".join(_texts(container.get("image"))))
    command, arguments = (list(map(filled, _texts(container.get(key)))) for key in ("command", "args"))
    _start(shell, launches, line, image, environment, command, arguments, left_out)


def _start(
    shell: Shell,
    launches: Invocations,
    line: int,
    image: Word,
    environment: dict[str, Word],
    entrypoint: list[Word],
    arguments: list[Word],
    left_out: list[str],
) -> None:
    before = len(launches.found)
    launches.start_container(shell.child({}, None), line, image, environment, entrypoint, arguments)
    if left_out and len(launches.found) > before:
        launches.notes.append(f"line {line}: left out of the container: {', '.join(left_out)}")


def _buildkite_step(step: Mapping, line: int, shell: Shell, launches: Invocations) -> None:
    before = len(launches.found)
    script = "\n".join(_texts(step.get("commands") or step.get("command"))).replace("$$", "$")
    shell.child(_variables(step.get("env"), shell), None).run(script_statements(script, line))
    for launch in launches.found[before:]:
        launch.gpus = whole_number(step.get("num_gpus") or step.get("num_devices")) or 1


def _eval_config(config: Mapping, line: int, shell: Shell, launches: Invocations) -> None:
    """As in vLLM's own GSM8K tests."""
    model = [Word(name) for name in _texts(config.get("model_name") or config.get("model"))]
    arguments = _split(Word(" ".join(_texts(config["server_args"]))), line)
    environment = _variables(config.get("env"), shell)
    launches.keep_secrets(environment)
    launches.found.append(Invocation(line, "serve", [*model, *arguments], environment, None))
    counts = {"limit": config.get("num_questions"), "num-fewshot": config.get("num_fewshot")}
    if any(counts.values()):
        client = as_arguments({"model": "local-completions", "tasks": "gsm8k"} | counts)
        launches.found.append(Invocation(line, "lm_eval", client, {}, None))
    if "accuracy_threshold" in config:
        launches.notes.append(f"line {line}: accuracy_threshold is left out; add it as 'expect.accuracy'")
