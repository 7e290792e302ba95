"""From `--vary KEY=A,B` to the plans of a matrix."""

import itertools
import math
from collections.abc import Sequence

from vrepro.cluster.cluster import Cluster
from vrepro.errors import InputError
from vrepro.options import Options
from vrepro.runs import Plan, plan_run
from vrepro.runs.plan import pinned, pinned_spec, refuse_one_config_for_several
from vrepro.scenario import ScenarioFile
from vrepro.scenario.layers import Varied

MOST_CELLS, MOST_RUNS = 256, 10_000

Values = tuple[str, ...]
"""One for each key."""


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    parts, depth, quote = [""], 0, ""
    for character in text:
        if character == "," and not (depth or quote):
            parts.append("")
            continue
        if quote or (character in "'\"" and (depth or not parts[-1].strip())):
            quote = "" if character == quote else quote or character
        else:
            depth += (character in "[{") - (character in "]}")
        parts[-1] += character
    return [part.strip() for part in parts]


def parse_axes(options: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for option in options:
        key, equals, text = option.partition("=")
        key, values = key.strip(), list(dict.fromkeys(_split(text)))
        if not (key and equals) or "" in values:
            raise InputError(
                f"--vary {option}: write it as KEY=A,B, such as flags.max-num-seqs=8,16; null unsets"
            )
        if key in axes:
            raise InputError(f"--vary {key} is given twice; list all its values in one")
        axes[key] = values
    return axes


def cell_values(axes: dict[str, list[str]], *, one_at_a_time: bool, repeat: int) -> list[Values]:
    """One at a time, the first value of each key is the start, and each other value is tried alone."""
    lists = list(axes.values())
    count = 1 + sum(len(values) - 1 for values in lists) if one_at_a_time else math.prod(map(len, lists))
    if count > MOST_CELLS:
        fix = "vary fewer values" if one_at_a_time else "vary fewer values, or add --one-at-a-time"
        raise InputError(f"that makes {count:,} cells, over the limit of {MOST_CELLS}; {fix}")
    if count * repeat > MOST_RUNS:
        raise InputError(
            f"that makes {count * repeat:,} runs, over the limit of {MOST_RUNS:,}; lower --repeat"
        )
    if not one_at_a_time:
        return list(itertools.product(*lists))
    start = tuple(values[0] for values in lists)
    return [
        start,
        *((*start[:at], value, *start[at + 1 :]) for at, values in enumerate(lists) for value in values[1:]),
    ]


def plan_cells(
    file: ScenarioFile, cluster: Cluster, axes: dict[str, list[str]], cells: list[Values], options: Options
) -> dict[Values, Plan]:
    build = options.get("build")
    builds = {text: pinned_spec(text, cluster) for text in axes.get("build", [build] if build else [])}
    plans = {}
    for values in cells:
        chosen = dict(zip(axes, values, strict=True))
        own: Options = {
            "profile": chosen.pop("profile", options.get("profile")),
            "backend": chosen.pop("backend", options.get("backend")),
            "build": builds.get(chosen.pop("build", build or "")),
            "settings": [*options.get("settings", ()), *(Varied("=".join(pair)) for pair in chosen.items())],
        }
        plans[values] = pinned(plan_run(file, cluster, **options | own))
    refuse_one_config_for_several(plans.values())
    return plans
