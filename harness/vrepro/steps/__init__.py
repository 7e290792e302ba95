"""The kinds of step. A new kind is one file with a subclass of `Action`, and one field of `Step`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from vrepro.steps.base import Action
from vrepro.steps.bench import Bench
from vrepro.steps.eval import Eval
from vrepro.steps.idle import IdleSeconds
from vrepro.steps.logprobs import Logprobs
from vrepro.steps.pytest import PytestArguments
from vrepro.steps.requests import Requests
from vrepro.steps.script import Script
from vrepro.syntax.values import Bound, Name, Section


class StepExpect(Section):
    largest_chunk: Bound | None = None
    """Most prompt tokens in one engine step. Needs the flag `enable-logging-iteration-details`."""
    mixed_batches: Bound | None = None
    """Engine steps that held both prompt and output tokens. Needs the same flag."""
    cached_tokens: Bound | None = None
    """Prompt tokens served from the prefix cache."""
    preemptions: Bound | None = None
    """How often a request lost its KV cache to another, and was computed anew."""
    seconds: Bound | None = None
    throughput: Bound | None = None
    """Of a `bench` step: prompt and output tokens a second."""


def _short_for(key: str, section: type[Section]) -> BeforeValidator:
    return BeforeValidator(
        lambda value: {key: value} if isinstance(value, str) else value,
        json_schema_input_type=section | str,
    )


class Step(Section):
    name: Name | None = None
    requests: Requests | None = None
    idle: IdleSeconds | None = None
    eval: Annotated[Eval, _short_for("task", Eval)] | None = None
    bench: Bench | None = None
    logprobs: Logprobs | None = None
    script: Annotated[Script, _short_for("path", Script)] | None = None
    pytest: PytestArguments | None = None
    to: Name | None = None
    """One of the scenario's `servers`, to talk to in place of the router."""
    expect: StepExpect = StepExpect()

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in STEP_KINDS) != 1:
            raise ValueError(f"a step takes exactly one of: {', '.join(STEP_KINDS)}, with its value")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in STEP_KINDS if getattr(self, kind) is not None)

    @property
    def action(self) -> Action:
        return getattr(self, self.kind)

    @classmethod
    def of(cls, name: str, action: Action) -> Self:
        return cls.model_validate({"name": name, type(action).__name__.lower(): action})


STEP_KINDS = tuple(key for key in Step.model_fields if key not in ("name", "to", "expect"))
