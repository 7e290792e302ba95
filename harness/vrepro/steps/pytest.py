"""The `pytest` step: the build's own tests, judged by the report that pytest writes as they run."""

import asyncio
import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from vrepro.diagnose import Cause, diagnose_bytes, make_cause
from vrepro.digests import digest
from vrepro.errors import UntestableError
from vrepro.records import TESTS_FILE, Record
from vrepro.steps.base import Action, ExportContext, ProgramExit, StepContext
from vrepro.steps.failures import FailedError, ending
from vrepro.syntax import shell
from vrepro.syntax.values import OneOrMore, Package, Section, Text
from vrepro_backends.emulation.config import VARIABLE as EMULATION

# vLLM's conftest.py imports tblib, and its CI uses these plugins. The versions are known to work together,
# which vLLM's own are not: under pytest 9.2.0, pytest-forked fails every test.
_TOOLS = (
    *("pytest==9.1.1", "pytest-reportlog==1.0.0", "pytest-asyncio==1.4.0", "pytest-timeout==2.3.1"),
    *("pytest-forked==1.6.0", "tblib==3.1.0"),
)
# Captured output would die with the process, and take the driver's report of a GPU fault along.
_OPTIONS: tuple[str, ...] = ("--verbose", "--capture=no", "--tb=native", "--color=no")
_OPTIONS += ("--continue-on-collection-errors", "-p", "vrepro_backends.collected_tests")
_PYTESTS_OWN_EXIT_CODES = range(6)
# An import that fails in a test file itself, as pytest prints it.
_OWN_IMPORT = re.compile(
    r"^tests/\S+: in <module>\n(?:    .*\n)+E +(?:ModuleNotFound|Import)Error", re.MULTILINE
)
_BROKEN_CONFTEST = re.compile(r"^E +((?:ModuleNotFound|Import|Syntax|Name)Error: .*)", re.MULTILINE)
_ENGINE_IS_GONE = re.compile(
    r"EngineDeadError|EngineGenerateError|Engine core initialization failed|Server exited"
)
_PYTESTS_ERROR = re.compile(r"^(?:ERROR: (?!usage)|E  +|.*pytest: error: )(.*)", re.MULTILINE)
_PATHS_HINT = "paths start at the top of the repository, as in tests/kernels/test_cache.py"


@dataclass
class Outcome:
    test: str
    outcome: Literal[
        "passed", "failed", "skipped", "untestable", "not_collected", "unfinished", "not_run"
    ] = "unfinished"
    seconds: float = 0.0
    message: str = ""
    traceback: str = ""
    stand_ins: Sequence[str] = ()
    """The kernels that vrepro's own code stood in for. The test says nothing about the real ones."""


class PytestMetrics(Record):
    source: str | None = None
    """Where the tests came from."""
    exit_code: int | None = None
    passed: int = 0
    failed: int = 0
    skipped: int = 0
    untestable: int = 0
    """They needed more than the described GPU has."""
    on_stand_ins: int = 0
    """Of those that passed: they called a stand-in, so they did not test the real kernel."""
    not_run: int = 0
    """Selected, but pytest ended before they did."""


