"""Accuracy against a baseline, question by question. benchmarks/accuracy_gate.py measures the test.

Only questions whose score changed carry evidence. If nothing is wrong, each is as likely to have gone up as
down. The likelihood ratio against that is a martingale, so by Ville's inequality it ever reaches 1 / alpha
with a chance under alpha, however often we look.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

FALSE_ALARMS = 0.0025
_SHARES_ONE_WAY = {0.995: 0.5, 0.9: 0.15, 0.8: 0.15, 0.7: 0.1, 0.6: 0.1}  # each with its prior weight
_COLLAPSE = 1 / 3  # of the questions that the baseline had right

Answers = Mapping[str, bool]
"""Whether each question was answered correctly, by its key."""


def _is_one_sided(more: int, fewer: int) -> bool:
    logs = [
        math.log(weight) + more * math.log(2 * share) + fewer * math.log(2 * (1 - share))
        for share, weight in _SHARES_ONE_WAY.items()
    ]
    return sum(math.exp(min(log, 50)) for log in logs) >= 1 / FALSE_ALARMS


@dataclass
class Flips:
    """Fed one answer at a time."""

    baseline: Answers
    paired: int = 0
    were_right: int = 0
    lost: list[str] = field(default_factory=list)
    gained: list[str] = field(default_factory=list)

    def take(self, key: str, correct: bool) -> None:
        if (before := self.baseline.get(key)) is not None:
            self.paired += 1
            self.were_right += before
            if before != correct:
                (self.gained if correct else self.lost).append(key)

    @property
    def fell(self) -> bool:
        return _is_one_sided(len(self.lost), len(self.gained))

    @property
    def rose(self) -> bool:
        return _is_one_sided(len(self.gained), len(self.lost))

    @property
    def collapsed(self) -> bool:
        """So far down that the other questions are not worth their time."""
        return len(self.lost) - len(self.gained) >= _COLLAPSE * self.were_right and self.fell


def flips_between(baseline: Answers, answers: Answers) -> Flips:
    flips = Flips(baseline)
    for key, correct in answers.items():
        flips.take(key, correct)
    return flips
