"""See through wrappers and containers to the commands that start vLLM or send it traffic."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from vrepro.importer.page import WRAPPERS, script_statements
from vrepro.importer.shell import Command, Shell
from vrepro.importer.words import Word, joined
from vrepro.redaction import is_secret_name

Program = Literal["serve", "bench serve", "bench throughput", "bench latency", "lm_eval", "pytest"]

# The start of a command line, with folders and the interpreter taken off.
_PROGRAMS: list[tuple[str, Program]] = [
    (r"(?:vllm|vllm\.entrypoints\.cli\.main) serve", "serve"),
    (r"vllm\.entrypoints\.[\w.]*api_server[\w.]*|api_server\.py", "serve"),
    (r"(?:vllm|vllm\.entrypoints\.cli\.main) bench serve|benchmark_serving\.py", "bench serve"),
    (r"(?:vllm|vllm\.entrypoints\.cli\.main) bench throughput|benchmark_throughput\.py", "bench throughput"),
    (r"(?:vllm|vllm\.entrypoints\.cli\.main) bench latency|benchmark_latency\.py", "bench latency"),
    (r"lm[_-]eval(?: run)?", "lm_eval"),
    (r"pytest|py\.test", "pytest"),
]
_CONTAINERS = ("docker", "podman", "nerdctl")
_SHELLS = ("bash", "sh", "zsh")
_RUNNABLE = re.compile(r"vllm|lm[_-]eval|pytest|python[\d.]*|bash|sh|zsh|docker|podman|nerdctl")
_CHANGES_THE_BUILD = re.compile(
    r"(?:python[\d.]* -m )?pip3? install |git (?:apply|cherry-pick|revert) |patch |sed -i"
)
# Every other option of `docker run` and `docker exec` takes a value.
_DOCKER_SWITCHES = re.compile(
    r"-[ditPq]+|--(?:rm|detach|interactive|tty|privileged|init|read-only|publish-all|no-healthcheck|quiet"
    r"|oom-kill-disable|sig-proxy|replace|disable-content-trust|use-api-socket)"
)


@dataclass
class Invocation:
    line: int
    program: Program
    arguments: list[Word]
    environment: dict[str, Word]
    image: Word | None
    unexported: list[str] = field(default_factory=list)
    gpus: int = 1  # for a program whose arguments do not say


@dataclass
class Invocations:
    """Collects launches from the commands that a shell comes across."""

    found: list[Invocation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    secrets: set[str] = field(default_factory=set)
    needs_nodes: bool = False  # the paste joins several machines
    script_environment: dict[str, Word] = field(default_factory=dict)  # of the last Python script started
    inline_python: dict[int, str] = field(default_factory=dict)  # of each `python -c` with an engine, by line
    _container: tuple[dict[str, Word], Word] | None = None  # the last one started, for `docker exec`

    def __call__(self, shell: Shell, command: Command) -> None:
        environment = shell.environment() | command.prefix
        self.keep_secrets(
            {name: joined(value) for name, value in shell.variables.items() if is_secret_name(name)}
        )
        self._follow(shell, command.line, command.words, environment, shell.image)

    def keep_secrets(self, values: dict[str, Word]) -> None:
        self.secrets |= {
            word.text for name, word in values.items() if is_secret_name(name) and not word.unknown
        }

    def _follow(
        self, shell: Shell, line: int, words: list[Word], environment: dict[str, Word], image: Word | None
    ) -> None:
        if [word.text for word in words[:2]] == ["uv", "pip"]:
            words = words[1:]
        words = _unwrapped(words, environment)
        self.keep_secrets(environment)
        if not words:
            return
        name = _basename(words[0])
        if name in _CONTAINERS and image is shell.image:
            self._docker(shell, line, words[1:], environment)
        elif name in _SHELLS or name == "eval":
            scripts = [after for word, after in pairwise(words) if re.fullmatch(r"-\w*c", word.text)]
            if name == "eval" or scripts:
                script = joined(words[1:]) if name == "eval" else scripts[0]
                shell.child(environment, image).run(script_statements(script.text, line))
            elif words[1:]:
                self.notes.append(f"line {line}: the script {words[1].text} is not read")
        elif name == "exit" and shell.is_on_a_known_branch:
            shell.has_left = bool(self.found)
            if not self.found:
                self.notes.append(f"line {line}: with these values the script exits here; it is read on")
        elif name == "ray":
            self.needs_nodes |= any(word.text.startswith("--address") for word in words)
        elif _CHANGES_THE_BUILD.match(text := " ".join([name, *(word.text for word in words[1:8])])):
            self.notes.append(f"line {line}: `{text[:80]}` is left out; it may change what is installed")
        elif name in ("source", ".") and words[1:] and not words[1].text.endswith("activate"):
            self.notes.append(
                f"line {line}: {words[1].text} is not read, so its variables and functions are left out"
            )
        elif name == "curl" and any("/v1/" in word.text and "models" not in word.text for word in words):
            self.notes.append(f"line {line}: the curl request is left out; add a 'requests' step like it")
        elif recognised := _recognise(words):
            unexported = [name for name in shell.variables if name not in environment]
            self.found.append(Invocation(line, *recognised, environment, image, unexported))
        elif re.fullmatch(r"python[\d.]*|torchrun", name) and not re.fullmatch(r"python [\d.]+", text):
            self.script_environment = environment
            code = next((after.text for word, after in pairwise(words) if word.text == "-c"), "")
            if "LLM(" in code:
                self.inline_python[line] = code
            else:
                self.notes.append(f"line {line}: the Python that `{text[:80]}` runs is left out")

    def _docker(self, shell: Shell, line: int, words: list[Word], host: dict[str, Word]) -> None:
        words = words[1:] if words and words[0].text == "container" else words
        if not words or words[0].text not in ("run", "exec", "create"):
            return
        options, rest = _docker_options(words[1:])
        if not rest:
            return
        environment: dict[str, Word] = {}
        image = rest[0]
        if words[0].text == "exec":
            environment, image = (
                (dict(self._container[0]), self._container[1]) if self._container else ({}, Word(""))
            )
        entrypoint: list[Word] = []
        for option, value in options:
            if option in ("-e", "--env"):
                name, equals, text = value.text.partition("=")
                if equals or name in host:
                    environment[name] = value._replace(text=text) if equals else host[name]
                else:
                    self.notes.append(f"line {line}: {name} is left out: the paste gives it no value")
            elif option == "--entrypoint":
                entrypoint = [value] if value.text else []
            elif option == "--env-file":
                self.notes.append(f"line {line}: {value.text} is not read; add its variables to 'env'")
            elif option in ("-v", "--volume", "--mount"):
                self.notes.append(f"line {line}: the container's mounts are left out; check paths inside it")
        self.start_container(shell, line, image, environment, entrypoint, rest[1:])

    def start_container(
        self,
        shell: Shell,
        line: int,
        image: Word,
        environment: dict[str, Word],
        entrypoint: list[Word],
        arguments: list[Word],
    ) -> None:
        self._container = (environment, image)
        self.keep_secrets(environment)
        command = entrypoint + arguments
        first = _basename(command[0]) if command else "bash"
        if first in ("sleep", "tail") or (
            first in _SHELLS and not any(re.fullmatch(r"-\w*c", word.text) for word in command)
        ):
            # What follows in the paste is typed inside the container.
            shell.variables |= {name: [value] for name, value in environment.items()}
            shell.exported, shell.image = dict.fromkeys(environment), image
            return
        if not entrypoint and not _RUNNABLE.fullmatch(first) and first not in WRAPPERS:
            # The official images start the server themselves, and take its arguments.
            if first in ("serve", "bench"):
                command = [Word("vllm"), *command]
            elif "vllm" in image.text or any(word.text.startswith("--model") for word in command):
                command = [Word("vllm"), Word("serve"), *command]
        self._follow(shell, line, command, dict(environment), Word(*image))


def _basename(word: Word) -> str:
    return word.text.rpartition("/")[2]


def _unwrapped(words: list[Word], environment: dict[str, Word]) -> list[Word]:
    """The command behind `env`, `nohup`, `srun` and the like. Their assignments go into `environment`."""
    if not words or _basename(words[0]) not in WRAPPERS:
        return words
    for index, word in enumerate(words[1:], 1):
        name, equals, value = word.text.partition("=")
        before = words[index - 1].text
        if before in ("-u", "--unset") and any(_basename(w) == "env" for w in words[:index][-20:]):
            environment.pop(word.text, None)
        elif equals and name.isidentifier():
            environment[name] = word._replace(text=value)
        elif word.text == "-i" and before == "env":
            environment.clear()
        elif _RUNNABLE.fullmatch(_basename(word)) and before not in (
            "-n",
            "--name",
            "-J",
            "--with",
            "--from",
        ):
            return words[index:]
    return []


def _recognise(words: list[Word]) -> tuple[Program, list[Word]] | None:
    if re.fullmatch(r"python[\d.]*", _basename(words[0])) or words[0].unknown:
        start = next((i for i, word in enumerate(words[1:], 1) if not word.text.startswith("-")), 0)
        words = words if _basename(words[0]) == "vllm" else words[start:]
    texts = [_basename(words[0]), *(word.text for word in words[1:3])]
    for length in (3, 2, 1):
        for pattern, program in _PROGRAMS:
            if length <= len(texts) and re.fullmatch(pattern, " ".join(texts[:length])):
                return program, words[length:]
    return None


def _docker_options(words: list[Word]) -> tuple[list[tuple[str, Word]], list[Word]]:
    options, index = [], 0
    while index < len(words):
        word = words[index]
        if not word.text.startswith("-"):
            if (
                word.unknown
                and index + 1 < len(words)
                and re.match(r"-[ev]$|.*vllm.*:", words[index + 1].text)
            ):
                options.append(("--env-file", word))  # such as $DOCKER_OPTIONS, which may set variables too
                index += 1
                continue
            break
        name, equals, value = word.text.partition("=")
        if re.match(r"-[evpuwmh][^=]", word.text):  # -eNAME=1
            options.append((word.text[:2], word._replace(text=word.text[2:])))
        elif equals:
            options.append((name, word._replace(text=value)))
        elif not _DOCKER_SWITCHES.fullmatch(name) and index + 1 < len(words):
            index += 1
            options.append((name, words[index]))
        index += 1
    return options, words[index:]
