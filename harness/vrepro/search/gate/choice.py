"""Chooses the next set-up: from the index if that knows one, and else from the conditions above a line."""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from vrepro.search.gate.checkout import Checkout
from vrepro.search.gate.conditions import SPECULATION, Conditions, all_of, effects_named_in
from vrepro.search.gate.index import Entry, LineIndex, marks_of
from vrepro.search.gate.knobs import BACKEND, Knobs, Way, as_setting, stems_in
from vrepro.search.gate.needs import Need
from vrepro.search.gate.routes import Route, Routes, nearest, reaches
from vrepro.search.gate.setups import COMPILE, DRY, IMPORT, MINI, SHIPPED, Model, Setup, fetch_config
from vrepro.search.gate.traits import OWN_CODE, Traits, fitted
from vrepro.search.lines.changed import Line
from vrepro.search.lines.source import words_in
from vrepro.syntax.flags import as_mapping
from vrepro_backends.gpus import DEFAULT_GPU
from vrepro_backends.miniature.config import architecture

_MOST_REFUSED_CONFIGS = 4
_MOST_SETTINGS = 5  # With more, a set-up is seldom one that vLLM accepts.
_NEAR = 6.0
"""The score of a set-up that is known to get as far as the line's own block."""


def _settings(setup: Setup) -> Way:
    return {key: value for key, _, value in (setting.partition("=") for setting in setup.settings)}


def _named_by(test: ast.expr, wanted: bool) -> Iterator[tuple[str, bool]]:
    """The things that a condition names, each with whether it asks for them or for their absence."""
    match test:
        case ast.UnaryOp(ast.Not(), operand) | ast.Compare(operand, [ast.Is()], [ast.Constant(None)]):
            yield from _named_by(operand, not wanted)
        case ast.BoolOp(operator, operands):
            if wanted or isinstance(operator, ast.Or):  # Any part of a false `and` may be true.
                yield from (pair for operand in operands for pair in _named_by(operand, wanted))
        case _:
            yield ast.unparse(test), wanted


def _words(routes: Sequence[Route]) -> dict[str, float]:
    """Those of the line's own function weigh the most. What it must do without weighs against a model."""
    words: dict[str, float] = {}
    for route in routes:
        scopes = list(dict.fromkeys((stage.source.file, stage.scope) for stage in route))
        for stage in route:
            named = (text for guard in stage.guards for text, wanted in _named_by(*guard) if wanted)
            weight = 0.6 ** scopes.index((stage.source.file, stage.scope))
            for word in words_in(" ".join([stage.source.file, stage.scope, *named])):
                words[word] = max(weight, words.get(word, 0))
    own = (stage for stage in routes[0] if stage.scope == routes[0][0].scope)
    absent = (
        text for stage in own for guard in stage.guards for text, wanted in _named_by(*guard) if not wanted
    )
    return words | {word: -1 for word in words_in(" ".join(absent)) if words.get(word, 0) < 1}


