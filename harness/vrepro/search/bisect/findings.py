"""Puts the state of a bisection into words."""

from statistics import fmean

from vrepro.judge.verdict import format_number
from vrepro.records import Result
from vrepro.search.bisect.bisection import Bisection
from vrepro.search.bisect.build_range import short
from vrepro.search.bisect.chooser import BisectVerdict, Conclusion
from vrepro.search.bisect.result import CommitRecord, RangeResult
from vrepro.search.bisect.symptoms import Threshold, measures
from vrepro.text import suggestion

_MOST_COMMITS_DESCRIBED = 20
_MOST_OF_THE_GAP = 0.8


def _trouble(results: list[Result]) -> str:
    return next((result.failure.title for result in reversed(results) if result.failure), "it passed")


def _not_reproduced(search: Bisection) -> str:
    metric, last = search.target.metric, len(search.build_range.changes)
    if metric and not search.symptom:
        good, bad = (format_number(fmean(search.values(end))) for end in (0, last))
        return f"{metric} is {good} at the good end and {bad} at the bad end: no more apart than their noise."
    if search.symptom:
        return "The failure is too rare to tie to a change, and no commoner at the bad end than elsewhere."
    passes = sum(result.verdict == "pass" for result in search.at(last))
    reason = f"The bad end passed {passes} of {passes} runs; for a rarer failure, lower --min-rate."
    was, now = (search.at(end)[-1].metrics.kv_cache_tokens for end in (0, last))
    if was and now and abs(now - was) > 0.01 * was:
        reason += f" Its KV cache holds {now:,} tokens against {was:,}: try --metric kv_cache_tokens."
    return reason


def _bad_at_good(search: Bisection) -> str:
    if not search.symptom:
        other = "drop --find fix" if search.build_range.find == "fix" else "add --find fix"
        return (
            f"The good end fails ({_trouble(search.at(0))}) and the bad end passes; "
            f"swap --good and --bad, and {other}."
        )
    further = "a newer" if search.build_range.find == "fix" else "an older"
    return f"The good end has the same failure, so no change in the range explains it; try {further} --good."


def _inconclusive(search: Bisection) -> str:
    last = len(search.build_range.changes)
    if (end := search.unmeasured_end()) is not None:
        result, name = (
            search.at(end)[-1],
            f"The {'bad' if end else 'good'} end gave no {search.target.metric}",
        )
        if result.failure:
            return f"{name}: {result.failure.title}"
        return f"{name}; {suggestion(search.target.metric or '', measures(result))}"
    if not search.is_settled():
        return "The budget ran out; the same command goes on from here, given more --max-runs or time."
    if BisectVerdict.BAD not in map(search.classify, search.at(last)):
        return f"The bad end could not be tested: {_trouble(search.at(last))}"
    return f"No build passed, not even the good end: {_trouble(search.at(0))}"


def _hidden(search: Bisection, suspects: range) -> str:
    between = [search.at(position) for position in suspects[:-1]]
    reason = (
        f"It is one of {len(suspects)} {search.build_range.unit}s; those between them could not be tested, "
        f"or fail in another way: {_trouble(between[0])}"
    )
    fails_otherwise = any(result.verdict == "fail" for results in between for result in results)
    return f"{reason.rstrip('.')}. --patch carries a fix along" + (
        ", and --any-failure counts other failures." if fails_otherwise and not search.target.metric else "."
    )


def _found(search: Bisection, change: int) -> str:
    def shown(position: int) -> str:
        build = short(search.build_range.builds[position])
        if isinstance(search.symptom, Threshold):
            return f"{format_number(fmean(search.values(position)))} at {build}"
        verdicts = [search.classify(result) for result in search.at(position)]
        return f"{verdicts.count(BisectVerdict.BAD)} of {len(verdicts)} runs of {build}"

    if not isinstance(symptom := search.symptom, Threshold):
        return f"The failure showed in {shown(change)}, and in {shown(change - 1)}."
    reason = f"{symptom.metric} is {shown(change)}, and {shown(change - 1)}."
    share = (fmean(search.values(change)) - fmean(search.values(change - 1))) / (symptom.bad - symptom.good)
    if share < _MOST_OF_THE_GAP:
        reason += f" That is only {share:.0%} of the gap between the ends: other changes share in it."
    return reason


def _reason(search: Bisection, conclusion: Conclusion) -> str:
    if conclusion.outcome == "found":
        return _found(search, conclusion.suspects[0])
    if conclusion.outcome == "range":
        return _hidden(search, conclusion.suspects)
    words = {"not_reproduced": _not_reproduced, "bad_at_good": _bad_at_good, "inconclusive": _inconclusive}
    return words[conclusion.outcome](search)


def range_result(search: Bisection) -> RangeResult:
    build_range = search.build_range
    conclusion = search.conclusion() or (
        search.chooser.so_far() if search.symptom else Conclusion("inconclusive", 0.0)
    )
    suspects = [build_range.changes[number - 1] for number in conclusion.suspects]
    suspects = suspects[::-1] if build_range.find == "fix" else suspects
    notes = list(build_range.notes)
    bad_rate, good_rate = search.chooser.belief.rates
    if conclusion.outcome in ("found", "range") and bad_rate < 0.8:
        notes.append(
            f"It is flaky: about {bad_rate:.0%} of runs show it where it is, {good_rate:.0%} elsewhere."
        )
    return RangeResult(
        outcome=conclusion.outcome,
        culprit=suspects[0].name if conclusion.outcome == "found" else None,
        candidates=[change.name for change in suspects],
        confidence=round(conclusion.confidence, 4),
        reason=_reason(search, conclusion),
        find=build_range.find,
        good=build_range.builds[0],
        bad=build_range.builds[-1],
        commits=[
            CommitRecord.of(change) for change in suspects[:_MOST_COMMITS_DESCRIBED] if build_range.repo
        ],
        notes=notes,
    )
