"""A build's own words: its flags and variables, and the values that each takes. Its source is only parsed."""

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

FILES = (
    *("vllm/envs.py", "vllm/config/*.py", "vllm/engine/arg_utils.py", "vllm/entrypoints/*/cli_args.py"),
    *("vllm/attention/backends/registry.py", "vllm/v1/attention/backends/registry.py"),
    *("vllm/v1/attention/backends/*/*/registry.py", "vllm/model_executor/layers/quantization/__init__.py"),
)
NUMBER = re.compile(r"-?\d{1,18}(?:\.\d{1,18})?(?:[eE]-?\d{1,2}|[kKmMgGtT])?")
_TRUTH_VALUES = ("0", "1", "true", "false")
_DEEPEST = 6


@dataclass(frozen=True)
class Values:
    """What a setting takes besides free text, which may name a file, a class or another machine."""

    is_switch: bool = False
    is_number: bool = False
    choices: frozenset[str] = frozenset()
    keys: Mapping[str, "Values"] = field(default_factory=dict)
    """Of a flag that takes JSON."""

    def __or__(self, other: "Values") -> "Values":
        return Values(
            self.is_switch or other.is_switch,
            self.is_number or other.is_number,
            self.choices | other.choices,
            {**self.keys, **other.keys},
        )

    def choice(self, text: str) -> str | None:
        """In the build's own spelling."""
        return next((one for one in sorted(self.choices) if one.lower() == text.lower()), None)

    def takes(self, value: Any) -> bool:
        if isinstance(value, list):
            return all(map(self.takes, value))
        text = str(value)
        return bool(
            (self.is_switch and text.lower() in _TRUTH_VALUES)
            or (self.is_number and NUMBER.fullmatch(text))
            or self.choice(text)
        )


def opposites(flag: str) -> list[str]:
    """The flags that undo a switch. Later releases pair `--enable-x` with `--disable-x`."""
    if flag.startswith("no-"):
        return [flag.removeprefix("no-")]
    verb, _, rest = flag.partition("-")
    inverse = {"enable": "disable", "disable": "enable"}.get(verb)
    return [f"no-{flag}", f"{inverse}-{rest}"] if inverse else [f"no-{flag}"]


def _union(parts: Iterable[Values]) -> Values:
    values = Values()
    for part in parts:
        values |= part
    return values


def _name(node: ast.AST | None) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _constants(node: ast.AST) -> frozenset[str]:
    return frozenset(str(one.value) for one in ast.walk(node) if isinstance(one, ast.Constant))


def _annotated(nodes: Iterable[ast.AST]) -> dict[str, ast.expr]:
    return {_name(node.target): node.annotation for node in nodes if isinstance(node, ast.AnnAssign)}


