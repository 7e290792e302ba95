"""Digests that say when two runs, on whatever builds, can be compared."""

import ast
from collections.abc import Collection
from pathlib import Path

from vrepro.digests import canonical_json, digest, digest_files
from vrepro.paths import files_under
from vrepro.scenario.companions import syntax_tree
from vrepro.scenario.dry import local_config
from vrepro.scenario.files import gather_inputs, miniature_folder
from vrepro.scenario.schema import Scenario
from vrepro.scenario.secrets import split_secrets

WHOLE, SERVER = "<whole>", "<server>"
_OF_THE_BUILD = ("build", "patches", "aiter", "tests_from")
_NOT_CONTENT = ("about", "links", "tags", "history", "gates", "timeouts", *_OF_THE_BUILD)


def _without(scenario: Scenario, keys: Collection[str]) -> Scenario:
    document = split_secrets(scenario)[0].to_document()
    return Scenario.model_validate({key: value for key, value in document.items() if key not in keys})


def model_files(scenario: Scenario) -> list[str | bytes]:
    """Of a miniature or a local config. A run's folder keeps no copy of those."""
    if miniature := miniature_folder(scenario.model):
        return [digest_files(miniature, files_under(miniature))]
    return [config.read_bytes()] if (config := local_config(scenario)) and config.is_file() else []


def content_of(scenario: Scenario) -> str:
    """A digest of what the scenario does and expects, with its files and miniature but not its build."""
    portable, inputs = gather_inputs(_without(scenario, _NOT_CONTENT), with_data=False)
    files = (inputs[name].read_bytes() for name in sorted(inputs))
    return digest([canonical_json(portable.to_document()), *files, *model_files(scenario)])


def _meaning(file: Path) -> bytes:
    """Python without its comments, docstrings and layout; any other file as it is."""
    data = file.read_bytes()
    if file.suffix != ".py" or not (tree := syntax_tree(data)):
        return data
    for node in ast.walk(tree):
        is_documentable = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if is_documentable and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return ast.dump(tree).encode()


def _conduct(scenario: Scenario) -> str:
    steps = [step.model_copy(update={"expect": type(step.expect)()}) for step in scenario.steps]
    portable, inputs = gather_inputs(scenario.model_copy(update={"steps": steps}), with_data=False)
    files = (_meaning(inputs[name]) for name in sorted(inputs))
    return digest([canonical_json(portable.to_document()), *files, *model_files(scenario)])


def conduct_of(scenario: Scenario) -> dict[str, str]:
    """What the scenario does, by part: WHOLE, SERVER and each step's name. An edit leaves other parts equal.

    Expectations and a script's comments are no part of it.
    """
    bare = _without(scenario, (*_NOT_CONTENT, "expect"))
    parts = {WHOLE: bare.steps} | {name: [step] for name, step in bare.named_steps.items()}
    parts |= {SERVER: []} if bare.model else {}
    return {part: _conduct(bare.model_copy(update={"steps": steps})) for part, steps in parts.items()}
