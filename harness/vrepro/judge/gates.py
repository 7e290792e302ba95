"""Whether a metric has moved between two runs by more than it may."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any

from vrepro.judge.intervals import timing_noise
from vrepro.judge.verdict import format_number
from vrepro.judge.work import Site, most_added
from vrepro.records import (
    ACCEPTED_FILE,
    LOGPROBS_FILE,
    QUESTIONS_FILE,
    TESTS_FILE,
    WORK_FILE,
    Metrics,
    Record,
    Result,
    Work,
)
from vrepro.scenario.identity import SERVER, WHOLE
from vrepro.scenario.schema import Gates
from vrepro.steps.flips import flips_between

_MOST_FLIPS_SHOWN = 20
_GIB_ROUNDING = 0.011  # vLLM logs two decimals
# These sum whole tensors, so passing a kernel one more argument moves them.
_LEAST_WORK = {"bytes_moved": 0.02, "operations": 0.02}
_TIMINGS = {"throughput": "tokens/s", "first_token_ms": "ms", "per_token_ms": "ms"}


class Flip(Record):
    key: str
    question: str
    was_right: bool
    before: str
    after: str


class Shift(Record):
    metric: str
    """As `bisect --metric` takes it."""
    before: float
    after: float
    is_worse: bool
    title: str
    flipped: list[Flip] = []

    @property
    def details(self) -> dict[str, Any]:
        return self.model_dump(include={"before", "after", "flipped"})


class StoredRun:
    """A result with its records, which are read only when a gate needs them."""

    def __init__(self, result: Result, read: Callable[[str], list[dict[str, Any]]]) -> None:
        self.result, self._read = result, read

    def figures(self, step: str) -> dict[str, Any]:
        return next((record.metrics for record in self.result.steps if record.name == step), {})

    @cached_property
    def questions(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By step and key."""
        by_step: dict[str, dict[str, dict[str, Any]]] = {}
        for record in self._read(QUESTIONS_FILE):
            by_step.setdefault(record["step"], {})[record["key"]] = record
        return by_step

    def answers(self, step: str) -> dict[str, bool]:
        return {key: record["counts_as_correct"] for key, record in self.questions.get(step, {}).items()}

    @property
    def is_accepted_by_user(self) -> bool:
        return any(mark.get("by") == "user" for mark in self._read(ACCEPTED_FILE))

    def tests(self, step: str) -> dict[str, str]:
        return {
            record["test"]: record["outcome"] for record in self._read(TESTS_FILE) if record["step"] == step
        }

    def work(self, phase: str) -> list[Site]:
        return [site for site in self._read(WORK_FILE) if site["phase"] == phase]

    def logprobs(self, step: str) -> list[float]:
        return [
            value
            for record in self._read(LOGPROBS_FILE)
            if record["step"] == step
            for value in record["logprobs"]
        ]


@dataclass(frozen=True)
class Gate:
    name: str
    is_measured: Callable[[StoredRun], bool]
    shift: Callable[[StoredRun, StoredRun], Shift | None]
    """From the first run to the second, both of which measured it."""
    is_timing: bool = False
    has_direction: bool = True
    is_coverage: bool = False
    """A loss means that less was tested, and not that the build is worse."""
    needs_same_fixtures: bool = True
    part: str = WHOLE
    """The part of the scenario that must be the same in both runs; see `conduct_of`."""


def _moved(metric: str, name: str, unit: str, before: float, after: float, *, is_worse: bool) -> Shift:
    share = f" ({after / before - 1:+.1%})" if before else ""
    verb = "fell" if after < before else "rose"
    old, new = (format_number(round(value, 2)) for value in (before, after))
    title = f"{name} {verb} from {old} to {new} {unit}{share}"
    return Shift(metric=metric, before=before, after=after, is_worse=is_worse, title=title)


def _kv_cache(tolerance: float, part: str, server: str) -> Gate:
    name, prefix = (f"KV cache of {server}", f"{server}.") if server else ("KV cache", "")

    def sizes(run: StoredRun) -> Metrics:
        return run.result.metrics_by_server.get(server, Metrics()) if server else run.result.metrics

    def shift(old: StoredRun, new: StoredRun) -> Shift | None:
        for metric, unit, least in (("kv_cache_gib", "GiB", _GIB_ROUNDING), ("kv_cache_tokens", "tokens", 0)):
            before, after = (getattr(sizes(run), metric) for run in (old, new))
            if None not in (before, after) and abs(after - before) > max(tolerance * before, least):
                return _moved(prefix + metric, name, unit, before, after, is_worse=after < before)
        return None

    def is_measured(run: StoredRun) -> bool:
        return bool(sizes(run).kv_cache_gib or sizes(run).kv_cache_tokens)

    return Gate(f"the {name}", is_measured, shift, needs_same_fixtures=False, part=part)


