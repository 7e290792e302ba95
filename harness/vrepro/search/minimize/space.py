"""What can be taken away from a failing scenario, and the scenario that is left at each point."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

from vrepro.records import Result
from vrepro.scenario import Scenario
from vrepro.scenario.parts import LOCAL_SIZE
from vrepro.search.minimize.shrinker import Axis, Point
from vrepro.syntax.flags import whole_number, world_size

_SIZES = ("max-num-batched-tokens", "max-num-seqs")
_LENGTHS = ("prompt_tokens", "output_tokens")

Place = tuple[str | int, ...]


def _only_what_failed(scenario: Scenario, failed: Result) -> dict[str, Any]:
    """With its steps named, since names seed their prompts, and with no expectation but the missed one."""
    is_missed = failed.failure and failed.failure.kind == "expectation"
    missed = next((check for check in failed.checks if check.passed is False and is_missed), None)
    document = scenario.with_rules(failed.by_version).model_dump(mode="json", exclude={"history", "tags"})
    document["steps"] = [
        step.model_dump(mode="json") | {"name": name} for name, step in scenario.named_steps.items()
    ]
    for holder, step in [(document, None), *((step, step["name"]) for step in document["steps"])]:
        name = missed.name.partition(".")[0] if missed and missed.step == step else None
        holder["expect"] = {name: holder["expect"][name]} if name else {}
    return document


class Space:
    def __init__(self, scenario: Scenario, failed: Result) -> None:
        self.axes: list[Axis] = []
        self._document = _only_what_failed(scenario, failed)
        self._places: list[Place] = []
        self._failure = failed.failure
        knobs = {place: self._add(Axis(name), place) for name, place in self._knobs()}
        for number, step in enumerate(self._document["steps"]):
            if step["requests"]:
                self._add_traffic(step, ("steps", number, "requests"), knobs.get(("steps", number)))
        for at, holder in _holders(self._document):
            for name, value in holder["flags"].items():
                halves, place = name.endswith("-parallel-size"), (*at, "flags", name)
                if (halves or name in _SIZES) and (size := whole_number(value) or 0) > 1:
                    axis = Axis(".".join(place), size, 1, is_number=True, halves=halves, within=knobs[place])
                    self._add(axis, place)

    def _add(self, axis: Axis, place: Place) -> int:
        self.axes.append(axis)
        self._places.append(place)
        return len(self.axes) - 1

    def _knobs(self) -> Iterator[tuple[str, Place]]:
        document = self._document
        for number, step in enumerate(document["steps"]):
            has_failed = self._failure and self._failure.is_in_step(step["name"])
            if not has_failed and not (step["eval"] and "accuracy" in document["expect"]):
                yield f"steps.{step['name']}", ("steps", number)
        places: list[tuple[str, ...]] = []
        for at, holder in _holders(document):
            for name, value in holder["flags"].items():
                keys = [(key,) for key in value] if isinstance(value, dict) and value else [()]
                places += [(*at, "flags", name, *key) for key in keys]
            places += [(*at, "env", name) for name in holder["env"]]
        if document["transfer"]:
            places += [
                ("transfer", key, name) for key in ("options", "router") for name in document["transfer"][key]
            ]
        yield from ((".".join(place), place) for place in places)
        if document["jit_cache"] == "cold":
            yield "jit_cache", ("jit_cache",)

    def _add_traffic(self, step: dict[str, Any], place: Place, within: int | None) -> None:
        requests = step["requests"]

        def add(field: str, start: int, least: int = 1, at_most: int | None = None) -> int | None:
            axis = Axis(
                f"steps.{step['name']}.requests.{field}", start, least, True, within=within, at_most=at_most
            )
            return self._add(axis, (*place, field)) if start > least else None

        # The first axis drops requests from the end, and the second from the start.
        count = add("last", requests["count"], at_most=add("count", requests["count"]))
        add("concurrency", requests["concurrency"], at_most=count)
        add("output_tokens", requests["output_tokens"]["max"])
        length = None if requests["prompt"] else add("prompt_tokens", requests["prompt_tokens"]["max"])
        add("shared_prefix_tokens", requests["shared_prefix_tokens"], 0, at_most=length)

    def scenario_at(self, point: Point) -> Scenario:
        document = copy.deepcopy(self._document)
        chosen = list(zip(self.axes, self._places, point, strict=True))
        chosen.sort(key=lambda one: not one[0].is_number)  # Numbers come first.
        for axis, (*path, key), value in chosen:
            holder: Any = document
            for part in path:
                holder = holder[part]
            if not axis.is_number and not value:
                holder[key] = None
            elif key == "last":
                holder["first"], holder["count"] = holder["first"] + holder["count"] - value, value
            elif axis.is_number and value != axis.start:
                holder[key] = {"min": value, "max": value} if key in _LENGTHS else value
        document["steps"] = list(filter(None, document["steps"]))
        document["jit_cache"] = document["jit_cache"] or "warm"
        for (_, holder), key in itertools.product(_holders(document), ("env", "flags")):
            holder[key] = _without_nulls(holder[key])
        self._fit_needs(document)
        return Scenario.model_validate(document)

    def _fit_needs(self, document: dict[str, Any]) -> None:
        """With fewer ranks, a server takes fewer nodes, and fewer GPUs if it had one for each rank."""
        was, top = self._document, dict(document["needs"])
        for (_, old), (_, new) in zip(_holders(was), _holders(document), strict=True):
            before, after = (
                world_size(was["flags"] | old["flags"]),
                world_size(document["flags"] | new["flags"]),
            )
            if before == after or (new is document and document["servers"]):
                continue
            gpus, nodes = (
                top[key] if new["needs"][key] is None else new["needs"][key] for key in ("gpus", "nodes")
            )
            if nodes > 1:
                new["needs"]["nodes"] = math.gcd(nodes, after)
            if gpus * nodes == before:
                new["needs"]["gpus"] = after // math.gcd(nodes, after)
            if nodes > 1 or document["servers"]:  # vLLM works it out from the number of nodes.
                for holder in (new, document):
                    holder["flags"].pop(LOCAL_SIZE, None)


def _holders(document: dict[str, Any]) -> list[tuple[tuple[str, ...], dict[str, Any]]]:
    """All that has flags and variables, each with its place."""
    return [((), document), *((("servers", name), server) for name, server in document["servers"].items())]


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            value = {key: item for key, item in value.items() if item is not None} or None
        if value is not None:
            kept[name] = value
    return kept
