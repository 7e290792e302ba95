"""Whose code a line is: ROCm's own, another platform's, or shared."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import PurePosixPath

from vrepro.builds.trees import BASE_DOCKERFILE, ENVIRONMENT_INPUTS, changes_native_code, is_unused
from vrepro.search.gate.checkout import Checkout
from vrepro.search.lines.changed import Line
from vrepro.search.lines.source import Source, name_of, words_in

_ROCM = re.compile(r"rocm|aiter|amd|hip|mori(io)?|gfx\w*|rdna\d*|mi3\w+")
# Not `cuda` or `cpu` alone: ROCm runs CUDA graphs and the CUDA communicator, and offloads to the CPU.
_OTHERS = re.compile(
    r"(?<![a-z])([xth]pu|neuron|nvidia|flashinfer|trtllm|cutlass|cutedsl)(?![a-z])"
    r"|^vllm/platforms/(cuda|\w*cpu)\.py|/cpu_(worker|model_runner|attn|communicator)\.py"
)
_ANSWERS = {f"is_{name}": False for name in ("cuda", "cpu", "xpu", "tpu", "hpu", "neuron", "out_of_tree")}
_ANSWERS |= {"is_rocm": True, "is_cuda_alike": True}
_NATIVE_SUFFIXES = (".hip", ".cu", ".cuh", ".cpp", ".h", ".hpp", ".s", ".co")
_PACKAGING = ("pyproject.toml", "setup.py")


def value_on_rocm(test: ast.expr) -> bool | None:
    """The condition's value there; None if that depends on more than the platform."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return None if (value := value_on_rocm(operand)) is None else not value
        case ast.BoolOp(operator, operands):
            deciding, values = isinstance(operator, ast.Or), list(map(value_on_rocm, operands))
            return deciding if deciding in values else None if None in values else not deciding
        case ast.Call(ast.Attribute(owner, question)) if name_of(owner) == "current_platform":
            return _ANSWERS.get(question)
    return False if name_of(test) == "TYPE_CHECKING" else None


def is_shut_off(source: Source, node: ast.AST) -> bool:
    """Whether a condition above it keeps ROCm out."""
    return any(value_on_rocm(test) is (not wanted) for test, wanted in source.guards(node))


def _names_rocm(text: str) -> bool:
    return any(map(_ROCM.fullmatch, words_in(text)))


def is_rocms_own(line: Line) -> bool:
    conditions = (ast.unparse(test) for test, wanted in line.source.guards(line.statement) if wanted)
    return any(map(_names_rocm, [line.file, line.source.scope_of(line.statement), *conditions]))


def is_named_for_others(file: str) -> bool:
    return bool(_OTHERS.search(file.lower())) and not _names_rocm(file)


def needs_hardware(file: str) -> bool:
    """Native code, the pins of torch and AITER, and tuning tables: a described GPU runs none of them."""
    if file.startswith("vllm/") and not file.endswith((".py", ".md")):
        return _names_rocm(file) or (file.endswith(_NATIVE_SUFFIXES) and not is_named_for_others(file))
    is_compiled = changes_native_code(file) and not is_unused(file, with_rust=False)
    is_other = is_named_for_others(file) or file in _PACKAGING or file.endswith(".md")
    return file == BASE_DOCKERFILE or (is_compiled and not is_other)


def bears_on_any_run(file: str) -> bool:
    """For a file with no changed line of Python: the build's packages, its data, or a module that is gone."""
    if is_named_for_others(file) or file.endswith(".md") or "cuda" in PurePosixPath(file).name.split("."):
        return False
    return file.startswith("vllm/") or file in (*ENVIRONMENT_INPUTS, *_PACKAGING)


def _imported(source: Source) -> Iterator[tuple[ast.AST, str]]:
    """Each module that it may import, also by a name in a string."""
    package = PurePosixPath(source.file).parent.parts
    for node in source.parents:
        match node:
            case ast.Import(names):
                yield from ((node, alias.name) for alias in names)
            case ast.ImportFrom(module, names, level):
                start = [*(package[: len(package) - level + 1] if level else ()), *filter(None, [module])]
                yield from ((node, ".".join([*start, alias.name])) for alias in names)
            case ast.Constant(str(text)) if _names_rocm(source.file) or "/models/" in source.file:
                yield node, text


class Imports:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout, self._importers = checkout, cache(self._find_importers)

    def _find_importers(self, file: str) -> set[str]:
        """A folder such as `nvidia/` is taken as one module."""
        parts = PurePosixPath(file).with_suffix("").parts
        depth = next((at for at, part in enumerate(parts, 1) if _OTHERS.search(part)), len(parts))
        module, found = ".".join(parts[:depth]), set()
        for other in self._checkout.mentioning(parts[depth - 1]):
            text = self._checkout.text(other)
            if module not in text and not re.search(
                rf"(from \.|import ).*\b{re.escape(parts[depth - 1])}\b", text
            ):
                continue
            source = self._checkout.source(other)
            # Shared code imports these inside the functions that only their platform calls.
            is_shared = not (_names_rocm(other) or "/models/" in other)
            nodes = (node for node, name in _imported(source) if f"{name}.".startswith(f"{module}."))
            if any(
                not (is_shut_off(source, node) or (is_shared and source.function_of(node))) for node in nodes
            ):
                found.add(other)
        return found

    def may_load(self, file: str) -> bool:
        """False for a file that is named for another platform, and that only such files import."""
        waiting, seen = [file], {file}
        while waiting:
            if not is_named_for_others(one := waiting.pop()):
                return True
            waiting += self._importers(one) - seen
            seen.update(waiting)
        return False
