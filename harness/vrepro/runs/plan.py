"""Decides what exactly one run will be, and refuses bad input before anything starts."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, Unpack

from vrepro.builds import parse_spec
from vrepro.builds.aiter import PINNED, aiter_option, parse_aiter
from vrepro.builds.patches import Patch
from vrepro.builds.releases import LATEST, newest_release
from vrepro.builds.repositories import resolve_commit
from vrepro.builds.spec import BuildSpec, Commit, Current, Image, is_url
from vrepro.cluster.cluster import Cluster
from vrepro.errors import InputError, UntestableError
from vrepro.node.job.spec import SearchHints
from vrepro.options import Options
from vrepro.process.tools import git
from vrepro.records import Night
from vrepro.redaction import redact
from vrepro.scenario import Scenario, ScenarioFile
from vrepro.scenario.configs import config_for, holds_several
from vrepro.scenario.deviations import deviations
from vrepro.scenario.dry import check_dry_run, without_values
from vrepro.scenario.files import gather_inputs, miniature_folder
from vrepro.scenario.layers import Varied
from vrepro.scenario.load import FULL
from vrepro.scenario.parts import total_needs
from vrepro.scenario.schema import AUTO, Needs

LARGEST_FIRST = (FULL, "mini-gpu", "mini")


@dataclass(frozen=True)
class Plan:
    scenario: Scenario
    """Resolved, with its build, backend and patches."""
    profile: str
    why_this_profile: str | None = None
    """Set when the user named no profile and did not get `full`."""
    night: Night | None = None
    baselines: dict[str, dict[str, dict[str, bool]]] = field(default_factory=dict)
    """See `JobSpec.baselines`."""
    deviations: tuple[str, ...] = ()
    """How the scenario differs from its file's top level."""
    stands_in: bool = False
    """See `JobSpec.stands_in`."""
    configured_model: str | None = None
    """The model that an option gave one config for, whatever model that is of."""
    failure_stands: bool = False
    """A failure counts even if the run is stopped before another node has confirmed it."""
    hints: SearchHints = field(default_factory=SearchHints)

    @property
    def needs(self) -> Needs:
        """Of the whole run, with all its servers."""
        return total_needs(self.scenario)

    def with_hints(self, **hints: object) -> Self:
        return replace(self, hints=self.hints.model_copy(update=hints))


def _choose_profile(file: ScenarioFile, cluster: Cluster, settings: Sequence[str]) -> tuple[str, str | None]:
    # On a cluster always `full`, so that a night with its nodes down cannot go green on a miniature.
    if cluster.is_embedded and (
        lacking := cluster.lacks(total_needs(file.resolve(FULL, _needs_only(settings))))
    ):
        for profile in LARGEST_FIRST:
            if profile in file.profiles and not cluster.lacks(
                total_needs(file.resolve(profile, _needs_only(settings)))
            ):
                return profile, f"'{FULL}' {lacking}"
    return FULL, None


def _needs_only(settings: Sequence[str]) -> list[str]:
    """Other settings may fit only the profile that is chosen."""
    return [setting for setting in settings if re.match(r"(servers\.[^.=]+\.)?needs", setting)]


def exact_spec(text: str, folder: Path, cluster: Cluster) -> str:
    """Names the same code tomorrow: `latest` becomes a release, and a local branch a hash."""
    if text == LATEST:
        return newest_release()
    return _by_hash(parse_spec(text, folder, must_exist=cluster.is_embedded))


def pinned_spec(text: str, cluster: Cluster) -> str:
    """As `exact_spec`, but a URL's branch becomes a hash too, so that many runs get one commit."""
    return _by_remote_hash(parse_spec(exact_spec(text, Path.cwd(), cluster)))


def pinned(plan: Plan) -> Plan:
    """With hashes for the branches of URLs that its build, tests and AITER come from."""
    scenario = plan.scenario
    named = {"build": scenario.build, "tests_from": scenario.tests_from, "aiter": scenario.aiter}
    specs = {key: text for key, text in named.items() if text and not text.endswith(f"@{PINNED}")}
    update = {key: _by_remote_hash(parse_spec(text)) for key, text in specs.items()}
    return replace(plan, scenario=scenario.model_copy(update=update))


