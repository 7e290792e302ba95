import pytest

from vrepro import __version__
from vrepro.diagnose import make_cause
from vrepro.records import BuildRecord, Failure, Metrics, Result
from vrepro.store.folders import RunFolder


class Bench:
    """Stands in for the runner: `behaviour(plan, cancel)` gives None, a title, or fields of a result."""

    def __init__(self, store):
        self.store = store
        self.plans = []
        self.behaviour = lambda plan, cancel: None

    def run(self, plan, progress, cancel):
        self.plans.append(plan)
        folder, fields = RunFolder(self.store, plan.scenario), self.behaviour(plan, cancel) or {}
        if isinstance(fields, str):
            kind = "environment" if fields.startswith("cannot") else "python_exception"
            fields = {"failure": Failure.of(make_cause(kind, fields), "probe")}
        failure, spec = fields.get("failure"), plan.scenario.build
        result = Result(
            **{"metrics": Metrics()} | fields,
            verdict="pass" if not failure else "untestable" if failure.kind == "environment" else "fail",
            build=BuildRecord(spec=spec, commit=spec.partition("@")[2] or None),
            id=folder.id,
            scenario=plan.scenario.name,
            profile=plan.profile,
            backend="upstream",
            started=folder.started,
            seconds=1,
            vrepro=__version__,
        )
        (folder.path / "result.json").write_text(result.model_dump_json())
        return result


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "results")
