"""Results already in the store that a search can count in place of running again."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from vrepro.builds.spec import Checkout, parse_spec
from vrepro.builds.trees import is_python_side
from vrepro.digests import digest, digest_files
from vrepro.errors import InputError
from vrepro.paths import files_under
from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.runs.provenance import still_counts
from vrepro.scenario import dump_yaml
from vrepro.scenario.files import gather_inputs
from vrepro.scenario.secrets import split_secrets
from vrepro.store.folders import RESULT_FILE, SCENARIO_FILE, profile_line, read_result


def _digest(profile: str, scenario_text: str, inputs: Iterable[tuple[str, Path]]) -> str:
    files = (part for name, path in sorted(inputs) for part in (name, path.read_bytes()))
    return digest([profile, scenario_text, *files])


def _checkout_digest(plan: Plan) -> str:
    """Of the build's code as it stands, if that is a checkout on this machine."""
    if not (plan.scenario.build and isinstance(spec := parse_spec(plan.scenario.build), Checkout)):
        return ""
    files = files_under(spec.path / "vllm")
    return digest_files(spec.path, (one for one in files if is_python_side(str(one.relative_to(spec.path)))))


def fingerprint(plan: Plan) -> str:
    """Equal for plans with the same resolved scenario, build, scripts, patches and data."""
    portable, inputs = gather_inputs(split_secrets(plan.scenario)[0])
    return _digest(plan.profile, dump_yaml(portable.to_document()) + _checkout_digest(plan), inputs.items())


def _stored_fingerprint(folder: Path, result: Result) -> str:
    inputs = ((file.relative_to(folder).as_posix(), file) for file in files_under(folder / "inputs"))
    text = (folder / SCENARIO_FILE).read_text(encoding="utf-8").removesuffix(profile_line(result.profile))
    return _digest(result.profile, text, inputs)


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
            is_sound = result.verdict != "untestable" and still_counts(result)
            is_sound &= not any(step.metrics.get("stopped_early") for step in result.steps)
            if is_sound and _names_its_code(result) and counts(result):
                self._by_fingerprint[key].append(result)
                self.builds.add(result.build.spec)

    def matching(self, plan: Plan) -> list[Result]:
        return self._by_fingerprint.get(fingerprint(plan), []) if self._by_fingerprint else []