def _by_remote_hash(spec: BuildSpec) -> str:
    if isinstance(spec, Commit) and is_url(spec.repo) and not re.fullmatch(r"[0-9a-f]{7,40}", spec.rev):
        asked = ("ls-remote", "--", spec.repo, spec.rev, f"{spec.rev}^{{}}")
        if lines := git(Path("/"), *asked, purpose=f"ask {redact(spec.repo)} for '{spec.rev}'").splitlines():
            exact = [
                line
                for line in lines
                if re.fullmatch(rf"\w+\s+(refs/\w+/)?{re.escape(spec.rev)}(\^{{}})?", line)
            ]
            return str(Commit(spec.repo, (exact or lines)[-1].split()[0]))  # a tag's commit comes after it
    return str(spec)


def _exact_aiter(text: str, folder: Path, cluster: Cluster) -> str:
    spec = parse_aiter(text, folder, must_exist=cluster.is_embedded)
    return str(spec) if spec.rev == PINNED else _by_hash(spec)


def _by_hash(spec: BuildSpec) -> str:
    if isinstance(spec, Commit) and not is_url(spec.repo) and Path(spec.repo).is_dir():
        try:
            spec = Commit(spec.repo, resolve_commit(Path(spec.repo), spec.rev))
        except UntestableError as error:
            raise InputError(str(error)) from error
    return str(spec)


def _real_model(file: ScenarioFile, profile: str, settings: Sequence[str]) -> str | None:
    """The model that a run serves, or that its miniature stands for."""
    model = file.resolve(profile, settings).model
    return file.resolve().model if model == AUTO or miniature_folder(model) else model


def refuse_one_config_for_several(plans: Iterable[Plan]) -> None:
    """A run on another model's config would pass, and say nothing about its own."""
    if len(models := sorted({plan.configured_model for plan in plans if plan.configured_model})) > 1:
        raise InputError(
            f"one config was given for {len(models)} models ({', '.join(models[:3])}); give --hf-config a "
            f"folder with one for each, as in configs/{models[0].replace('/', '--')}/config.json"
        )


def plan_run(file: ScenarioFile, cluster: Cluster, **options: Unpack[Options]) -> Plan:
    profile, build, why = options.get("profile"), options.get("build"), None
    settings = list(options.get("settings", ()))
    aiter = aiter_option(options.get("aiter"), options.get("aiter_repo"))
    if not profile:
        profile, why = _choose_profile(file, cluster, settings)
    profile = file.profiles[0] if profile == FULL else profile
    given = options.get("hf_config")
    is_set = any(one.startswith("hf_config=") and not isinstance(one, Varied) for one in settings)
    model = _real_model(file, profile, settings) if given or is_set else None
    if given and (
        config := config_for(model, given)
    ):  # Its path starts here, and not at the scenario's file.
        settings.append(f"hf_config={json.dumps(config, ensure_ascii=False)}")
    scenario = file.resolve(profile, settings, options.get("backend"))
    gather_inputs(scenario)  # It refuses files that cannot be read.
    reported = file.resolve()
    notes, stands_in = list(deviations(reported, scenario)), reported.model not in (None, scenario.model)
    if scenario.dry:
        check_dry_run(scenario)
        scenario, left_out = without_values(scenario)
        notes += left_out
    if build:
        build = exact_spec(build, Path.cwd(), cluster)
    elif scenario.build:
        build = exact_spec(scenario.build, file.folder, cluster)
    patches = [Path(path) for path in (*scenario.patches, *options.get("patches", ()))]
    for path in patches:
        Patch.read(path)
    update = {"build": build or None, "patches": [str(path.resolve()) for path in patches]}
    if scenario.tests_from:
        update["tests_from"] = exact_spec(scenario.tests_from, file.folder, cluster)
        if isinstance(parse_spec(str(update["tests_from"])), Current | Image):
            raise InputError("'tests_from' takes a release, a checkout's path or REPO@REV")
    if chosen := aiter or scenario.aiter:
        update["aiter"] = _exact_aiter(chosen, Path.cwd() if aiter else file.folder, cluster)
    return Plan(
        scenario.model_copy(update=update),
        profile,
        why,
        deviations=tuple(notes),
        stands_in=stands_in,
        configured_model=None if given and holds_several(given) else model,
    )
