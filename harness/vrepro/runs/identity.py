"""The identity of a run: a digest of all that decides how it ends. Stored runs count only if theirs fits."""

import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from vrepro.builds.aiter import PINNED, parse_aiter
from vrepro.builds.repositories import find_commit
from vrepro.builds.spec import BuildSpec, Checkout, Commit, Current, Image, Release, parse_spec
from vrepro.builds.trees import is_python_side
from vrepro.digests import canonical_json, digest, digest_files, digest_named
from vrepro.node.server.launch import exported_env
from vrepro.paths import BACKENDS_PACKAGE, HARNESS_PACKAGE, files_under, names_under
from vrepro.process.tools import git
from vrepro.records import Provenance
from vrepro.runs.plan import Plan
from vrepro.scenario import Scenario
from vrepro.scenario.files import gather_inputs
from vrepro.scenario.identity import model_files
from vrepro.scenario.secrets import split_secrets

# Of a checkout, these count whether git tracks them or not.
_ALWAYS_READ = ("vllm", "tests", "requirements", "conftest.py", "pyproject.toml")


@cache
def _own_code() -> str:
    return digest(digest_files(one, files_under(one)) for one in (HARNESS_PACKAGE, BACKENDS_PACKAGE))


def provenance() -> Provenance:
    return Provenance(exported=digest([canonical_json(exported_env())]), checks=_own_code())


def _sources(scenario: Scenario) -> Iterator[BuildSpec]:
    yield parse_spec(scenario.build) if scenario.build else Current()
    if scenario.tests_from:
        yield parse_spec(scenario.tests_from)
    if scenario.aiter:
        yield parse_aiter(scenario.aiter)


def _is_resolved(spec: BuildSpec) -> bool:
    match spec:
        case Commit():
            return bool(re.fullmatch(f"{PINNED}|[0-9a-f]{{7,40}}", spec.rev))
        case Checkout():
            return spec.path.is_dir()
        case Image():
            return "@sha256:" in spec.name
    return isinstance(spec, Release)


def is_resolved(plan: Plan) -> bool:
    """False if only the node can tell which code a name means, as with `current` or an image's tag."""
    return all(map(_is_resolved, _sources(plan.scenario)))


def _checkout(root: Path) -> list[str]:
    names = {f"{folder}/{name}" for folder in _ALWAYS_READ for name in names_under(root / folder)}
    names, commit = names | set(_ALWAYS_READ), None
    if (root / ".git").exists():
        names.update(git(root, "ls-files", "-z").split("\0"))
        commit = find_commit(root, "HEAD")
    return [commit or "", digest_named(root, filter(is_python_side, sorted(names)))]


def _stamps(folder: str) -> Iterator[str]:
    """Sizes and times, for a folder that may be too large to read."""
    for file in files_under(Path(folder)) if os.path.isabs(folder) else ():  # noqa: PTH117
        yield f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}"


def run_identity(plan: Plan) -> str:
    """Covers the scenario and its files, the code under test, exported variables and vrepro's own code."""
    scenario = plan.scenario
    portable, inputs = gather_inputs(split_secrets(scenario)[0])
    parts: list[str | bytes] = [provenance().model_dump_json(), plan.profile]
    parts += [canonical_json(portable.to_document()), *model_files(scenario)]
    parts += (part for name, file in sorted(inputs.items()) for part in (name, file.read_bytes()))
    for spec in _sources(scenario):
        if isinstance(spec, Checkout):
            parts += _checkout(spec.path)
    for folder in (scenario.model or "", *scenario.env.get("PYTHONPATH", "").split(os.pathsep)):
        parts += _stamps(folder)
    return digest(parts)