class Pytest(Section, Action[PytestMetrics]):
    """pytest, run by the build's Python in a copy of the build's own source tree."""

    args: Annotated[list[Text], Field(min_length=1), OneOrMore]
    """For pytest. Paths start at the top of the repository."""
    packages: Annotated[list[Package], OneOrMore] = []
    """More packages that the tests import. They are installed without their dependencies."""

    metrics_type: ClassVar = PytestMetrics
    file_fields: ClassVar = ()
    sends_traffic: ClassVar = False
    uses_source_tree: ClassVar = True

    async def run(self, context: StepContext[PytestMetrics]) -> None:
        tree, report = context.scratch / f"source-{context.name}", context.scratch / f"{context.name}.jsonl"
        context.metrics.source = context.copy_sources(tree)
        # Both come last, so that they cannot shadow the build.
        path = os.pathsep.join([context.env["PYTHONPATH"], str(tree), *self._tools(context)])
        command = [context.python, "-m", "pytest", f"--report-log={report}", *_OPTIONS]
        if EMULATION in context.env:
            command += ["-p", "vrepro_backends.emulation.pytest_plugin"]
        command += self.args
        try:
            done = await context.run_program("pytest", command, context.env | {"PYTHONPATH": path}, tree)
        except FailedError as error:  # It ran out of time.
            tests = _keep(report, context)[0]
            raise FailedError(
                _in_running_test(tests, error.cause), *_causes(tests, None, context), *_left(tests)
            ) from None
        except asyncio.CancelledError:
            _keep(report, context)
            raise
        context.metrics.exit_code = done.code
        _judge(*_keep(report, context), done, context)

    def _tools(self, context: StepContext[PytestMetrics]) -> Iterator[str]:
        yield str(context.install(_TOOLS))
        if self.packages:
            yield str(context.install(self.packages, with_dependencies=False))

    def export(self, context: ExportContext) -> Iterator[str]:
        source = context.record.metrics.get("source", "the build")
        yield shell.comment(f"TESTS holds the sources of {source}, and PYTHON has pytest.")
        yield 'if [ ! -d "${TESTS:-}" ]; then echo "set TESTS to a checkout of vLLM"; exit 125; fi'
        yield "./python -m pytest --version || exit 125"
        # The checkout's own `vllm` folder must not stand in for the build, so the tests run in a copy.
        folder = f"source-{context.record.name}"
        yield f'mkdir {folder} && tar -C "$TESTS" --exclude=./vllm --exclude=./.git -c . | tar -C {folder} -x'
        arguments = " ".join(map(shell.quote, self.args))
        yield f"(cd {folder} && ../python -m pytest {arguments} -rp --color=no) | tee pytest.log"
        yield "grep -q '^PASSED ' pytest.log && ! grep -q '^!.*outcomes.Exit' pytest.log || exit 125"

    def without_values(self, name: str) -> None:
        return None


PytestArguments = Annotated[
    Pytest,
    BeforeValidator(
        lambda value: {"args": value} if isinstance(value, str | list) else value,
        json_schema_input_type=Pytest | list[str | float] | str,
    ),
]


def _described(longrepr: Any) -> tuple[str, str]:
    """The message and the traceback of a report. A skip's is a list, and a failed import's is text."""
    if not isinstance(longrepr, dict):
        text = str(longrepr[-1] if isinstance(longrepr, list) else longrepr or "")
        return text.strip().rpartition("\n")[2].removeprefix("E   "), text
    entries = longrepr["reprtraceback"]["reprentries"]
    traceback = "\n".join(line.rstrip("\n") for entry in entries for line in entry["data"]["lines"])
    return (longrepr.get("reprcrash") or {}).get("message", "").partition("\n")[0], traceback


def _add_emulation(test: Outcome, said: dict[str, Any]) -> None:
    """What `vrepro_backends.emulation.pytest_plugin` said about the test."""
    test.stand_ins = said.get("stand_ins", ())
    if reason := said.get("untestable"):
        test.outcome, test.message = "untestable", reason
    elif test.stand_ins and test.outcome == "passed":
        test.message = f"It tested vrepro's stand-ins for {', '.join(test.stand_ins)}, not the real kernels."


def _keep(report: Path, context: StepContext[PytestMetrics]) -> tuple[list[Outcome], bool]:
    """Stores each test's outcome. Also returns whether pytest got to its own end."""
    tests: dict[str, Outcome] = {}
    has_ended = False
    for line in report.read_bytes().splitlines() if report.exists() else ():
        entry = {}
        with contextlib.suppress(ValueError):  # A crash may cut the last line short.
            entry = json.loads(line)
        has_ended |= "exitstatus" in entry
        when, outcome = entry.get("when", "collect"), entry.get("outcome")
        if not outcome or (when == "collect" and outcome == "passed"):
            continue
        test = tests.setdefault(entry["nodeid"], Outcome(entry["nodeid"]))
        test.seconds = round(test.seconds + entry.get("duration", 0), 3)
        is_result = outcome in ("failed", "skipped") or (when, outcome) == ("call", "passed")
        if is_result and test.outcome not in ("failed", "untestable"):
            test.outcome = "not_collected" if (when, outcome) == ("collect", "failed") else outcome
            test.message, test.traceback = _described(entry.get("longrepr"))
            _add_emulation(test, dict(entry.get("user_properties") or ()))
    with contextlib.suppress(OSError, ValueError):  # pytest may have ended before it collected.
        selected = json.loads(report.with_suffix(".collected").read_bytes())
        tests |= {name: Outcome(name, "not_run") for name in selected if name not in tests}
    for test in tests.values():
        context.record(TESTS_FILE, {"step": context.name, **vars(test)})
    counts, metrics = Counter(test.outcome for test in tests.values()), context.metrics
    metrics.passed, metrics.failed, metrics.skipped = counts["passed"], counts["failed"], counts["skipped"]
    metrics.untestable = counts["untestable"]
    metrics.on_stand_ins = sum(test.outcome == "passed" and bool(test.stand_ins) for test in tests.values())
    metrics.not_run = counts["not_run"] + counts["unfinished"]
    return list(tests.values()), has_ended