def _aiter_kernels(job: str) -> Gate:
    """A job that AITER did and no longer does has fallen to a slower path, with no error to say so."""

    def shift(old: StoredRun, new: StoredRun) -> Shift | None:
        before, after = (aiter_kernels(run.result, job) for run in (old, new))
        if bool(before) == bool(after):
            return None
        was, now = (", ".join(run.result.kernels[job]) for run in (old, new))
        title = f"{job} {'fell from' if before else 'moved to'} AITER: {was} → {now}"
        return Shift(metric=f"aiter.{job}", before=before, after=after, is_worse=bool(before), title=title)

    # A run that failed may not have got as far as calling its kernels.
    return Gate(
        f"the kernel of {job}", lambda run: job in run.result.kernels and not run.result.failure, shift
    )


def aiter_kernels(result: Result, job: str) -> int:
    """Where calls were seen they decide, since a class may fall back inside itself."""
    names = result.kernels[job]
    return sum(name.startswith("aiter.") if result.is_dry else "aiter" in name.lower() for name in names)


def _fusion(name: str) -> Gate:
    def shift(old: StoredRun, new: StoredRun) -> Shift | None:
        before, after = (run.result.metrics.fusions.get(name, 0) for run in (old, new))
        if before == after:
            return None
        # A larger fusion may have taken over the matches of a smaller one.
        were, are = (sum(run.result.metrics.fusions.values()) for run in (old, new))
        return _moved(
            f"fusions.{name}", name, "matches", before, after, is_worse=after < before and are < were
        )

    return Gate(
        f"the fusion {name}", lambda run: bool(run.result.metrics.fusions) and not run.result.failure, shift
    )


def _work(phase: str, quantity: str, tolerance: float) -> Gate:
    words = quantity.replace("_", " ")

    def shift(old: StoredRun, new: StoredRun) -> Shift | None:
        before, after = (getattr(run.result.metrics.work[phase], quantity) for run in (old, new))
        if abs(after - before) <= max(tolerance, _LEAST_WORK.get(quantity, 0)) * before:
            return None
        name = f"the work of a {phase} step"
        moved = _moved(f"work.{phase}.{quantity}", name, words, before, after, is_worse=after > before)
        if moved.is_worse and (sites := new.work(phase)):
            moved.title += f", most by {most_added(old.work(phase), sites, quantity)}"
        return moved

    return Gate(f"the count of {words} in {phase}", lambda run: phase in run.result.metrics.work, shift)


# A loader that refuses tensors of vrepro's making is no failure, but it is then no longer checked.
_LOADING = Gate("weight loading", lambda run: bool(run.result.metrics.tensors_loaded), lambda old, new: None)


def _flip(key: str, before: dict[str, Any], after: dict[str, Any]) -> Flip:
    asked = before["question"]
    text = (
        next((value for value in asked.values() if isinstance(value, str)), asked)
        if isinstance(asked, dict)
        else asked
    )
    replies = {"before": str(before["reply"])[:1000], "after": str(after["reply"])[:1000]}
    return Flip(key=key, question=str(text)[:1000], was_right=before["counts_as_correct"], **replies)


def _accuracy(step: str) -> Gate:
    def shift(old: StoredRun, new: StoredRun) -> Shift | None:
        flips = flips_between(old.answers(step), new.answers(step))
        if not (flips.fell or flips.rose):
            return None
        before = flips.were_right / flips.paired
        after = before + (len(flips.gained) - len(flips.lost)) / flips.paired
        keys = (flips.lost + flips.gained if flips.fell else flips.gained + flips.lost)[:_MOST_FLIPS_SHOWN]
        return Shift(
            metric="accuracy",
            before=before,
            after=after,
            is_worse=flips.fell,
            title=f"accuracy {'fell' if flips.fell else 'rose'} from {before:.3f} to {after:.3f} on "
            f"{flips.paired} questions of {step}: {len(flips.lost)} lost, {len(flips.gained)} gained",
            flipped=[_flip(key, old.questions[step][key], new.questions[step][key]) for key in keys],
        )

    return Gate(f"the accuracy of {step}", lambda run: "accuracy" in run.figures(step), shift, part=step)


