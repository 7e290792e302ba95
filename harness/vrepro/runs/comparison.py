"""Plans the two runs of a before/after comparison."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from vrepro.builds import parse_spec
from vrepro.cluster.cluster import Cluster
from vrepro.errors import InputError
from vrepro.options import Options
from vrepro.redaction import redact
from vrepro.runs.plan import Plan, plan_run
from vrepro.scenario import ScenarioFile
from vrepro.scenario.schema import KnownBuild


@dataclass(frozen=True)
class Side:
    plan: Plan
    command: str
    """Runs this side alone."""


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def plan_comparison(
    name: str, file: ScenarioFile, cluster: Cluster, before: str | None, after: str | None, options: Options
) -> tuple[Side, Side]:
    """A side that the user leaves out comes from `history`; with patches, `after` is `before` plus them."""
    patches, backend = list(map(Path, options.get("patches", ()))), options.get("backend")
    base = plan_run(file, cluster, **options | {"patches": ()})
    history = base.scenario.history
    if not patches and not ((before or history.bad) and (after or history.good)):
        raise InputError(
            f"{base.scenario.name} has no 'history' to compare; give --before and --after, or --patch"
        )

    def choose(given: str | None, known: KnownBuild | None) -> tuple[str | None, str | None, list[Path]]:
        known_backend = backend or (known.backend if known else None)
        if given or not known:
            return given, known_backend, []
        return str(parse_spec(known.build, file.folder)), known_backend, list(map(Path, known.patches))

    def side(build: str | None, backend: str | None, patches: list[Path]) -> Side:
        chosen: Options = {"profile": base.profile, "backend": backend, "build": build, "patches": patches}
        plan = plan_run(file, cluster, **options | chosen)
        words = ["vrepro", "run", name, "--profile", plan.profile, "--backend", plan.scenario.backend]
        words += ["--build", build] if build else []
        words += [word for path in patches for word in ("--patch", _shown(path))]
        words += [word for setting in options.get("settings", ()) for word in ("--set", setting)]
        for key in ("aiter", "aiter_repo", "hf_config"):
            words += [f"--{key.replace('_', '-')}", str(options.get(key))] if options.get(key) else []
        return Side(replace(plan, why_this_profile=base.why_this_profile), shlex.join(map(redact, words)))

    old = choose(before, history.bad)
    new = old if patches and not after else choose(after, history.good or history.bad)
    return side(*old), side(new[0], new[1], [*new[2], *patches])
