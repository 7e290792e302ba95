"""Results already in the store that a search can count in place of running again."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from vrepro.errors import InputError
from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.runs.identity import is_resolved, run_identity
from vrepro.store.folders import RESULT_FILE, read_result


class Earlier:
    def __init__(self, store: Path, scenario_name: str, counts: Callable[[Result], bool]) -> None:
        """`counts` is for what a plan does not say, such as the hardware."""
        self._by_identity: dict[str, list[Result]] = defaultdict(list)
        self.builds: set[str] = set()
        """The specs that there are results for."""
        for file in sorted(store.glob(f"*-{scenario_name}-*/{RESULT_FILE}")):
            with contextlib.suppress(InputError):  # A damaged result costs one more run.
                result = read_result(file.parent)
                is_whole = not any(step.metrics.get("stopped_early") for step in result.steps)
                if result.identity and result.verdict != "untestable" and is_whole and counts(result):
                    self._by_identity[result.identity].append(result)
                    self.builds.add(result.build.spec)

    def matching(self, plan: Plan) -> list[Result]:
        return self._by_identity[run_identity(plan)] if self.builds and is_resolved(plan) else []
