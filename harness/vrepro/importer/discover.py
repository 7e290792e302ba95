"""Find every launch on a page: in manifests and shell first, and failing that in Python or a log."""

import re
from dataclasses import replace

from vrepro.errors import InputError
from vrepro.importer.launchers import Invocation, Invocations
from vrepro.importer.manifests import config_file, read_manifest
from vrepro.importer.page import readings
from vrepro.importer.programs import Reading, read_launch
from vrepro.importer.python_source import read_log, read_python
from vrepro.importer.shell import Shell
from vrepro.importer.words import Word
from vrepro.importer.yaml_blocks import blocks

_MOST_LAUNCHES = 200
SERVERS_VARIABLE = re.compile(r"(?:VLLM|AITER|HIP|HSA|ROCR|NCCL|RCCL|AMD|TRITON)_\w+|CUDA_VISIBLE_DEVICES")


class Page:
    def __init__(self, text: str, variables: dict[str, str], launches: Invocations) -> None:
        self.lines, self.launches = text.split("\n"), launches
        self._given = {name: [Word(value)] for name, value in variables.items()}
        self._blocks = list(blocks(self.lines))
        self._shell = self._new_shell()
        self.has_only_a_log = False
        launches.keep_secrets({name: value[0] for name, value in self._given.items()})

    def _new_shell(self) -> Shell:
        exported = dict.fromkeys(filter(SERVERS_VARIABLE.fullmatch, self._given))
        return Shell(self.launches, dict(self._given), exported, given=self._given)

    def environment(self) -> dict[str, Word]:
        """What the page's shell exports, for an engine that no command of the page starts."""
        return self._shell.environment() | self.launches.script_environment

    def find(self) -> list[Reading]:
        """Empty if nothing on the page starts vLLM."""
        commands = self._commands()
        if any(_is_whole(one) for one in commands):
            return commands
        clients = [one for one in commands if not one.starts_engine]
        notes = list(self.launches.notes)
        for read in (read_python, read_log):
            self.launches.found = []
            read(self.lines, self.environment(), self.launches)
            engines = self._read(self.launches.found)
            if any(map(_is_whole, engines)):
                # A command with gaps still tells the variables and the image, which a log does not.
                for launch in [one.launch for one in commands if one.starts_engine][:1]:
                    for engine in engines:
                        engine.launch.environment = launch.environment | engine.launch.environment
                        engine.launch.image = launch.image
                self.has_only_a_log = read is read_log and commands == clients
                return [*filter(_is_whole, engines), *clients]
            if engines and not any(one.starts_engine and one.flags for one in commands):
                commands, notes = [*engines, *clients], list(self.launches.notes)
            self.launches.notes = list(notes)
        return commands

    def _commands(self) -> list[Reading]:
        """The launches under the plainest reading of the page that finds a sound one."""
        launches, lines = self.launches, list(self.lines)
        for block in self._blocks:
            if read_manifest(block, self._shell, launches):
                lines[block.start : block.end] = [""] * (block.end - block.start)
        in_manifests, notes = list(launches.found), list(launches.notes)
        plainest: tuple[Shell, list[str]] | None = None
        unsound: list[Reading] = []
        for statements in readings("\n".join(lines)):
            launches.found, launches.notes, self._shell = list(in_manifests), list(notes), self._new_shell()
            self._shell.run(statements)
            if not launches.found:
                self._shell.call_functions()
            if names := list(self._shell.taken_as_empty):
                launches.notes.append(
                    f"taken as empty in conditions: {', '.join(f'${name}' for name in names)}; "
                    "--var NAME=VALUE gives a value"
                )
            plainest = plainest or (self._shell, launches.notes)
            found = self._read(launches.found)
            # "vllm serve hangs at start" is a sentence, and a bare `vllm serve` a mention.
            commands = [one for one in found if one.flags or one.steps or (one.model and not one.stray)]
            plain_words = [
                one for one in commands if not one.flags and not one.steps and (one.model or "").isalpha()
            ]
            if commands:
                return [one for one in commands if one not in plain_words] or commands
            unsound = unsound or [one for one in found if one.starts_engine]
        assert plainest
        self._shell, launches.notes = plainest
        return unsound[:1]

    def _read(self, found: list[Invocation]) -> list[Reading]:
        if len(found) > _MOST_LAUNCHES:
            raise InputError(f"the paste holds over {_MOST_LAUNCHES} vLLM commands; keep the one that fails")
        return [self._with_config(read_launch(launch)) for launch in found]

    def _with_config(self, reading: Reading) -> Reading:
        name, launch = reading.flags.get("config"), reading.launch
        if launch.program != "serve" or not isinstance(name, str):
            return reading
        if (arguments := config_file(name, self._blocks, self.lines, self._shell)) is None:
            reading.notes.append(f"{name} is not in the paste; it must be there when the scenario runs")
            return reading
        filed = read_launch(replace(launch, arguments=arguments))
        del reading.flags["config"]
        reading.unknown.pop("config", None)
        overruled = {f"no-{flag}" for flag in reading.flags} | {
            flag.removeprefix("no-") for flag in reading.flags
        }
        flags = {flag: value for flag, value in filed.flags.items() if flag not in overruled}
        unknown = {flag: why for flag, why in filed.unknown.items() if flag not in overruled}
        model = reading.model or filed.model
        return replace(reading, model=model, flags=flags | reading.flags, unknown=unknown | reading.unknown)


def _is_whole(reading: Reading) -> bool:
    """Whether it starts an engine, and the page tells all of its settings."""
    gaps = [name for name, why in reading.unknown.items() if why and name not in ("host", "port")]
    is_a_word = not reading.flags and (reading.model or "").isalpha()
    return reading.starts_engine and bool(reading.model) and not (gaps or reading.stray or is_a_word)
