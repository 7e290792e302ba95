"""What the functions that run scenarios share: checking their arguments, defaults, and progress."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

from pydantic import InstanceOf, TypeAdapter, ValidationError, validate_call

from vrepro.cluster.cluster import Cluster
from vrepro.errors import InputError
from vrepro.importer.recipe_scenarios import find_scenario
from vrepro.options import Options
from vrepro.runs import Plan, Runner
from vrepro.scenario import ScenarioFile
from vrepro.syntax.values import Duration
from vrepro.text import printable, suggestion

P = ParamSpec("P")
R = TypeVar("R")
ScenarioLike = InstanceOf[ScenarioFile] | str | Path
# Elsewhere an empty text would silently mean the default, such as another build.
_MAY_BE_EMPTY = ("address", "webhook")


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Turns a wrong argument into an InputError, as the command line does."""
    validated = validate_call(config={"defer_build": True})(function)
    known = {*inspect.signature(function).parameters, *Options.__annotations__} - {"options"}

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        if unknown := sorted(keywords.keys() - known):
            raise InputError(
                f"{function.__name__} has no option '{unknown[0]}'; {suggestion(unknown[0], known)}"
            )
        for name, value in keywords.items():
            if name not in _MAY_BE_EMPTY and "" in (value if isinstance(value, list | tuple) else [value]):
                raise InputError(f"'{name}' is given as an empty text; is a variable not set?")
        try:
            return validated(*arguments, **keywords)
        except ValidationError as error:
            if error.title != function.__name__:  # It came from inside the function.
                raise
            first = error.errors()[0]
            raise InputError(f"{function.__name__}: argument {first['loc'][0]}: {first['msg']}") from None

    return call


def file_of(scenario: ScenarioLike, build: str | None) -> ScenarioFile:
    """`build` is the one whose recipes count."""
    return scenario if isinstance(scenario, ScenarioFile) else find_scenario(str(scenario), build)


def seconds_of(limit: str | float | None) -> float | None:
    try:
        return None if limit is None else TypeAdapter(Duration).validate_python(limit)
    except ValidationError:
        raise InputError(f"--max-time: '{limit}' is no duration; write it as 90s, 30m or 8h") from None


@contextlib.contextmanager
def open_runner(options: Options, *, confirms_on_other_nodes: bool = False) -> Iterator[Runner]:
    store = Path(options.get("results") or os.environ.get("VREPRO_RESULTS") or "results")
    with Cluster(options.get("address", os.environ.get("RAY_ADDRESS"))) as cluster:
        yield Runner(cluster, store, confirms_on_other_nodes=confirms_on_other_nodes)


def say(progress: bool, text: str) -> None:
    if progress:
        print(printable(text), file=sys.stderr)


def announce(progress: bool, plan: Plan, note: str = "") -> None:
    why = f" ({plan.why_this_profile})" if plan.why_this_profile else ""
    say(progress, f"{note}{plan.scenario.name}: profile {plan.profile}{why}, {plan.scenario.backend} backend")
