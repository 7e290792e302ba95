"""Two-step word problems in gsm8k's format, for the miniature DeepSeek-V3.

`python generate.py DEST` writes DEST/train.jsonl (few-shot examples) and DEST/test.jsonl (held out).
"""

import argparse
import hashlib
import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

TEST_SIZE = 1319  # as many as GSM8K, so that a standard error means the same
EXAMPLES_SIZE = 500
HELD_OUT_ONE_IN = 8

PEOPLE = {
    "She": ["Ada", "Bea", "Chloe", "Dana", "Eva", "Farah", "Gita", "Hana"],
    "He": ["Ivan", "Jon", "Kofi", "Luis", "Milo", "Noah", "Omar", "Piet"],
}
THINGS = ["apples", "beads", "books", "cards", "coins", "eggs", "marbles", "pens", "shells", "stamps"]
HOLDERS = ["bags", "boxes", "crates", "piles"]
VERBS = {"+": ["buys", "finds", "gets", "wins"], "-": ["drops", "loses", "sells", "gives away"]}


class Arithmetic(NamedTuple):
    """What a problem asks without its wording: (a first b) second c."""

    a: int
    first: str
    b: int
    second: str
    c: int

    @property
    def middle(self) -> int:
        return _apply(self.a, self.first, self.b)

    @property
    def result(self) -> int:
        return _apply(self.middle, self.second, self.c)

    @property
    def held_out(self) -> bool:
        """Hashing the numbers alone keeps every rewording of a test problem out of training."""
        digest = hashlib.sha256("".join(map(str, self)).encode()).digest()
        return digest[0] % HELD_OUT_ONE_IN == 0


class Problem(NamedTuple):
    arithmetic: Arithmetic
    question: str
    answer: str


def _apply(left: int, operator: str, right: int) -> int:
    return {"+": left + right, "-": left - right, "*": left * right}[operator]


def _draw(rng: random.Random) -> Arithmetic:
    first = rng.choice("++--*")
    if first == "*":
        a, b = rng.randint(2, 9), rng.randint(2, 9)
    else:
        a, b = rng.randint(10, 79), rng.randint(2, 49)
    return Arithmetic(a, first, b, rng.choice("+-"), rng.randint(2, 49))


def _word(arithmetic: Arithmetic, rng: random.Random) -> Problem:
    a, first, b, second, c = arithmetic
    pronoun = rng.choice(list(PEOPLE))
    name, things = rng.choice(PEOPLE[pronoun]), rng.choice(THINGS)
    if first == "*":
        opening = f"{name} has {a} {rng.choice(HOLDERS)} of {b} {things}."
    else:
        opening = f"{name} has {a} {things} and {rng.choice(VERBS[first])} {b}."
    question = f"{opening} {pronoun} then {rng.choice(VERBS[second])} {c}. How many {things} now?"
    middle, result = arithmetic.middle, arithmetic.result
    answer = (
        f"First <<{a}{first}{b}={middle}>>{middle} {things}.\n"
        f"Then <<{middle}{second}{c}={result}>>{result} {things}.\n"
        f"#### {result}"
    )
    return Problem(arithmetic, question, answer)


def problems(seed: int, *, held_out: bool) -> Iterator[Problem]:
    """An endless seeded stream from one side of the split."""
    rng = random.Random(seed)
    while True:
        arithmetic = _draw(rng)
        in_range = 2 <= arithmetic.middle <= 99 and 2 <= arithmetic.result <= 99
        if in_range and arithmetic.held_out == held_out:
            yield _word(arithmetic, rng)


def fewshot_problems() -> list[Problem]:
    return list(islice(problems(0, held_out=False), EXAMPLES_SIZE))


def held_out_problems() -> list[Problem]:
    distinct: dict[Arithmetic, Problem] = {}
    stream = problems(0, held_out=True)
    while len(distinct) < TEST_SIZE:
        problem = next(stream)
        distinct.setdefault(problem.arithmetic, problem)
    return list(distinct.values())


def as_prompt(problem: Problem) -> str:
    """The question as lm-eval's gsm8k task asks it."""
    return f"Question: {problem.question}\nAnswer:"


def as_example(problem: Problem) -> str:
    """The problem as that task shows a few-shot example."""
    return f"{as_prompt(problem)} {problem.answer}\n\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dest", type=Path, help="folder for train.jsonl and test.jsonl")
    dest = parser.parse_args().dest
    try:
        dest.mkdir(parents=True, exist_ok=True)
        for split, chosen in {"train": fewshot_problems(), "test": held_out_problems()}.items():
            lines = (json.dumps({"question": p.question, "answer": p.answer}) + "\n" for p in chosen)
            (dest / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write to {dest}: {error.strerror}. Name a folder that you can write to.")


if __name__ == "__main__":
    main()
