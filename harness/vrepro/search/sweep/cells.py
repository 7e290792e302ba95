"""What a sweep is to run: each scenario on each backend and build, checked before anything starts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vrepro.cluster.cluster import Cluster
from vrepro.errors import InputError
from vrepro.importer.recipe_scenarios import TAG as RECIPES
from vrepro.importer.recipe_scenarios import amd_recipes, find_scenario
from vrepro.nights.known import USUAL_FILE
from vrepro.nights.summary import Purpose
from vrepro.options import Options
from vrepro.paths import known_paths, shipped_models
from vrepro.redaction import redact
from vrepro.runs import Plan, plan_run
from vrepro.runs.plan import pinned, refuse_one_config_for_several
from vrepro.scenario import ScenarioFile
from vrepro.scenario.load import FULL
from vrepro.search.backends import plan_with_fallback
from vrepro.text import suggestion

DEFAULT_BUILD = "default"


@dataclass(frozen=True)
class SweepCell:
    file: ScenarioFile
    plan: Plan
    build: str
    """As it was asked for."""

    @property
    def setting(self) -> str:
        return f"{self.plan.scenario.name} {self.plan.scenario.backend}"

    @property
    def key(self) -> str:
        return f"{self.setting} {redact(self.build)}"


@dataclass(frozen=True)
class SweepSelection:
    scenarios: Sequence[str] = ()
    tags: Sequence[str] = ()
    builds: Sequence[str] = ()
    backends: Sequence[str] = ()
    options: Options = field(default_factory=Options)
    against: str | None = None
    """The build that a gate compares with."""

    @property
    def purpose(self) -> Purpose:
        return "gate" if self.against else "trial" if self.options.get("patches") else "night"


def _files(selection: SweepSelection) -> tuple[list[ScenarioFile], list[str]]:
    """The scenarios to run, and a note for each that is left out."""
    names: list[str] = []
    usual = [path for path in known_paths().values() if selection.tags or path.parent != shipped_models()]
    for name in selection.scenarios or list(map(str, usual)):
        is_folder = name not in known_paths() and Path(name).is_dir()
        names += sorted(map(str, Path(name).glob("*.y*ml"))) if is_folder else [name]
    # A gate takes the base's recipes, so that both sides run the same scenario.
    build = selection.against or next(iter(selection.builds), None)
    files = [
        find_scenario(name, build) for name in dict.fromkeys(names) if Path(name).name != USUAL_FILE.name
    ]
    if RECIPES in selection.tags and not selection.scenarios:
        files += amd_recipes(build).values()
    tags = {tag for file in files for tag in file.resolve().tags}
    if unknown := [tag for tag in selection.tags if tag not in tags]:
        raise InputError(
            f"--tag: no scenario has the tag '{unknown[0]}'; {suggestion(unknown[0], sorted(tags))}"
        )
    files = [file for file in files if not selection.tags or set(selection.tags) & set(file.resolve().tags)]
    profile = selection.options.get("profile")
    lacking = [file for file in files if profile not in (None, FULL, *file.profiles, *file.built_in_profiles)]
    if not files:
        raise InputError(f"there is no scenario in {', '.join(selection.scenarios)}; they end in .yaml")
    if selection.scenarios or lacking == files:  # asked for by name, so planning refuses them
        return files, []
    notes = [f"{file.document['name']} has no profile '{profile}'" for file in lacking]
    return [file for file in files if file not in lacking], notes


def _plans(file: ScenarioFile, selection: SweepSelection, cluster: Cluster) -> list[Plan]:
    """One for each backend."""
    if not selection.backends:
        return list(filter(None, plan_with_fallback(file, cluster, selection.options)))
    backends = dict.fromkeys(selection.backends)
    return [
        pinned(plan_run(file, cluster, **selection.options | {"backend": backend})) for backend in backends
    ]


def plan_cells(selection: SweepSelection, cluster: Cluster) -> tuple[list[SweepCell], list[str]]:
    """The cells have no builds yet: `on_build` sets each after it is resolved."""
    files, notes = _files(selection)
    is_one_patched_build = selection.against and selection.options.get("patches") and not selection.builds
    builds = [selection.against or ""] if is_one_patched_build else selection.builds
    cells = [
        SweepCell(file, plan, build)
        for file in files
        for plan in _plans(file, selection, cluster)
        for build in dict.fromkeys(builds or [plan.scenario.build or DEFAULT_BUILD])
    ]
    refuse_one_config_for_several(cell.plan for cell in cells)
    keys = [cell.key for cell in cells]
    if twice := next((cell for cell in cells if keys.count(cell.key) > 1), None):
        raise InputError(f"two scenarios are named '{twice.plan.scenario.name}'; rename one")
    return cells, notes


def on_build(plan: Plan, spec: str) -> Plan:
    return replace(
        plan, scenario=plan.scenario.model_copy(update={"build": None if spec == DEFAULT_BUILD else spec})
    )


def without_patch_options(plan: Plan, selection: SweepSelection) -> Plan:
    """With the patches of the scenario's file alone. Those of `--patch` come after them."""
    patches = plan.scenario.patches
    own = patches[: len(patches) - len(selection.options.get("patches", ()))]
    return replace(plan, scenario=plan.scenario.model_copy(update={"patches": own}))
