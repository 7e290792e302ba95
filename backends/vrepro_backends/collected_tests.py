"""A pytest plugin that lists the selected tests beside the report, which names only those that began."""

import json
from pathlib import Path
from typing import Any


def pytest_collection_finish(session: Any) -> None:
    names = [item.nodeid for item in session.items]
    Path(session.config.option.report_log).with_suffix(".collected").write_text(json.dumps(names))
