"""Reading a scenario file, and resolving it for one profile."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from vrepro.errors import InputError
from vrepro.paths import known_paths
from vrepro.scenario.dry import DRY_PROFILES, dry_overrides
from vrepro.scenario.files import config_folder, located
from vrepro.scenario.layers import applied, sections, with_setting
from vrepro.scenario.miniature import real_model_settings
from vrepro.scenario.parts import layout_problems
from vrepro.scenario.problems import describe_problems
from vrepro.scenario.schema import BACKENDS, Scenario
from vrepro.syntax.yaml_text import Mapping, as_typed, parse_yaml
from vrepro.text import read_text, suggestion

MAX_MEGABYTES = 1
MAX_PROFILES = 50
FULL = "full"


@dataclass(frozen=True)
class ScenarioFile:
    document: Mapping
    folder: Path
    """What its paths are relative to."""

    @property
    def profiles(self) -> list[str]:
        """The top level's name comes first. A stored scenario keeps that of the profile that it was."""
        top_level = str(self.document.get("profile") or FULL)
        return list(dict.fromkeys([top_level, *sections(self.document, "profiles")]))

    @property
    def built_in_profiles(self) -> list[str]:
        return [name for name in DRY_PROFILES if self.document.get("model") and name not in self.profiles]

    def resolve(
        self, profile: str = FULL, settings: Sequence[str] = (), backend: str | None = None
    ) -> Scenario:
        profile = self.profiles[0] if profile == FULL else profile
        if profile not in (known := [*self.profiles, *self.built_in_profiles]):
            fix = "a dry run needs a 'model'" if profile in DRY_PROFILES else suggestion(profile, known)
            raise InputError(f"{self.document.get('name')} has no profile '{profile}'; {fix}")
        if backend and backend not in BACKENDS:
            raise InputError(f"--backend: unknown value '{backend}'; {suggestion(backend, BACKENDS)}")
        settings = [*settings, *([f"backend={backend}"] if backend else [])]
        document = applied(Mapping(self.document.place), self.document)
        document = applied(document, sections(self.document, "profiles").get(profile, Mapping()))
        if profile in self.built_in_profiles:
            document = applied(document, dry_overrides(profile, document))
        document = applied(document, _backend_section(document, settings))
        for key in ("profile", "profiles", "backends"):
            document.pop(key, None)
        for setting in settings:
            document = with_setting(document, setting)
        for setting in list(real_model_settings(self.document, document, settings)):
            document = with_setting(document, setting)
        if str(config := document.get("hf_config")).startswith("{"):
            document["hf_config"] = str(config_folder(config, document))
        try:
            scenario = located(Scenario.model_validate(document), self.folder, document)
        except ValidationError as error:
            raise InputError("\n".join(describe_problems(error, document))) from error
        if problems := list(layout_problems(scenario)):
            key = next((key for key in ("servers", "transfer", "needs") if key in document), "name")
            raise InputError("\n".join(f"{document.places[key]}: {problem}" for problem in problems))
        return scenario

    def check(self) -> None:
        """Resolve every profile under every backend, so that no mistake waits for the night."""
        _check_top_level_name(self.document)
        if len(self.profiles) > MAX_PROFILES:
            raise InputError(f"{self.document.places['profiles']}: over the limit of {MAX_PROFILES} profiles")
        problems: list[str] = []
        for profile in self.profiles:
            for backend in (None, *BACKENDS):
                try:
                    self.resolve(profile, backend=backend)
                except InputError as error:
                    problems += str(error).splitlines()
        if problems:
            raise InputError("\n".join(dict.fromkeys(problems)))


def _check_top_level_name(document: Mapping) -> None:
    if (name := document.get("profile")) is None:
        return
    place = document.places["profile"]
    if not isinstance(name, str):
        raise InputError(f"{place}: 'profile' takes a name; overrides go under 'profiles'")
    if "profiles" in document or (name in DRY_PROFILES and "dry" not in document):
        raise InputError(f"{place}: 'profile' chooses nothing; remove it, and run with --profile {name}")


def _backend_section(document: Mapping, settings: Sequence[str]) -> Mapping:
    by_backend = sections(document, "backends")
    for name in by_backend:
        if name not in BACKENDS:
            place = document["backends"].places[name]
            raise InputError(f"{place}: unknown backend '{name}'; {suggestion(name, BACKENDS)}")
    chosen = [setting.removeprefix("backend=") for setting in settings if setting.startswith("backend=")]
    return by_backend.get(chosen[-1] if chosen else str(document.get("backend", "upstream")), Mapping())


def parse_scenario(text: str, source: str = "scenario", folder: Path | None = None) -> ScenarioFile:
    document = parse_yaml(as_typed(text), source)
    if not isinstance(document, Mapping):
        raise InputError(
            f"{source}:1: a scenario is a mapping of keys, starting with one like 'name: my-bug'"
        )
    file = ScenarioFile(document, folder or Path.cwd())
    file.check()
    return file


def load_scenario(name_or_path: str) -> ScenarioFile:
    known = known_paths()
    if os.path.exists(name_or_path) and not Path(name_or_path).is_dir():  # noqa: PTH110 - never raises
        path = Path(name_or_path)
    elif name_or_path in known:
        path = known[name_or_path]
    else:
        raise InputError(f"there is no scenario or file '{name_or_path}'; {suggestion(name_or_path, known)}")
    return parse_scenario(read_text(path, MAX_MEGABYTES), str(path), path.resolve().parent)
