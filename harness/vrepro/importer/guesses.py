"""What stands in for the parts of a command that a report does not give."""

import functools
import json
import re
from typing import Any

from vrepro.errors import InputError
from vrepro.importer.choices import Choices
from vrepro.importer.clauses import Clause
from vrepro.importer.discover import Page
from vrepro.importer.known import Known
from vrepro.importer.launchers import Invocation
from vrepro.importer.programs import Reading, read_launch
from vrepro.importer.prose import (
    guess_model,
    guess_prompt_tokens,
)
from vrepro.importer.words import Word
from vrepro.paths import shipped_paths
from vrepro.scenario import load_scenario
from vrepro.syntax.flags import PARALLEL_SIZES, whole_number

OUTPUT_TOKENS = 16
GPU_COUNT = re.compile(r"[1-9][0-9]{0,3}")


def launches_on(page: Page, choices: Choices) -> list[Reading]:
    try:
        return page.find()
    except InputError as error:
        if not choices.guesses:
            raise
        page.launches.notes.append(
            f"the commands cannot be read whole, so only their settings count: {error}"
        )
        return []


def _guessed_model(page: Page, choices: Choices, known: Known) -> str | None:
    models = [*known.recipes.models, *_shipped_models()]
    return choices.model or guess_model(page.lines, models) or choices.last_resort


@functools.cache
def _shipped_models() -> list[str]:
    return sorted({str(load_scenario(str(path)).document.get("model")) for path in shipped_paths().values()})


def described_server(
    chosen: Reading | None, found: list[Reading], page: Page, choices: Choices, known: Known
) -> Reading:
    """For a paste in which no command starts one."""
    model = next((one.model for one in found if one.steps and one.model), None)
    if not (model := model or _guessed_model(page, choices, known)):
        if chosen:
            return chosen
        raise InputError(
            "the report has no command that starts vLLM, and names no model; give --set model=NAME"
            if choices.guesses
            else "found no command that starts vLLM; paste `vllm serve`, `docker run`, a manifest, "
            "`LLM(...)`, the server's log, `vllm bench`, `lm_eval` or `pytest`"
        )
    page.launches.notes.append("no command starts a server, so its model and settings are read from the text")
    return read_launch(Invocation(1, "serve", [Word(model)], dict(page.launches.script_environment), None))


def uncover_model(server: Reading, page: Page, choices: Choices, known: Known) -> None:
    name = server.model or ""
    is_hidden = not name or (server.unknown.get("model") and not re.fullmatch(r"[\w.-]+/[\w./-]+", name))
    is_hidden = bool(is_hidden or re.fullmatch(r"[A-Z_]+|/?path/to/model|your\W.*", name))
    if is_hidden and (model := _guessed_model(page, choices, known)):
        server.notes.append(f"the command hides its model; it is guessed to be {model}")
        server.model, is_hidden = model, False
    if not is_hidden:
        server.unknown["arguments"] = server.unknown.pop("model", [])


def drop_gaps(server: Reading, notes: list[str]) -> None:
    """A value that is not given costs its flag, or only its key in the flag's JSON."""
    for name, value in list(server.flags.items()):
        if name in PARALLEL_SIZES and not server.unknown.get(name) and not GPU_COUNT.fullmatch(str(value)):
            notes.append(f"--{name} is left out, since '{str(value)[:40]}' is no number of GPUs")
        elif not server.unknown.get(name) or (isinstance(value, dict) and "$" not in json.dumps(value)):
            continue
        del server.flags[name]


def guessed_steps(clauses: list[Clause], flags: dict[str, Any], notes: list[str]) -> list[dict[str, Any]]:
    """A quarter longer than the length in the text, but within the context."""
    if not (said := guess_prompt_tokens(clauses)):
        return []
    tokens, context = said[0] * 5 // 4, whole_number(flags.get("max-model-len"))
    tokens = min(tokens, context - OUTPUT_TOKENS) if context else tokens
    if tokens < 1:
        return []
    notes.append(f"line {said[1]} speaks of prompts of {said[0]:,} tokens, so one of {tokens:,} is sent")
    traffic = {"count": 1, "concurrency": 1, "prompt_tokens": tokens, "output_tokens": OUTPUT_TOKENS}
    return [{"requests": traffic}]
