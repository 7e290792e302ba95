"""One of vLLM's recipes, `recipes/models/ORG/NAME.yaml`, and the server that it gives for an AMD GPU.

The layers and their order are those of the site that renders the recipes, recipes.vllm.ai.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from vrepro.errors import InputError
from vrepro.importer.layout import ROLES, Command, Layout, fold
from vrepro.importer.options import read_options
from vrepro.importer.words import Word
from vrepro.syntax.yaml_text import as_typed, parse_yaml
from vrepro.text import suggestion
from vrepro_backends.gpus import DEFAULT_GPU, GIB, GPUS, GPUS_IN_NODE, Gpu

T = TypeVar("T")

_AMD, _UNSUPPORTED = "amd", "unsupported"
_NVIDIA_PRECISIONS = ("nvfp4", "fp4")
TP, TEP, DEP = "single_node_tp", "single_node_tep", "single_node_dep"
# A recipe only names its strategies. Each is the flag that takes the number of GPUs, and more arguments.
_STRATEGIES = {
    TP: ("--tensor-parallel-size", []),
    TEP: ("--tensor-parallel-size", ["--enable-expert-parallel"]),
    DEP: ("--data-parallel-size", ["--enable-expert-parallel"]),
}
_NODES = 2
# On several nodes: the flag that takes the number of GPUs, of how many nodes, and more arguments.
_WIDE_STRATEGIES = {
    **{name.replace("single", "multi"): (flag, _NODES, more) for name, (flag, more) in _STRATEGIES.items()},
    "multi_node_tp_pp": ("--tensor-parallel-size", 1, ["--pipeline-parallel-size", str(_NODES)]),
    "multi_node_tp_dp": ("--tensor-parallel-size", 1, ["--data-parallel-size", str(_NODES)]),
}
PD_CLUSTER = "pd_cluster"
_LOOKS_LIKE_A_RECIPE = re.compile(r"(?m)^model:[ \t]*(?:#.*)?\n(?:[ \t#].*\n|\n)*?[ \t]+model_id:")


class _Part(BaseModel):
    """Keys that we do not know are ignored, since the schema grows with vLLM."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: data[key] for key in data if data[key] is not None} if isinstance(data, dict) else data


class _Layer(_Part):
    extra_args: list[str] = []
    extra_env: dict[str, str] = {}


class _Variant(_Layer):
    model_id: str | None = None
    precision: str = ""
    vram_minimum_gb: float = 0
    tp: int | dict[str, int] = {}
    base_args: list[str] | None = None
    supported_hardware: list[str] = []
    precision_hardware: dict[str, str] = {}
    default_modes: dict[str, str] = {}
    hardware_overrides: dict[str, _Layer] = {}


class _Settings(_Layer):
    tp: int | dict[str, int] = {}
    vllm_args: list[str] = []
    env: dict[str, str] = {}
    hardware_overrides: dict[str, _Layer] = {}

    @property
    def layer(self) -> _Layer:
        return _Layer(extra_args=[*self.extra_args, *self.vllm_args], extra_env=self.env | self.extra_env)


class _Pool(_Settings):
    nodes: int | dict[str, int] = {}
    parallelism: str | dict[str, str] = {}


class _Strategy(_Settings):
    prefill: _Pool = _Pool()
    decode: _Pool = _Pool()


class _Switch(_Part):
    args: list[str] | None = None
    env: dict[str, str] | None = None


class _Mode(_Switch):
    variants: list[str] = []
    hardware: dict[str, str] = {}
    hardware_overrides: dict[str, _Switch] = {}


class _Feature(_Mode):
    modes: dict[str, _Mode] = {}
    default_mode: str | None = None
    strategies: list[str] = []


class _Meta(_Part):
    tasks: list[str] = ["text"]
    hardware: dict[str, str] = {}
    default_variant: dict[str, str] = {}


class _Model(_Part):
    model_id: str
    base_args: list[str] = []
    base_env: dict[str, str] = {}


