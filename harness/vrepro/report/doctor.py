"""The file that `vrepro doctor --full` writes, to be attached to a report."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from vrepro import __version__
from vrepro.node.health.doctor import NodeReport
from vrepro.redaction import redact
from vrepro.runs.full_doctor import StageReport
from vrepro.scenario.secrets import secret_values


def _redacted(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, secrets) for item in value]
    return redact(value, secrets) if isinstance(value, str) else value


def report_text(nodes: Sequence[NodeReport], stages: Mapping[str, Sequence[StageReport]]) -> str:
    described = [
        node.model_dump(mode="json") | {"stages": [one.model_dump(mode="json") for one in stages[node.node]]}
        for node in nodes
    ]
    document = {"format": 1, "vrepro": __version__, "nodes": described}
    return json.dumps(_redacted(document, secret_values(dict(os.environ))), indent=1) + "\n"
