"""What can be taken away from a failing scenario, and the scenario that is left at each point."""

import copy
from collections.abc import Iterator
from typing import Any

from vrepro.records import Result
from vrepro.scenario import Scenario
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
        for name, value in self._document["flags"].items():
            halves = name.endswith("-parallel-size")
            if (halves or name in _SIZES) and (size := whole_number(value) or 0) > 1:
                axis = Axis(
                    f"flags.{name}", size, 1, is_number=True, halves=halves, within=knobs["flags", name]
                )
                self._add(axis, ("flags", name))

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
        for name, value in document["flags"].items():
            if isinstance(value, dict) and value:
                yield from ((f"flags.{name}.{key}", ("flags", name, key)) for key in value)
            else:
                yield f"flags.{name}", ("flags", name)
        yield from ((f"env.{name}", ("env", name)) for name in document["env"])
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
        for key in ("env", "flags"):
            document[key] = _without_nulls(document[key])
        if document["needs"]["gpus"] == world_size(self._document["flags"]):
            document["needs"]["gpus"] = world_size(document["flags"])
        return Scenario.model_validate(document)


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            value = {key: item for key, item in value.items() if item is not None} or None
        if value is not None:
            kept[name] = value
    return kept
