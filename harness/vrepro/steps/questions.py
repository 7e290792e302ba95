"""The scored questions of an `eval` step: recorded as they come, and compared with the baseline's."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from vrepro.diagnose import make_cause
from vrepro.errors import UntestableError
from vrepro.records import QUESTIONS_FILE, Record
from vrepro.steps.base import StepContext
from vrepro.steps.failures import FailedError
from vrepro.steps.flips import Flips
from vrepro.text import suggestion

METRICS = ("exact_match", "acc", "acc_norm")
_PREFERRED_FILTER = "flexible-extract"


class EvalMetrics(Record):
    accuracy: float | None = None
    accuracy_stderr: float | None = None
    accuracy_label: str | None = None
    filter: str | None = None
    scores: dict[str, dict[str, float | None]] = {}
    questions: int = 0
    unfinished: bool = False
    stopped_early: bool = False


class Questions:
    def __init__(self, label: str, wanted_filter: str | None, context: StepContext[EvalMetrics]) -> None:
        self.label, self._wanted_filter, self._context = label, wanted_filter, context
        self._answers: dict[str, bool] = {}
        self._flips = Flips(context.baseline)

    def choose_filter(self, filters: Collection[str]) -> str:
        usual = _PREFERRED_FILTER if _PREFERRED_FILTER in filters else next(iter(filters))
        if (chosen := self._wanted_filter or usual) not in filters:
            raise UntestableError(f"the task has no filter '{chosen}'; {suggestion(chosen, filters)}")
        return chosen

    def __len__(self) -> int:
        return len(self._answers)

    def take(self, task: str, samples: list[dict[str, Any]]) -> None:
        """`samples` are lm-eval's records of one question, one for each filter."""
        first = samples[0]
        if (key := f"{task}/{first['doc_id']}") in self._answers:
            return
        correct = {
            sample["filter"]: bool(next((sample[name] for name in METRICS if name in sample), None))
            for sample in samples
        }
        self._answers[key] = correct[self.choose_filter(correct)]
        self._flips.take(key, self._answers[key])
        record = {"step": self._context.name, "key": key, "index": first["doc_id"], "question": first["doc"]}
        record |= {"reply": first["resps"][0][0], "correct": correct, "counts_as_correct": self._answers[key]}
        record["answers"] = {sample["filter"]: sample["filtered_resps"][0] for sample in samples}
        self._context.record(QUESTIONS_FILE, record)

    def note_metrics_so_far(self) -> None:
        if count := len(self):
            metrics, share = self._context.metrics, sum(self._answers.values()) / count
            metrics.accuracy, metrics.questions, metrics.unfinished = share, count, True
            metrics.accuracy_stderr = math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None
            metrics.accuracy_label = f"{self.label} (only {count} questions)"

    def stop_on_collapse(self) -> None:
        if (flips := self._flips).collapsed:
            self._context.metrics.stopped_early = True
            title = f"accuracy collapsed: {len(flips.lost)} of the {flips.were_right} questions so far "
            # With the signature of a missed `expect.accuracy`, since it is the same bug.
            cause = make_cause("expectation", "accuracy is not as expected")
            raise FailedError(replace(cause, title=title + "that the baseline had right are wrong"))
