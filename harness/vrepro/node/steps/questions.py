"""The scored questions of an `eval` step: recorded as they come, and held against the baseline's."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrepro.diagnose import make_cause
from vrepro.errors import UntestableError
from vrepro.judge.answers import Flips
from vrepro.node.failures import FailedError
from vrepro.node.steps.context import StepContext
from vrepro.records import QUESTIONS_FILE
from vrepro.scenario.steps import Eval
from vrepro.text import suggestion

METRICS = ("exact_match", "acc", "acc_norm")
_PREFERRED_FILTER = "flexible-extract"


def chosen_filter(step: Eval, filters: Collection[str]) -> str:
    chosen = step.filter or (_PREFERRED_FILTER if _PREFERRED_FILTER in filters else next(iter(filters)))
    if chosen not in filters:
        raise UntestableError(f"{step.task} has no filter '{chosen}'; {suggestion(chosen, filters)}")
    return chosen


class Questions:
    def __init__(self, step: Eval, context: StepContext) -> None:
        self._step, self._context = step, context
        self._answers: dict[str, bool] = {}
        self._flips = Flips(context.baseline)
        own_data = f"{Path(step.data).name}, in {step.task}'s format" if step.data else None
        self.label = step.label or own_data or step.task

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
        self._answers[key] = correct[chosen_filter(self._step, correct)]
        self._flips.take(key, self._answers[key])
        record = {"step": self._context.name, "key": key, "index": first["doc_id"], "question": first["doc"]}
        record |= {"reply": first["resps"][0][0], "correct": correct, "counts_as_correct": self._answers[key]}
        record["answers"] = {sample["filter"]: sample["filtered_resps"][0] for sample in samples}
        self._context.channel.record(QUESTIONS_FILE, record)

    def note_figures_so_far(self) -> None:
        if count := len(self):
            share = sum(self._answers.values()) / count
            self._context.metrics.update(
                accuracy=share,
                accuracy_stderr=math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None,
                accuracy_label=f"{self.label} (only {count} questions)",
                questions=count,
                unfinished=True,
            )

    def stop_on_collapse(self) -> None:
        if (flips := self._flips).collapsed:
            self._context.metrics["stopped_early"] = True
            title = f"accuracy collapsed: {len(flips.lost)} of the {flips.were_right} questions so far "
            # With the signature of a missed `expect.accuracy`, since it is the same bug.
            cause = make_cause("expectation", "accuracy is not as expected")
            raise FailedError(replace(cause, title=title + "that the baseline had right are wrong"))
