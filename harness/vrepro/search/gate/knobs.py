"""The variables, flags and attention backends that a checkout declares, and which of them some code names."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

from vrepro.search.gate.checkout import Checkout
from vrepro.search.lines.source import name_of, words_in

Way = dict[str, str]
"""Settings by key, as for --set. An empty one means that no setting is known to matter."""

BACKEND, _CACHE_TYPE = "flags.attention-backend", "flags.kv-cache-dtype"
_CHOOSE_KERNELS = ("attention", "kernel")
_SAY_NOTHING = {"vllm", "rocm", "use", "enable", "aiter", "auto", "backend", "dtype", "kv", "cache", "mode"}
_OF_ANY_KERNEL = {"attn", "torch", "fp8"}


def literal(node: ast.AST | None) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return node and ast.literal_eval(node)
    return None


def as_setting(key: str, value: object) -> str:
    if key.startswith("env."):
        return str(int(value)) if isinstance(value, bool) else str(value)
    return value if isinstance(value, str) else json.dumps(value)


def _fields(node: ast.AST) -> dict[str, ast.AnnAssign]:
    return {name_of(one.target): one for one in ast.walk(node) if isinstance(one, ast.AnnAssign)}


def stems_in(text: str) -> set[str]:
    text = re.sub(r"w\d+a16", "bf16", text.replace("rotary", "rope"))
    return {word.removesuffix("s") for word in words_in(text)}


def _own_words(name: str) -> set[str]:
    return stems_in(name) - _SAY_NOTHING


class Knobs:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout

    def _classes(self, file: str) -> dict[str, ast.ClassDef]:
        body = self._checkout.source(file).tree.body
        return {one.name: one for one in body if isinstance(one, ast.ClassDef)}

    @cached_property
    def _declared(self) -> dict[str, ast.AnnAssign]:
        """By the key that sets each."""
        variables = _fields(self._checkout.source("vllm/envs.py").tree)
        found = {f"env.{name}": field for name, field in variables.items() if name.startswith("VLLM_")}
        flags = _fields(self._classes("vllm/engine/arg_utils.py").get("EngineArgs", ast.Pass()))
        flags.pop("trust_remote_code", None)
        found |= {f"flags.{name.replace('_', '-')}": field for name, field in flags.items()}
        for part in _CHOOSE_KERNELS:
            nested = _fields(self._classes(f"vllm/config/{part}.py").get(f"{part.title()}Config", ast.Pass()))
            found |= {f"flags.{part}-config.{name}": nested[name] for name in nested if name not in flags}
        return found

    @cached_property
    def _aliases(self) -> dict[str, ast.expr]:
        sources = (self._checkout.source(f"vllm/config/{part}.py") for part in (*_CHOOSE_KERNELS, "cache"))
        assignments = (one for source in sources for one in source.tree.body if isinstance(one, ast.Assign))
        return {name_of(one.targets[0]): one.value for one in assignments}

    def _listed_in(self, file: str) -> dict[str, str]:
        """The name of the backend in each file. No flag chooses a model's own."""
        members = (
            one for enum in self._classes(file).values() if "Mamba" not in enum.name for one in enum.body
        )
        found: dict[str, str] = {}
        for one in members:
            if isinstance(one, ast.Assign) and (path := str(literal(one.value))).startswith("vllm.v1."):
                found.setdefault(path.rpartition(".")[0].replace(".", "/") + ".py", name_of(one.targets[0]))
        return found

    @cached_property
    def backends(self) -> dict[str, str]:
        return self._listed_in("vllm/v1/attention/backends/registry.py")

    @cached_property
    def prefill_backends(self) -> dict[str, Way]:
        listed = self._listed_in("vllm/v1/attention/backends/mla/prefill/registry.py")
        return {file: {"flags.attention-config.mla_prefill_backend": name} for file, name in listed.items()}

    def default_of(self, key: str) -> str | None:
        field = self._declared.get(key) if key.startswith("env.") else None
        return as_setting(key, literal(field.value)) if field else None

    def choices_of(self, kind: ast.expr | None) -> list[str]:
        """The texts that a value of this type may be."""
        found = []
        for node in ast.walk(kind or ast.Pass()):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.append(node.value)
            elif isinstance(node, ast.Name) and node.id in self._aliases:
                found += self.choices_of(self._aliases[node.id])
        return found

    def read_by(self, node: ast.expr) -> tuple[str, ast.expr] | None:
        """The key that sets this very value, and the value's type."""
        name = name_of(node)
        owner = name_of(node.value) if isinstance(node, ast.Attribute) else ""
        if owner == "pass_config" and name.startswith(("fuse_", "enable_")):
            return f"flags.compilation-config.pass_config.{name}", ast.Name("bool")
        keys = [f"env.{name}"]
        if owner.endswith("_config") and not owner.startswith(("hf_", "quant")):
            keys += [f"flags.{name.replace('_', '-')}", f"flags.{owner.replace('_', '-')}.{name}"]
        return next(((key, self._declared[key].annotation) for key in keys if key in self._declared), None)

    def _switches(self) -> Iterator[tuple[set[str], Way]]:
        """ROCm's own that are off by default, each with its words."""
        for key, field in self._declared.items():
            own = _own_words(name_of(field.target))
            if "rocm" in key.lower() and literal(field.value) is False and len(own) > 1:
                yield own, {key: as_setting(key, True)}

    def switches_named_in(self, file: str, scope: str, names: Iterable[str]) -> list[Way]:
        """By how well they fit a function and the names that it reads. Doubtful ones follow the empty way."""
        ranked: list[tuple[float, Way]] = [(0.5, {})]
        read, parts = list(map(stems_in, names)), [stems_in(file), stems_in(scope)]
        for own, way in self._switches():
            lacking = len(own.difference(*parts))
            if any(own <= words for words in parts):
                ranked.append((0, way))
            elif not lacking or any(own <= words for words in read):
                ranked.append((0.75, way))
            elif lacking == 1 and len(own) > 2:
                ranked.append((1, way))
        return [way for _, way in sorted(ranked, key=lambda one: one[0])]

    def _values(self, title: Collection[str], body: Collection[str]) -> Iterator[tuple[str, list[str]]]:
        """The options that the code is about, each with its values."""
        for key, field in self._declared.items():
            own = _own_words(name_of(field.target))
            if own and own <= {*title, *body} and (key.startswith("flags.") or "ROCM" in key):
                yield key, self.choices_of(field.annotation)
        if ("attn" in title or "attention" in title) and "mla" not in title:
            yield BACKEND, [name for name in self.backends.values() if name.startswith("ROCM")]
            yield _CACHE_TYPE, self.choices_of(self._aliases.get("CacheDType"))

    def values_named_in(self, title: Collection[str], body: Collection[str]) -> Way:
        """For each option, the value that a function's path and name spell out, such as an MXFP4 indexer."""
        way: Way = {}
        for key, values in self._values(title, body):
            fits = {}
            for value in values:
                words = _own_words(value) - _own_words(key) - _OF_ANY_KERNEL
                found, lacking = len(words.intersection(title)), len(words.difference(title))
                # A cache's type ends in its sizes, which no function's name has.
                if found and lacking <= (found > 1 or key == _CACHE_TYPE):
                    fits[value] = found, -lacking
            way |= {key: max(fits, key=fits.__getitem__)} if fits else {}
        return way
