"""Stands in for the runner, where a test is about choosing runs and reading their results."""

import json
from pathlib import Path

from vrepro import __version__
from vrepro.cluster.cluster import Cluster
from vrepro.diagnose import make_cause
from vrepro.judge.verdict import judge
from vrepro.records import BuildRecord, Evidence, Failure, Hardware, Result
from vrepro.runs.identity import run_identity
from vrepro.scenario.identity import content_of
from vrepro.store.folders import RunFolder


class Bench:
    """`behaviour(plan, cancel)` gives None, a title, or fields of a result; `files` holds records by file.

    With the field `judged`, the scenario's expectations are checked.
    """

    def __init__(self, store):
        self.store, self.cluster, self.plans = store, Cluster(), []
        self.behaviour = lambda plan, cancel: None

    def run(self, plan, progress, cancel):
        self.plans.append(plan)
        folder, fields = (
            RunFolder(self.store, plan.scenario, plan.profile),
            self.behaviour(plan, cancel) or {},
        )
        if isinstance(fields, str):
            kind = "environment" if fields.startswith("cannot") else "python_exception"
            fields = {"failure": Failure.of(make_cause(kind, fields, excerpt=fields), "probe")}
        fields = {"hardware": Hardware(device="cpu"), **fields}
        for name, records in fields.pop("files", {}).items():
            (folder.path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        failure, spec = fields.get("failure"), plan.scenario.build or "default"
        patches = [Path(patch).name for patch in plan.scenario.patches]
        build = BuildRecord(spec=spec, id=spec, commit=spec.partition("@")[2] or None, patches=patches)
        verdict = "pass" if not failure else "untestable" if failure.kind == "environment" else "fail"
        fields = {"build": build, "seconds": 1, "verdict": verdict} | fields
        if fields.pop("judged", False):
            fields |= vars(judge(plan.scenario, Evidence(**fields)))
        result = Result(
            **fields,
            id=folder.id,
            scenario=plan.scenario.name,
            profile=plan.profile,
            backend=plan.scenario.backend,
            started=folder.started,
            vrepro=__version__,
            content=content_of(plan.scenario),
            identity=run_identity(plan),
            night=plan.night,
        )
        (folder.path / "result.json").write_text(result.model_dump_json())
        return result
