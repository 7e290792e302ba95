"""The schema of a scenario's steps."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from vrepro.syntax.values import Bound, Duration, Name, Options, Range, Section, Span, Text, Word

STEP_KINDS = ("requests", "idle", "eval", "bench", "logprobs", "script")


class Requests(Section):
    """Greedy completions of seeded prompts with exact token counts."""

    count: int = Field(default=1, ge=1, le=1_000_000)
    prompt_tokens: Range = Span(min=32, max=32)
    """Length of each prompt, shared prefix included."""
    output_tokens: Range = Span(min=16, max=16)
    concurrency: int = Field(default=1, ge=1, le=4096)
    shared_prefix_tokens: int = Field(default=0, ge=0)
    """How many first tokens come from the one prefix that all steps share."""
    token_ids: Range = Span(min=100, max=255)
    """The ids that prompts are drawn from; the default fits any vocabulary."""
    first: int = Field(default=0, ge=0, le=1_000_000)
    """Leave out this many requests at the start of the seeded sequence."""
    seed: int | None = None
    """Steps with one seed send the same prompts. By default each step has its own."""
    prompt: Word | None = None
    """Send this text in place of drawn tokens."""
    images: int = Field(default=0, ge=0, le=64)
    """Send each request as a chat message with this many generated images, and about as many text tokens."""
    image_size: int = Field(default=448, ge=1, le=8192)
    """Their width and height, in pixels."""
    body: Options = {}
    """More fields for the request, such as `temperature`."""

    @model_validator(mode="after")
    def _prefix_fits(self) -> Self:
        if self.shared_prefix_tokens > self.prompt_tokens.min:
            raise ValueError("'shared_prefix_tokens' is above 'prompt_tokens', which includes the prefix")
        return self


class Bench(Requests):
    """Throughput and latency. The traffic is sent in rounds, whose spread is the noise."""

    count: int = Field(default=32, ge=1, le=1_000_000)
    concurrency: int = Field(default=32, ge=1, le=4096)
    rounds: int = Field(default=3, ge=2, le=100)
    warmup_rounds: int = Field(default=1, ge=0, le=100)

    def traffic(self, name: str) -> dict[str, Requests]:
        """By round, warm-up first. Each has prompts of its own, or the prefix cache would answer."""
        fields = self.model_dump(include=set(Requests.model_fields)) | {"seed": None}
        stem = name if self.seed is None else self.seed
        return {
            f"{stem}.{number}": Requests.model_validate(fields)
            for number in range(self.warmup_rounds + self.rounds)
        }


class Logprobs(Section):
    """The model's logprob of each token of fixed texts, for a sweep to hold against its baseline."""

    texts: list[Word] = []
    """By default a few paragraphs of English, arithmetic and code."""


class Eval(Section):
    """An lm-eval task against the running server."""

    task: Word
    fewshot: int | None = Field(default=None, ge=0)
    limit: int | None = Field(default=None, ge=1)
    """Ask only the first questions."""
    concurrency: int = Field(default=16, ge=1, le=4096)
    data: Word | None = None
    """Other questions: a folder with train.jsonl and test.jsonl, or a script that writes one."""
    label: Word | None = None
    """What reports call the score."""
    filter: Word | None = None
    """The filter whose score is `accuracy`. By default flexible-extract, else the task's first."""
    chat: bool = False
    """Use the chat endpoint and the model's template."""
    gen_kwargs: Options = {}
    model_args: Options = {}


class Script(Section):
    """A Python file run by the build's Python: exit 0 passes, 125 is untestable, all else fails."""

    path: Word
    args: list[Text] = []
    server: bool = False
    """Start the server first. Its address is in `VREPRO_SERVER_URL`."""


class StepExpect(Section):
    largest_chunk: Bound | None = None
    """Most prompt tokens in one engine step. Needs the flag `enable-logging-iteration-details`."""
    mixed_batches: Bound | None = None
    """Engine steps that held both prompt and output tokens. Needs the same flag."""
    cached_tokens: Bound | None = None
    """Prompt tokens served from the prefix cache."""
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
    idle: Duration | None = None
    eval: Annotated[Eval, _short_for("task", Eval)] | None = None
    bench: Bench | None = None
    logprobs: Logprobs | None = None
    script: Annotated[Script, _short_for("path", Script)] | None = None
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
    def action(self) -> Any:
        return getattr(self, self.kind)

    @property
    def sends_traffic(self) -> bool:
        return self.kind not in ("idle", "script")

    @property
    def needs_server(self) -> bool:
        return self.script.server if self.script else self.sends_traffic
