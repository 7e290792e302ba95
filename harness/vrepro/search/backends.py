"""The bundled backend replaces the code that most of vLLM's bugs live in, so searches also try `upstream`."""

from vrepro.cluster.cluster import Cluster
from vrepro.options import Options
from vrepro.runs import Plan, plan_run
from vrepro.runs.plan import pinned
from vrepro.scenario import ScenarioFile


def plan_with_fallback(file: ScenarioFile, cluster: Cluster, options: Options) -> tuple[Plan, Plan | None]:
    """The plan; and the same under `upstream`, if the scenario and not the user chose the bundled backend."""
    plan = pinned(plan_run(file, cluster, **options))
    is_named = options.get("backend") or any(
        one.startswith("backend=") for one in options.get("settings", ())
    )
    if plan.scenario.backend != "bundled" or is_named:
        return plan, None
    return plan, pinned(plan_run(file, cluster, **options | {"backend": "upstream"}))