def _in_test(test: Outcome, cause: Cause) -> Cause:
    # A signature leaves out numbers and paths, but those in a test's id tell one test from another.
    named = make_cause(cause.kind, f"{test.test}: {cause.title}")
    signature = digest([test.test, cause.signature])[:12]
    return replace(cause, title=named.title, signature=signature, test=test.test)


def _in_running_test(tests: list[Outcome], cause: Cause) -> Cause:
    running = [test for test in tests if test.outcome == "unfinished"]
    return _in_test(running[-1], cause) if running else cause


def _failed_import(message: str, traceback: str, context: StepContext[PytestMetrics]) -> Cause:
    if not context.has_own_tests and _OWN_IMPORT.search(traceback):
        why = "the tests are another build's, and do not fit this one"
        return make_cause("environment", f"{message}; {why}", excerpt=traceback)
    return context.blame(make_cause("python_exception", message, excerpt=traceback))


def _cause_of(test: Outcome, in_the_log: Cause | None, context: StepContext[PytestMetrics]) -> Cause:
    if test.outcome == "untestable":
        return make_cause("environment", test.message, excerpt=test.traceback)
    if test.outcome == "not_collected" and test.traceback.startswith("ImportError while importing"):
        return _failed_import(test.message, test.traceback, context)
    if _ENGINE_IS_GONE.search(test.message) and in_the_log:  # The test sees only that the engine is gone.
        return context.blame(in_the_log)
    cause = diagnose_bytes(test.traceback.encode(errors="replace"), failed=True).cause
    return context.blame(
        cause or make_cause("python_exception", test.message or "it failed", excerpt=test.traceback)
    )


def _causes(
    tests: list[Outcome], in_the_log: Cause | None, context: StepContext[PytestMetrics]
) -> list[Cause]:
    broken = (test for test in tests if test.outcome in ("failed", "untestable", "not_collected"))
    return [_in_test(test, _cause_of(test, in_the_log, context)) for test in broken]


def _left(tests: list[Outcome]) -> Iterator[Cause]:
    if left := [test.test for test in tests if test.outcome == "not_run"]:
        title = f"pytest stopped before {len(left)} of its tests, from {left[0]} on"
        yield make_cause("environment", f"{title}; drop -x, or deselect the test that stops it")


def _judge(
    tests: list[Outcome], has_ended: bool, done: ProgramExit, context: StepContext[PytestMetrics]
) -> None:
    causes, outcomes = _causes(tests, done.cause, context), {test.outcome for test in tests}
    has_crashed = done.code not in _PYTESTS_OWN_EXIT_CODES
    if has_crashed or (tests and not has_ended):
        title = f"pytest {ending(done.code)} {'after its tests' if has_ended else 'early'}"
        crash = (done.cause if has_crashed else None) or make_cause(
            "native_crash", title, excerpt=done.last_lines
        )
        causes.append(_in_running_test(tests, crash))
    elif causes and "unfinished" in outcomes:
        causes.append(_in_running_test(tests, make_cause("environment", "it made pytest stop")))
    elif not tests and (broken := _BROKEN_CONFTEST.search(done.last_lines)):
        causes.append(_failed_import(broken[1], done.last_lines, context))
    if causes:
        # A test that could not be tested must not hide one that failed.
        raise FailedError(*sorted([*causes, *_left(tests)], key=lambda cause: cause.kind == "environment"))
    if outcomes == {"skipped"}:
        raise UntestableError(f"every test was skipped: {tests[0].message}\n{done.last_lines}")
    if done.code != 0 or "passed" not in outcomes or outcomes & {"unfinished", "not_run"}:
        said = _PYTESTS_ERROR.findall(done.last_lines)
        why = said[-1] if said else f"it {ending(done.code)}"
        what = "did not finish its tests" if outcomes - {"not_run"} else "ran no test"
        raise UntestableError(f"pytest {what} ({why[:200]}); {_PATHS_HINT}\n{done.last_lines}")