@dataclass(frozen=True)
class Server:
    model: str
    gpu: str
    flags: dict[str, Any]
    env: dict[str, str]
    choices: list[str]
    """What else the recipe offers on this GPU."""
    keys: dict[str, Any]
    """A scenario's `servers`, `transfer` and `needs`, where the strategy has several servers or nodes."""


def _keys(gpu: Gpu) -> tuple[str, ...]:
    """The keys under which a recipe may speak of this GPU, the most specific first."""
    return gpu.name.lower(), f"arch:{gpu.architecture}", _AMD, "default"


def _for(gpu: Gpu, by_hardware: Mapping[str, T]) -> T | None:
    return next((by_hardware[key] for key in _keys(gpu) if key in by_hardware), None)


def _value_for(gpu: Gpu, value: T | Mapping[str, T]) -> T | None:
    return _for(gpu, value) if isinstance(value, Mapping) else value


def _pool_layers(gpu: Gpu, pool: _Pool) -> list[_Layer]:
    """One node of tensor parallelism, unless the recipe says otherwise."""
    flag, more = _STRATEGIES.get(f"single_node_{_value_for(gpu, pool.parallelism)}", _STRATEGIES[TP])
    gpus, tensor_ranks = GPUS_IN_NODE * (_value_for(gpu, pool.nodes) or 1), _value_for(gpu, pool.tp)
    sizes = [flag, str(gpus)]
    if tensor_ranks:
        replicas = [flag, str(max(gpus // tensor_ranks, 1))] if flag != _STRATEGIES[TP][0] else []
        sizes = [_STRATEGIES[TP][0], str(tensor_ranks), *replicas]
    return [_Layer(extra_args=[*more, *sizes]), pool.layer, *_layers(gpu, pool.hardware_overrides)]


def _command(layers: Sequence[_Layer], role: str | None = None) -> Command:
    words = [Word(word) for layer in layers for word in layer.extra_args]
    # A value such as $NCCL_IB_HCA only passes the host's own on.
    env = {name: text for layer in layers for name, text in layer.extra_env.items() if "$" not in text}
    return Command(read_options(words, strict=False).flags, env, role)


def _layers(gpu: Gpu, overrides: Mapping[str, _Layer]) -> list[_Layer]:
    return [overrides[key] for key in reversed(_keys(gpu)) if key in overrides]


class Recipe(_Part):
    meta: _Meta = _Meta()
    model: _Model
    variants: dict[str, _Variant] = {"default": _Variant()}
    features: dict[str, _Feature] = {}
    opt_in_features: list[str] = []
    hardware_opt_in_features: dict[str, list[str]] = {}
    compatible_strategies: list[str] = [TP]
    default_strategy: str | None = None
    strategy_hardware: dict[str, dict[str, str]] = {}
    strategy_overrides: dict[str, _Strategy] = {}
    hardware_overrides: dict[str, _Layer] = {}

    @classmethod
    def parse(cls, text: str, source: str) -> Self:
        try:
            return cls.model_validate(parse_yaml(as_typed(text), source))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise InputError(f"{source}: no valid recipe: {where}: {first['msg']}; mend that key") from None

    @property
    def gpus(self) -> list[str]:
        """Those on which some variant runs. The default GPU comes first, and then those that it names."""
        usable = [name for name, gpu in GPUS.items() if self._variants(gpu) and self.strategies(name)]
        return sorted(usable, key=lambda name: (name != DEFAULT_GPU, name.lower() not in self.meta.hardware))

    @property
    def is_for_amd(self) -> bool:
        """Whether its authors wrote anything for an AMD GPU. Any other recipe is only assumed to work."""
        named = [key for key, state in self.meta.hardware.items() if state != _UNSUPPORTED]
        parts: list[Recipe | _Variant | _Strategy | _Feature] = [self, *self.variants.values()]
        parts += [*self.strategy_overrides.values(), *self.features.values()]
        named += [key for part in parts for key in part.hardware_overrides]
        named += [key for variant in self.variants.values() for key in variant.supported_hardware]
        return bool(self.gpus) and any(key in _keys(gpu)[:-1] for key in named for gpu in GPUS.values())

    def variant_of(self, model: str, gpu: str) -> str | None:
        """The variant that serves this checkpoint, also if the recipe offers it only on other hardware."""
        names = dict.fromkeys([*self._variants(GPUS[gpu]), *self.variants])
        return next((name for name in names if self._model_of(name).lower() == model.lower()), None)

    def strategies(self, gpu: str, among: Iterable[str] = _STRATEGIES) -> list[str]:
        """By default those for one node. The recipe's choice comes first."""

        def is_offered(name: str) -> bool:
            state = _for(GPUS[gpu], self.strategy_hardware.get(name, {}))
            return state != _UNSUPPORTED if state else name in self.compatible_strategies

        return sorted(filter(is_offered, among), key=lambda name: name != self.default_strategy)

    def _model_of(self, variant: str) -> str:
        return self.variants[variant].model_id or self.model.model_id

    def _variants(self, gpu: Gpu) -> list[str]:
        """Those that run on this GPU: the recipe's choice first, and last those too large for one node."""

        def runs(variant: _Variant) -> bool:
            if variant.supported_hardware:
                return any(key in variant.supported_hardware for key in _keys(gpu))
            brand = "nvidia" if variant.precision in _NVIDIA_PRECISIONS else _AMD
            return variant.precision_hardware.get("brand", brand).lower() == _AMD

        def rank(name: str) -> tuple[bool, ...]:
            is_too_large = self.variants[name].vram_minimum_gb > GPUS_IN_NODE * gpu.memory_bytes / GIB
            is_a_sibling = self._model_of(name) != self.model.model_id
            return name != _for(gpu, self.meta.default_variant), is_too_large, is_a_sibling, name != "default"

        if _for(gpu, self.meta.hardware) == _UNSUPPORTED:
            return []
        return sorted((name for name, variant in self.variants.items() if runs(variant)), key=rank)

    def _modes(self, gpu: Gpu, variant: str, strategy: str) -> dict[str, dict[str, _Mode]]:
        """The features that can be on, with their modes, the default first. A plain one is its own mode."""

        def is_usable(mode: _Mode) -> bool:
            return _for(gpu, mode.hardware) != _UNSUPPORTED and variant in (mode.variants or [variant])

        found: dict[str, dict[str, _Mode]] = {}
        for name, feature in self.features.items():
            preferred = [self.variants[variant].default_modes.get(name), feature.default_mode]
            modes: dict[str, _Mode] = feature.modes or {name: feature}
            order = [key for key in [*preferred, *modes] if key in modes and is_usable(modes[key])]
            if order and is_usable(feature) and strategy in (feature.strategies or [strategy]):
                found[name] = {key: modes[key] for key in order}
        return found

    def _gpu_count(self, gpu: Gpu, variant: _Variant, strategy: str) -> int:
        if strategy != TP:
            return GPUS_IN_NODE
        for declared in (variant.tp, self.strategy_overrides.get(TP, _Strategy()).tp):
            if size := _value_for(gpu, declared):
                return min(size, GPUS_IN_NODE)
        return 1 if 0 < variant.vram_minimum_gb <= gpu.memory_bytes / GIB else GPUS_IN_NODE

    def _base_layers(self, gpu: Gpu, variant: _Variant, strategy: str) -> Iterator[_Layer]:
        own = self.strategy_overrides.get(strategy, _Strategy())
        exact = gpu.name.lower()
        base_args = self.model.base_args if variant.base_args is None else variant.base_args
        yield _Layer(extra_args=base_args, extra_env=self.model.base_env)
        yield variant
        if strategy in _STRATEGIES:
            size_flag, arguments = _STRATEGIES[strategy]
            yield _Layer(extra_args=[*arguments, size_flag, str(self._gpu_count(gpu, variant, strategy))])
        elif strategy in _WIDE_STRATEGIES:
            size_flag, nodes, arguments = _WIDE_STRATEGIES[strategy]
            yield _Layer(extra_args=[*arguments, size_flag, str(nodes * GPUS_IN_NODE)])
        yield own.layer
        # A strategy's layer for AMD replaces those of the recipe and of the variant.
        if _AMD not in own.hardware_overrides:
            yield from _layers(gpu, self.hardware_overrides)
            yield from _layers(gpu, variant.hardware_overrides)
        elif exact in variant.hardware_overrides:
            yield variant.hardware_overrides[exact]
        yield from _layers(gpu, own.hardware_overrides)

    def server(self, gpu_name: str, chosen: Sequence[str] = ()) -> Server:
        """Each of `chosen` is a variant, a strategy, a feature, a feature's mode, or `no-` and a feature."""
        wide = self.strategies(gpu_name, [*_WIDE_STRATEGIES, PD_CLUSTER]) if gpu_name in GPUS else []
        if gpu_name not in self.gpus and not (set(wide) & set(chosen) and self._variants(GPUS[gpu_name])):
            fix = f"it has {', '.join(self.gpus)}" if self.gpus else "it has none for one node of AMD's"
            fix += f", or add +{wide[0]}" if wide and self._variants(GPUS[gpu_name]) else ""
            raise InputError(f"the recipe for {self.model.model_id} has no set-up for {gpu_name}; {fix}")
        gpu, strategies = GPUS[gpu_name], [*self.strategies(gpu_name), *wide]
        variant = next((name for name in reversed(chosen) if name in self.variants), self._variants(gpu)[0])
        strategy = next((name for name in reversed(chosen) if name in strategies), strategies[0])
        features = self._modes(gpu, variant, strategy)
        opt_in = {*self.opt_in_features, *self.hardware_opt_in_features.get(gpu_name.lower(), ())}
        opt_in -= self.variants[variant].default_modes.keys()
        layers, choices = list(self._base_layers(gpu, self.variants[variant], strategy)), []
        for name, modes in features.items():
            asked = [one for one in chosen if one in (name, f"no-{name}", *modes)]
            is_on = asked[-1] != f"no-{name}" if asked else name not in opt_in
            choices += [f"no-{name}" if is_on else name, *(modes if len(modes) > 1 else ())]
            if is_on:
                mode = modes.get(asked[-1] if asked else "") or next(iter(modes.values()))
                there = _for(gpu, mode.hardware_overrides) or _Switch()
                arguments = mode.args if there.args is None else there.args
                env = mode.env if there.env is None else there.env
                layers.append(_Layer(extra_args=arguments or [], extra_env=env or {}))
        known = [*self.variants, *strategies]
        known += [one for name, modes in features.items() for one in (name, f"no-{name}", *modes)]
        if unknown := [one for one in chosen if one not in known]:
            raise InputError(
                f"the recipe for {self.model.model_id} offers no '{unknown[0][:80]}' on {gpu_name}; "
                f"{suggestion(unknown[0], known)}"
            )
        others = [one for one in (*self._variants(gpu), *strategies) if one not in (variant, strategy)]
        command, own = _command(layers), self.strategy_overrides.get(strategy, _Strategy())
        if strategy == PD_CLUSTER:
            layout = fold(
                [_command([*layers, *_pool_layers(gpu, getattr(own, role))], role) for role in ROLES]
            )
        else:
            layout = fold([command]) if strategy in wide else Layout(command.flags, command.env)
        return Server(
            self._model_of(variant), gpu_name, layout.flags, layout.env, [*others, *choices], layout.keys
        )


def is_recipe(text: str) -> bool:
    return bool(_LOOKS_LIKE_A_RECIPE.search(text[:20_000]))