class Vocabulary:
    """With no tree it is empty."""

    def __init__(self, tree: Path | None = None) -> None:
        self._paths = [path for pattern in FILES for path in sorted(tree.glob(pattern))] if tree else []

    @cached_property
    def _modules(self) -> dict[Path, ast.Module]:
        modules = {}
        for path in self._paths:
            with contextlib.suppress(SyntaxError, ValueError):  # A checkout may be halfway through an edit.
                modules[path] = ast.parse(path.read_bytes())
        return modules

    @cached_property
    def _definitions(self) -> dict[str, ast.ClassDef | ast.expr]:
        """Classes and type aliases. Outside type checking vLLM sets some of these names to `Any` or `str`."""
        found: dict[str, ast.ClassDef | ast.expr] = {}
        for node in (node for module in self._modules.values() for node in module.body):
            if isinstance(node, ast.ClassDef):
                found[node.name] = node
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                found.setdefault(_name(target), node.value)
        return found

    def _values(self, node: ast.AST | None, depth: int = 0) -> Values:
        def inner(parts: Iterable[ast.AST | None]) -> Values:
            return _union(self._values(part, depth + 1) for part in parts)

        match node if depth <= _DEEPEST else None:
            case ast.Name("bool"):
                return Values(is_switch=True)
            case ast.Name("int" | "float"):
                return Values(is_number=True)
            case ast.Name(name) | ast.Constant(str(name)):
                return inner([self._definitions.get(name)])
            case ast.BinOp(left, _, right):
                return self._values(left, depth) | self._values(right, depth)
            case ast.Subscript(generic, inside) if _name(generic) not in ("dict", "type", "Callable"):
                items = inside.elts if isinstance(inside, ast.Tuple) else [inside]
                if _name(generic) != "Literal":
                    return _union(self._values(item, depth) for item in items)
                written = frozenset(str(item.value) for item in items if isinstance(item, ast.Constant))
                return Values(choices=written) | inner(item for item in items if isinstance(item, ast.Name))
            case ast.ClassDef(bases=bases, body=body) if any("Enum" in _name(base) for base in bases):
                names = frozenset(_name(one.targets[0]) for one in body if isinstance(one, ast.Assign))
                return Values(is_number=any(_name(base) == "IntEnum" for base in bases), choices=names)
            case ast.ClassDef(bases=bases, body=body):
                keys = {name: self._values(kind, depth + 1) for name, kind in _annotated(body).items()}
                return inner(bases) | Values(keys=keys)
        return Values()

    def _class(self, name: str) -> Values:
        return self._values(self._definitions.get(name))

    def _declared(self, module: ast.Module) -> Iterator[tuple[str, Values]]:
        """The flags of each `add_argument`."""
        nodes = list(ast.walk(module))
        # As in `cache_kwargs = get_kwargs(CacheConfig)`, and then `**cache_kwargs["block_size"]`.
        configs = {
            _name(node.targets[0]): self._values(node.value.args[0]).keys
            for node in nodes
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
            if _name(node.value.func) == "get_kwargs" and node.value.args
        }
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            if _name(call.func) != "add_argument":
                continue
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            action = ast.unparse(given["action"]) if "action" in given else ""
            values = self._values(given.get("type")) | Values(
                is_switch="store_" in action or "Boolean" in action,
                choices=_constants(given["choices"]) if "choices" in given else frozenset(),
            )
            match given.get(None):
                case ast.Subscript(ast.Name(config), ast.Constant(str(key))):
                    values |= configs.get(config, {}).get(key, Values())
            names = (str(one.value) for one in call.args if isinstance(one, ast.Constant))
            yield from ((name[2:], values) for name in names if name.startswith("--"))

    @cached_property
    def flags(self) -> dict[str, Values]:
        engine, frontend = self._class("AsyncEngineArgs").keys, self._class("FrontendArgs").keys
        flags = {name.replace("_", "-"): values for name, values in frontend.items()}
        for path, module in self._modules.items():
            for name, values in self._declared(module) if "arg" in path.name else ():
                # `--speculative-config` is typed as a plain dict, and read into the class of its name.
                whole = self._class(name.title().replace("-", "")) if name.endswith("-config") else Values()
                flags[name] = values | engine.get(name.replace("-", "_"), Values()) | whole
        return flags

    @cached_property
    def variables(self) -> dict[str, Values]:
        variables: dict[str, Values] = {}
        for module in (module for path, module in self._modules.items() if path.name == "envs.py"):
            typed = (node for block in module.body if isinstance(block, ast.If) for node in block.body)
            variables |= {name: self._values(kind) for name, kind in _annotated(typed).items()}
            for call in (node for node in ast.walk(module) if isinstance(node, ast.Call)):
                if _name(call.func).endswith("with_choices") and len(call.args) > 2:
                    for name in _constants(call.args[0]):
                        variables[name] = Values(choices=_constants(call.args[2]))
        return variables

    def whole_name(self, flag: str) -> str:
        """vLLM's parser takes any start of a name that only one flag has."""
        longer = [name for name in self.flags if name.startswith(flag)]
        return longer[0] if len(longer) == 1 else flag

    def flag(self, name: str) -> Values | None:
        """Also by its negation."""
        return next((self.flags[flag] for flag in (name, *opposites(name)) if flag in self.flags), None)
