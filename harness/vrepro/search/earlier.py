"""Results already in the store that a search can count in place of running again."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from vrepro import __version__
from vrepro.digests import digest
from vrepro.errors import InputError
from vrepro.paths import files_under
from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.scenario import dump_yaml
from vrepro.scenario.files import gather_inputs
from vrepro.scenario.secrets import split_secrets
from vrepro.store.folders import RESULT_FILE, SCENARIO_FILE, read_result


def _digest(profile: str, scenario_text: str, inputs: Iterable[tuple[str, Path]]) -> str:
    files = (part for name, path in sorted(inputs) for part in (name, path.read_bytes()))
    return digest([profile, scenario_text, *files])


def fingerprint(plan: Plan) -> str:
    """Equal for plans with the same resolved scenario, build, scripts, patches and data."""
    portable, inputs = gather_inputs(split_secrets(plan.scenario)[0])
    return _digest(plan.profile, dump_yaml(portable.to_document()), inputs.items())


def _stored_fingerprint(folder: Path, result: Result) -> str:
    inputs = ((file.relative_to(folder).as_posix(), file) for file in files_under(folder / "inputs"))
    return _digest(result.profile, (folder / SCENARIO_FILE).read_text(encoding="utf-8"), inputs)


def _names_its_code(result: Result) -> bool:
    """False for `current`, a checkout and a branch, whose code may have changed since."""
    spec, build = result.build.spec, result.build
    return spec[:1].isdigit() if not build.commit or "@" not in spec else spec.endswith(f"@{build.commit}")


class Earlier:
    def __init__(self, store: Path, scenario_name: str, counts: Callable[[Result], bool]) -> None:
        """`counts` is for what a plan does not say, such as the hardware."""
        self._by_fingerprint: dict[str, list[Result]] = defaultdict(list)
        self.builds: set[str] = set()
        """The specs that there are results for."""
        for file in sorted(store.glob(f"*-{scenario_name}-*/{RESULT_FILE}")):
            try:
                result = read_result(file.parent)
                key = _stored_fingerprint(file.parent, result)
            except (InputError, OSError, UnicodeDecodeError):
                continue  # a damaged result costs one more run
            is_sound = result.verdict != "untestable" and result.vrepro == __version__
            is_sound &= not any(step.metrics.get("stopped_early") for step in result.steps)
            if is_sound and _names_its_code(result) and counts(result):
                self._by_fingerprint[key].append(result)
                self.builds.add(result.build.spec)

    def matching(self, plan: Plan) -> list[Result]:
        return self._by_fingerprint.get(fingerprint(plan), []) if self._by_fingerprint else []