class Chooser:
    def __init__(
        self,
        checkout: Checkout,
        models: Mapping[str, Model],
        index: LineIndex,
        routes: Routes,
        is_stored: Callable[[Setup], bool],
    ) -> None:
        """`is_stored` tells whether the store has the base's result of a set-up."""
        self._is_stored = cache(is_stored)
        self._checkout, self._models, self._index, self._routes = checkout, models, index, routes
        self._knobs, self._traits = Knobs(checkout), Traits(checkout, models)
        self._conditions = Conditions(checkout, self._knobs)
        self._ways = cache(self._find_ways)
        self.without_config: list[str] = []
        """The models that were wanted, and whose config the Hub did not give."""

    def has_config(self, model: Model) -> bool:
        if not model.config and self._may_fetch(model):
            config = fetch_config(model.name)
            for one in self._models.values():
                one.config = config if one.name == model.name else one.config
            if not config:
                self.without_config.append(model.name)
            self._traits.refresh()
        return bool(model.config)

    def _may_fetch(self, model: Model) -> bool:
        is_hub_down = len(self.without_config) >= _MOST_REFUSED_CONFIGS and not any(
            one.config and "hf_config" not in one.document and not one.is_miniature
            for one in self._models.values()
        )
        return model.name not in self.without_config and not is_hub_down

    def _entries(self) -> list[Entry]:
        """Those of models that this gate has."""
        entries = [entry for entry in self._index.entries.values() if entry.setup.model in self._models]
        return [entry for entry in entries if self.has_config(self._models[entry.setup.model])]

    def in_profile(self, setup: Setup, profile: str) -> Setup:
        model = self._models[setup.model]
        profile = MINI if model.is_miniature else profile
        way = fitted(settings := _settings(setup), model, profile)
        kept = (f"{key}={value}" for key, value in settings.items() if way is None or key in way)
        return Setup(setup.model, profile, tuple(kept))

    def known(self, needs: Sequence[Need], tried: Collection[Setup]) -> tuple[Setup, list[Need]] | None:
        """The set-up that the index expects to meet the most of these needs, which have one profile."""
        found, profile = [], needs[0].profile
        files = {need.line.source for need in needs if not need.line.function}
        imported = {mark for source in files for mark in marks_of(source.file, source.text)}
        for entry in self._entries():
            setup = self.in_profile(entry.setup, profile)
            own = self._index.entries.get(setup, entry)  # Its run in another profile only stands in.
            is_real = not self._models[setup.model].is_miniature
            if setup in tried or not (is_real or profile != COMPILE):
                continue
            if met := [need for need in needs if reaches(self._routes.within(need.line), own)]:
                exact = sum(bool(entry.count(self._routes.within(need.line)[0].marks)) for need in met)
                found.append(((entry.passed and own.passed, exact, len(met), is_real), setup, own, met))
        best = max((fit for fit, *_ in found), default=None)
        ranked = [
            ((self._is_stored(setup), -len(setup.settings), own.count(imported), -own.seconds), setup, met)
            for fit, setup, own, met in found
            if fit == best
        ]
        return max(ranked, key=lambda one: one[0])[1:] if ranked else None

    def _backend_for(self, route: Route, entry: Entry | None) -> str | None:
        """The attention backend that the route leads through, unless that run used it already."""
        for source in (stage.source for stage in route):
            if backend := self._knobs.backends.get(source.file):
                return None if entry and entry.count(self._routes.in_forward(source)) else backend
        return None

    def _find_ways(self, route: Route, reached: int, backend: str | None) -> list[Way]:
        """The ways through the stages that a set-up has yet to get to."""
        conditions, own = self._conditions, route[0]
        choices, turned_off = [], set()
        for stage in route[:reached]:
            for ways in (conditions.ways(stage.source, *guard) for guard in stage.guards):
                turned_off |= {key for way in ways for key in way if way[key] == "0"}
                # A caller's condition that may hold as things are is no reason to turn something off.
                is_idle = {} in ways and stage.scope != own.scope
                choices.append([way for way in ways if not (is_idle and {"0", "false"} & set(way.values()))])
        named = {BACKEND: backend} if backend else {}
        if reached and own.scope not in (stage.scope for stage in route[reached:]):
            title = stems_in(f"{own.source.file} {own.scope}")
            values = self._knobs.values_named_in(title, stems_in(" ".join(own.names)))
            switches = self._knobs.switches_named_in(own.source.file, own.scope, own.names)
            switches = [way for way in switches if turned_off.isdisjoint(way)]
            choices[:0] = [[values, {}] if values else [{}], switches]
            files = " ".join(stage.source.file for stage in route[:reached])
            named |= effects_named_in(f"{files} {own.scope}")
            named |= effects_named_in("aiter") if any("aiter" in one.source.file for one in route) else {}
            named |= self._knobs.prefill_backends.get(own.source.file, {})
        ways = all_of([*choices, [named]])
        # A condition can be misread, so the last way rests on the names alone.
        return [*ways, named] if ways and named not in ways else ways

    def _value_in(self, model: Model, key: str) -> str | None:
        if key == "describe":
            return next(iter(model.document.get("needs", {}).get("accelerator", ())), DEFAULT_GPU)
        value: object = model.document
        for name in key.split("."):
            value = as_mapping(value).get(name)
        return self._knobs.default_of(key) if value is None else as_setting(key, value)

    def _with(self, start: Setup, way: Way) -> Setup | None:
        """Only what the model's recipe does not have already becomes a setting."""
        model = self._models[start.model]
        if (changes := fitted(_settings(start) | way, model, start.profile)) is None:
            return None
        if self._value_in(model, SPECULATION):
            changes.pop(SPECULATION, None)
        kept = [f"{key}={value}" for key, value in changes.items() if self._value_in(model, key) != value]
        return replace(start, settings=tuple(sorted(kept))) if len(kept) <= _MOST_SETTINGS else None

    def _starts(self, line: Line, route: Route) -> Iterator[tuple[Setup, Entry | None, int, float]]:
        """Each model as it is, and each set-up of the index: with the stage that it got to, and a score."""
        yield from ((Setup(key, DRY), None, len(route), 0) for key in self._models)
        entries, whole_file = self._entries(), set(marks_of(line.file, line.source.text))
        counts = [entry.count(whole_file) for entry in entries]
        for entry, count in zip(entries, counts, strict=True):
            reached = nearest(route, entry)
            # One that ran more of the file than others did is likely to use the line's class.
            near = (_NEAR * 0.85**reached if reached < len(route) else 0) + count / (max(counts) or 1)
            yield entry.setup, entry, reached, near if entry.passed else -1
            if entry.passed and entry.setup.settings and reached:  # They may be what kept it from the line.
                yield replace(entry.setup, settings=()), None, len(route), near - 1

    def _doubt(self, setup: Setup, route: Route, missed: Sequence[Setup]) -> float:
        """What speaks against a set-up: its own last run, and its likeness to those that missed."""
        entry, family = self._index.entries.get(setup), architecture(self._models[setup.model].config)
        is_stale = entry and entry.base != self._checkout.base  # Else `is_known_miss` spares its run.
        has_missed = bool(entry and is_stale and (not entry.passed or reaches(route, entry) is False))
        theirs = [set(other.settings) for other in missed]
        is_new = set(setup.settings).difference(*theirs) or all(one - set(setup.settings) for one in theirs)
        relatives = sum(architecture(self._models[other.model].config) == family for other in missed)
        return _NEAR * has_missed + (0.5 * relatives if is_new else 2 * relatives + 0.75 * len(missed))

    def is_known_miss(self, need: Need, setup: Setup) -> bool:
        """It has run with this very base, and did not get there."""
        if not (entry := self._index.entries.get(setup)) or entry.base != self._checkout.base:
            return False
        return all(reaches(route, entry) is False for route in self._routes.whole(need.line))

    def _guesses(self, need: Need, route: Route, missed: Sequence[Setup]) -> Iterator[tuple[float, Setup]]:
        words, files = _words(self._routes.whole(need.line)), [stage.source.file for stage in route]
        for start, entry, reached, near in self._starts(need.line, route):
            model, start = self._models[start.model], self.in_profile(start, need.profile)
            if not (model.config or self._may_fetch(model)) or (
                model.is_miniature and need.profile == COMPILE
            ):
                continue
            fit = self._traits.score(model, files, words) + near
            fit -= 0.3 * model.rank + (0 if model.config else OWN_CODE / 2) + 3 * model.is_miniature
            for place, way in enumerate(self._ways(route, reached, self._backend_for(route, entry))):
                if setup := self._with(start, way):
                    yield (
                        fit - 0.25 * len(setup.settings) - 0.5 * place - self._doubt(setup, route, missed),
                        setup,
                    )

    def guess(self, need: Need, tried: Collection[Setup], missed: Sequence[Setup]) -> Setup | None:
        """`missed` are those that were run for this need in vain."""
        module = self._traits.module_in(need.line.file)
        files = {stage.source.file for route in self._routes.whole(need.line) for stage in route}
        is_borrowed = any(self._traits.module_in(file) != module for file in files)
        if missed and re.search("rdna|gfx1", need.line.file):  # No such GPU can be described.
            return None
        while True:
            guesses = (
                one for route in self._routes.whole(need.line) for one in self._guesses(need, route, missed)
            )
            ranked = sorted((one for one in guesses if one[1] not in tried), key=lambda one: -one[0])
            # Another model may borrow an architecture's code, but that is worth one try only.
            if module and (missed or not is_borrowed):
                ranked = [
                    one for one in ranked if self._traits.runs_module(self._models[one[1].model], module)
                ]
            if not ranked:
                return None
            model = self._models[(setup := ranked[0][1]).model]
            if model.config:
                return setup
            self.has_config(model)  # With its config or without, it now ranks otherwise.

    def lacks_model_for(self, file: str) -> bool:
        module = self._traits.module_in(file)
        models = (model for model in self._models.values() if model.config)
        return bool(module) and not any(self._traits.runs_module(model, module or "") for model in models)

    def any_setup(self, tried: Collection[Setup]) -> Setup | None:
        """For a change with no line to aim at."""
        # Always the same one, so that the base's result is in the store.
        passed = (entry.setup for entry in self._entries() if entry.passed and not entry.setup.settings)
        known = sorted(passed, key=lambda setup: (self._models[setup.model].rank, setup.model))
        models = sorted((one for one in self._models.values() if one.config), key=lambda one: one.rank)
        setups = [*known, *(Setup(model.key, DRY) for model in models)]
        return next((one for setup in setups if (one := self.in_profile(setup, DRY)) not in tried), None)

    def importing(self, file: str) -> Setup | None:
        """It starts no server, so any model serves."""
        model = next((model for model in self._models.values() if model.config), None)
        if model is None:
            return None
        return Setup(model.key, MINI if model.is_miniature else DRY, (f"{IMPORT}={file}",))

    def fetch_usual_configs(self) -> None:
        """Those of the shipped models, which span the kinds of model. Others are fetched when wanted."""
        for model in self._models.values():
            if model.rank == SHIPPED:
                self.has_config(model)

    def unindexed(self) -> list[Setup]:
        models = [key for key, model in self._models.items() if model.config]
        setups = (
            self.in_profile(Setup(key, DRY), profile) for profile in (DRY, MINI, COMPILE) for key in models
        )
        current = {setup for setup, entry in self._index.entries.items() if entry.base == self._checkout.base}
        return [setup for setup in dict.fromkeys(setups) if setup not in current]
