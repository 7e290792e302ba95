"""The bundled backend replaces the code that most of vLLM's bugs live in, so searches also try `upstream`."""

from collections.abc import Sequence

from vrepro.runs import Plan


def also_tries_upstream(plan: Plan, backend: str | None, settings: Sequence[str]) -> bool:
    """True if the scenario chose the bundled backend, and the user named no backend."""
    is_named = bool(backend) or any(setting.startswith("backend=") for setting in settings)
    return plan.scenario.backend == "bundled" and not is_named
