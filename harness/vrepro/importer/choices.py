"""What the user decides about an import."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from vrepro.errors import InputError
from vrepro.importer.known import Known
from vrepro.importer.machine import Machine


@dataclass(frozen=True)
class Choices:
    variables: dict[str, str] = field(default_factory=dict)
    pick: int | None = None
    """Which of several servers, counted from 1."""
    file_name: str = ""
    """A script's name may be all that says which GPU it is for."""
    guesses: bool = False
    """Guess, with a note, in place of refusing: the first server, no unknown flag, and the prose's model."""
    model: str | None = None
    """With `guesses`, the model of a paste whose command names none."""
    last_resort: str | None = None
    """The same, if its sentences name none either."""
    known: Callable[[Machine], Known] = lambda _: Known()


def parse_variables(settings: Iterable[str]) -> dict[str, str]:
    pairs = [setting.partition("=") for setting in settings]
    if wrong := [name for name, equals, _ in pairs if not (equals and name.isidentifier())]:
        raise InputError(f"--var: '{wrong[0][:80]}' is no assignment; write it as TP=8")
    return {name: value for name, _, value in pairs}
