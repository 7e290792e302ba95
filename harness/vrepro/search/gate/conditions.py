"""Reads a condition in vLLM's source, and gives the settings that could make it hold."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice, product

from vrepro.search.gate.checkout import Checkout
from vrepro.search.gate.knobs import Knobs, Way, as_setting, literal
from vrepro.search.gate.platforms import value_on_rocm
from vrepro.search.gate.setups import WITH_IMAGE
from vrepro.search.lines.source import Guard, Source, name_of
from vrepro_backends.gpus import DEFAULT_GPU, GPUS

SPECULATION = "flags.speculative-config"
EXPERT_PARALLEL, RANKS = "flags.enable-expert-parallel", "miniature.max_ranks"
CONTEXT_PARALLEL = "flags.decode-context-parallel-size"
SERVERS = "servers"
_TWO_SERVERS = {SERVERS: "{prefill: {role: prefill}, decode: {role: decode}}"}
_MOST_WAYS, _DEEPEST = 6, 5
_HELPERS = ("vllm/_aiter_ops.py", "vllm/platforms/rocm.py")
_OTHER_GPU = next(name for name, gpu in GPUS.items() if gpu.architecture != GPUS[DEFAULT_GPU].architecture)
# Code sees these flags only by their effects, so no assignment leads from the name to the flag.
_EFFECTS: dict[str, Way] = {
    r"fp8_(kv|cache|attention)|kv\w*_fp8|quantized_kv|kv_cache_dtype": {"flags.kv-cache-dtype": "fp8"},
    r"speculat|spec_(decode|tokens|config)|num_spec|mtp|eagle|draft|max_qo_len": {SPECULATION: "{}"},
    r"dcp|decode_context_parallel": {CONTEXT_PARALLEL: "2"},
    r"pcp|prefill_context_parallel": {"flags.prefill-context-parallel-size": "2"},
    r"eplb": {EXPERT_PARALLEL: "true", "flags.enable-eplb": "true"},
    r"use_ep\b|\bep_size|expert_ma(p|sk)\b": {EXPERT_PARALLEL: "true"},
    r"\bdp_size|all2all|dp_ep\b": {EXPERT_PARALLEL: "true", "flags.data-parallel-size": "2"},
    r"\btp_size|world_size|all_?reduce": {RANKS: "2"},
    r"lora_config|/lora/": {"flags.enable-lora": "true"},
    r"(?<![a-z])(vit|vision|multimodal|mm_encoder)(?![a-z])": {WITH_IMAGE: "true"},
    r"kv_connector/v1/nixl": _TWO_SERVERS | {"transfer.connector": "nixl"},
    r"kv_connector/v1/moriio": _TWO_SERVERS | {"transfer.connector": "moriio"},
    r"read_mode|moriiomode\.read": {"transfer.options.read_mode": "true"},
    r"aiter": {"env.VLLM_ROCM_USE_AITER": "1"},
}


def all_of(choices: Iterable[list[Way]]) -> list[Way]:
    """One way out of each list, merged. Where no two agree, the earlier list prevails."""
    ways: list[Way] = [{}]
    for choice in choices:
        pairs = list(product(ways, choice))
        agreeing = [(earlier, later) for earlier, later in pairs if earlier | later == later | earlier]
        ways = any_of([[later | earlier for earlier, later in agreeing or pairs]])
    return ways


def any_of(choices: Iterable[list[Way]]) -> list[Way]:
    distinct = {str(sorted(way.items())): way for choice in choices for way in choice}
    return list(islice(distinct.values(), _MOST_WAYS))


def effects_named_in(text: str) -> Way:
    found = (way for pattern, way in _EFFECTS.items() if re.search(pattern, text.lower()))
    return {key: value for way in found for key, value in way.items()}


def _gpu_ways(name: str, wanted: bool) -> list[Way] | None:
    """None unless the name asks which GPU this is."""
    aliases = {"is_fp8_fnuz": "gfx942", "supports_mx": "gfx950", "on_mi3xx": "gfx9", "on_cdna": "gfx9"}
    found = re.fullmatch(r"_?(?:on|is)_(gfx[\da-z]+|rdna\d?)", name.lower())
    if not (family := aliases.get(name) or (found and found[1].rstrip("x"))):
        return None
    gpus = [gpu for gpu in (DEFAULT_GPU, _OTHER_GPU) if GPUS[gpu].architecture.startswith(family) == wanted]
    return [{}] if len(gpus) > 1 else [{"describe": gpu} for gpu in gpus]


class Conditions:
    def __init__(self, checkout: Checkout, knobs: Knobs) -> None:
        self._checkout, self._knobs, self._definitions = checkout, knobs, cache(self._find_definitions)
        self.ways = cache(self._ways)

    def _find_definitions(self, source: Source) -> dict[str, list[ast.Assign | ast.AnnAssign | ast.Return]]:
        """By name: the assignments to it, or the `return`s of that function."""
        found = defaultdict(list)
        for node in source.parents:
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.Return) and node.value:
                if isinstance(node, ast.Return):
                    function = source.function_of(node)
                    name = function.name if function else ""
                else:
                    name = name_of(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                found[name].append(node)
        return found

    def _values(self, source: Source, node: ast.expr) -> Iterator[tuple[Source, ast.expr, list[Guard]]]:
        """What a name may stand for, and under which conditions."""
        for where in (source, *map(self._checkout.source, _HELPERS)):
            found = self._definitions(where).get(name_of(node), [])
            if isinstance(node, ast.Name):  # It is a local or a global, and not another function's.
                scopes = (None, source.function_of(node)) if where is source else ()
                found = [one for one in found if where.function_of(one) in scopes]
            elif where is not source and not isinstance(node, ast.Call):
                found = []
            for one in found[:3]:
                assert one.value
                yield where, one.value, where.guards(one) if isinstance(one, ast.Return) else []
            if found:
                return

    def _compared(self, source: Source, test: ast.Compare, wanted: bool, depth: int) -> list[Way]:
        operator, other = test.ops[0], literal(test.comparators[0])
        values = list(other) if isinstance(other, tuple | list | set) else [other]
        is_equal = isinstance(operator, ast.Eq | ast.Is | ast.In) == wanted
        is_order = isinstance(operator, ast.Gt | ast.GtE | ast.Lt | ast.LtE)
        is_above = isinstance(operator, ast.Gt | ast.GtE) == wanted
        subjects = [test.left, *(value for _, value, _ in self._values(source, test.left))]
        if (knob := next(filter(None, map(self._knobs.read_by, subjects)), None)) and other is not None:
            key, kind = knob
            if is_order:
                values = [other + 1] if is_above and isinstance(other, int) else []
            elif not is_equal:
                values = [choice for choice in self._knobs.choices_of(kind) if choice not in values]
            if values:
                return [{key: as_setting(key, value)} for value in sorted(values, key=str)[:2]]
        if is_order and isinstance(other, int):
            return self.ways(source, test.left, is_above, depth)
        is_none = isinstance(test.comparators[0], ast.Constant) and other in (None, 0, 1, "auto")
        return self.ways(source, test.left, not is_equal, depth) if is_none else [{}]

    def _ways(self, source: Source, test: ast.expr, wanted: bool, depth: int = 0) -> list[Way]:
        """Empty if no described GPU gives the condition this value."""
        if (settled := value_on_rocm(test)) is not None:
            return [{}] if settled == wanted else []
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return self.ways(source, operand, not wanted, depth)
            case ast.BoolOp(operator, operands):
                combine = all_of if isinstance(operator, ast.And) == wanted else any_of
                return combine(self.ways(source, operand, wanted, depth) for operand in operands)
            case ast.Compare():
                return self._compared(source, test, wanted, depth)
            case ast.Constant(value):
                return [{}] if bool(value) == wanted else []
            case ast.Call(ast.Name("bool"), [operand]):
                return self.ways(source, operand, wanted, depth)
        if (gpus := _gpu_ways(name_of(test), wanted)) is not None:
            return gpus
        if (knob := self._knobs.read_by(test)) and "bool" in ast.unparse(knob[1]):
            return [{knob[0]: as_setting(knob[0], wanted)}]
        if depth < _DEEPEST:
            found = any_of(
                all_of(self.ways(where, *one, depth + 1) for one in [Guard(value, wanted), *guards])
                for where, value, guards in self._values(source, test)
            )
            if any(found):
                return [way for way in found if way or not wanted]  # Most things are off unasked.
        named = ast.unparse(test.func) if isinstance(test, ast.Call) else name_of(test)
        return [effects_named_in(named) if wanted else {}]
