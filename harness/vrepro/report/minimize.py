"""What `minimize` found, as comments above the scenario that is left."""

from collections.abc import Iterator
from typing import Any

from vrepro.report.figures import counted
from vrepro.scenario import dump_yaml
from vrepro.search.minimize.reduction import Minimized
from vrepro.text import printable


def findings(answer: Minimized) -> Iterator[str]:
    enough = counted(answer.enough, "run")
    if answer.outcome == "untestable":
        yield f"The scenario could not be tested: {answer.title}"
    elif answer.outcome == "not_reproduced":
        yield f"The scenario did not fail in {enough}; for a rare failure, raise --tries."
    elif not answer.scenario:
        yield f"The scenario has not failed in {enough} so far."
    else:
        yield f"{answer.title} [{answer.signature}]"
        yield f"It showed in {answer.failed} of {enough} that had all of this; {len(answer.runs)} were made."
    if answer.under_bundled:
        yield f"backend: upstream, where the search went on. Under bundled: {answer.under_bundled}"
    for name, clean in answer.needed.items():
        yield (
            f"needed: {name} (not shown in {counted(clean, 'run')} without it)"
            if clean
            else f"untried: {name}"
        )
    for one in answer.thresholds:
        yield f"threshold: {one.name} fails at {one.fails_at:,}, and not at {one.clean_at:,}"
    yield from [f"dropped: {', '.join(answer.dropped)}"] if answer.dropped else []
    if answer.outcome == "unfinished":
        yield "The budget ran out; the same command goes on from here, given more --max-runs or time."
    yield from (f"hardware: {hardware}" for hardware in answer.hardware)


def _with_short_ranges(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_with_short_ranges, value)) if isinstance(value, list) else value
    lengths = {
        key: span["min"]
        for key in ("prompt_tokens", "output_tokens")
        if (span := value.get(key)) and span["min"] == span["max"]
    }
    return {
        key: _with_short_ranges(item) if key in ("steps", "requests") else item for key, item in value.items()
    } | lengths


def minimized_yaml(answer: Minimized) -> str:
    comments = "".join(f"# {printable(' '.join(line.split()))}\n" for line in findings(answer))
    return comments + dump_yaml(_with_short_ranges(answer.scenario or {}))
