"""Digests that say when two runs did the same."""

from vrepro.digests import canonical_json, digest, digest_files
from vrepro.paths import files_under
from vrepro.scenario.dry import local_config
from vrepro.scenario.files import gather_inputs, miniature_folder
from vrepro.scenario.schema import Scenario
from vrepro.scenario.secrets import split_secrets

_OF_THE_BUILD = ("build", "patches", "aiter", "tests_from")
_NOT_CONTENT = ("about", "links", "tags", "history", "gates", "timeouts", *_OF_THE_BUILD)


def content_of(scenario: Scenario) -> str:
    """A digest of what the scenario does and expects, with its files and miniature but not its build."""
    document = split_secrets(scenario)[0].to_document()
    kept = Scenario.model_validate({key: value for key, value in document.items() if key not in _NOT_CONTENT})
    portable, inputs = gather_inputs(kept)
    parts: list[str | bytes] = [
        canonical_json(portable.to_document()),
        *(inputs[name].read_bytes() for name in sorted(inputs)),
    ]
    if miniature := miniature_folder(scenario.model):
        parts.append(digest_files(miniature, files_under(miniature)))
    elif (config := local_config(scenario)) and config.is_file():
        parts.append(config.read_bytes())
    return digest(parts)