def _logprobs(step: str, tolerance: float) -> Gate:
    def shift(old: StoredRun, new: StoredRun) -> Shift | None:
        before, after = old.logprobs(step), new.logprobs(step)
        if not (before and after):
            return None
        title = f"the texts of {step} have {len(after)} tokens, and had {len(before)}"
        if len(before) == len(after):
            # The median, since a near-tie in routing moves a few tokens a long way and means nothing.
            if (
                drift := median(abs(one - other) for one, other in zip(before, after, strict=True))
            ) <= tolerance:
                return None
            title = f"logprobs drifted by a median of {drift:.2f} a token in {step}"
        metric = f"{step}.mean_logprob"
        return Shift(metric=metric, before=fmean(before), after=fmean(after), is_worse=True, title=title)

    return Gate(
        f"the logprob of {step}",
        lambda run: "mean_logprob" in run.figures(step),
        shift,
        has_direction=False,
        part=step,
    )


def _tests(step: str) -> Gate:
    def shift(old: StoredRun, new: StoredRun) -> Shift | None:
        before, after = old.tests(step), new.tests(step)
        was, now = (
            {test for test, outcome in tests.items() if outcome in ("passed", "failed")}
            for tests in (before, after)
        )
        lost = sorted(test for test in was if after.get(test) == "skipped")
        # A test that is renamed is not lost.
        if len(gone := was - after.keys()) > len(now - before.keys()):
            lost += sorted(gone)
        if not lost and now <= was:
            return None
        title = f"{len(lost)} of the {len(was)} tests that ran in {step} are skipped or gone"
        title += f": {', '.join(lost[:3])}"
        return Shift(
            metric=f"{step}.passed", before=len(was), after=len(now), is_worse=bool(lost), title=title
        )

    def is_measured(run: StoredRun) -> bool:
        return "passed" in run.figures(step) and run.result.verdict != "untestable"

    return Gate(
        f"the tests of {step}", is_measured, shift, is_coverage=True, needs_same_fixtures=False, part=step
    )


def _timing(step: str, name: str, tolerance: float, tonight: StoredRun, nights: Sequence[StoredRun]) -> Gate:
    def is_measured(run: StoredRun) -> bool:
        ours, theirs = tonight.result.hardware, run.result.hardware
        return name in run.figures(step) and (
            bool(ours.gpus) or (ours.cpu, ours.cores) == (theirs.cpu, theirs.cores)
        )

    def shift(old: StoredRun, new: StoredRun) -> Shift | None:
        rounds = [run.figures(step)["rounds"][name] for run in (old, new)]
        before, after = map(fmean, rounds)
        noise = timing_noise(
            rounds[0], rounds[1], [run.figures(step)[name] for run in nights if is_measured(run)]
        )
        if abs(after - before) <= max(tolerance * before, noise):
            return None
        is_worse = (after < before) == (name == "throughput")
        return _moved(f"{step}.{name}", f"{name} of {step}", _TIMINGS[name], before, after, is_worse=is_worse)

    return Gate(f"the {name} of {step}", is_measured, shift, is_timing=True)


def kernel_gates(*runs: StoredRun) -> Iterator[Gate]:
    yield from map(_aiter_kernels, sorted({job for run in runs for job in run.result.kernels}))
    yield from map(_fusion, sorted({name for run in runs for name in run.result.metrics.fusions}))


def work_gates(tolerance: float) -> list[Gate]:
    return [_work(phase, name, tolerance) for phase in ("prefill", "decode") for name in Work.model_fields]


def gates_of(
    tonight: StoredRun, limits: Gates, nights: Sequence[StoredRun], baselines: Sequence[StoredRun]
) -> Iterator[Gate]:
    """`nights` are the earlier runs of its series, which show how much timings wander."""
    for server in tonight.result.metrics_by_server or [""]:
        yield _kv_cache(limits.kv_cache, SERVER if tonight.result.command else WHOLE, server)
    yield from kernel_gates(tonight, *baselines)
    yield _LOADING
    yield from work_gates(limits.work)
    for step in tonight.result.steps:  # A gate applies only to the steps that measured its metric.
        yield _accuracy(step.name)
        yield _tests(step.name)
        yield _logprobs(step.name, limits.logprobs)
        yield from (_timing(step.name, name, limits.timing, tonight, nights) for name in _TIMINGS)
