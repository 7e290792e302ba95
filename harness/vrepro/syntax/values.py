"""The kinds of value that scenario keys take."""

import re
from typing import Annotated, Any, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from vrepro.syntax.flags import as_text, typed
from vrepro.text import suggestion

MAX_TOKENS = 10_000_000
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?) ?(ms|s|min|m|h)?", value.strip())
    if not match:
        raise ValueError(f"'{value}' is no duration; write it as 500ms, 5s, 2m or 1h")
    return float(match[1].replace("_", "")) * _SECONDS_IN[match[2] or "s"]


def _share(value: Any) -> Any:
    match = isinstance(value, str) and re.fullmatch(r"(\d+(?:\.\d+)?) ?%", value.strip())
    return float(match[1]) / 100 if match else value


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("a NUL character cannot be passed to a program; remove it")
    return text


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _typed_entries(mapping: Any) -> Any:
    if not isinstance(mapping, dict):
        return mapping
    return {name: typed(value, name) for name, value in mapping.items() if value is not None}


def one_of(*choices: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"unknown value '{value}'; {suggestion(value, choices)}")
        return value

    return AfterValidator(check)


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"'{name}' is no variable name; write it as 'NAME: value'")
    return name


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,79}", name):
        raise ValueError("a name takes up to 80 letters, digits, '.', '_' and '-', as in 'glm-boot'")
    return name


Name = Annotated[str, AfterValidator(_plain_name)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Text = Annotated[
    str, BeforeValidator(as_text, json_schema_input_type=str | float | bool), AfterValidator(_without_nul)
]
Word = Annotated[str, Field(min_length=1), AfterValidator(_without_nul)]
Duration = Annotated[float, Field(ge=0), BeforeValidator(_seconds, json_schema_input_type=str | float)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_share, json_schema_input_type=str | float)]
Options = Annotated[dict[str, Any], BeforeValidator(_typed_entries)]
Json = Annotated[dict[str, Any], BeforeValidator(typed)]
OneOrMore = BeforeValidator(_listed, json_schema_input_type=str | list[str])


class Bound(Section):
    """Limits on a metric, both inclusive."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give 'min', 'max' or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("'min' is above 'max'; swap them")
        return self


class Span(Section):
    """Whole numbers from `min` to `max`; also written `16`, `[8, 32]` or `8-32`."""

    min: int = Field(ge=1, le=MAX_TOKENS)
    max: int = Field(ge=1, le=MAX_TOKENS)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("the range runs backwards; put the smaller number first")
        return self


def _span(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"([\d_]+) ?(?:-|–|\.\.) ?([\d_]+)", value)):
        value = list(match.groups())
    if isinstance(value, list):
        if len(value) != 2:
            raise ValueError("a range takes two numbers, as in [301, 4801]")
        return {"min": value[0], "max": value[1]}
    return {"min": value, "max": value} if isinstance(value, str | int) else value


Range = Annotated[Span, BeforeValidator(_span, json_schema_input_type=int | str | list[int] | Span)]


def _requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"'{text}' is no package; write it as 'name' or 'name==1.2'") from None
    return text


Package = Annotated[str, AfterValidator(_requirement)]
