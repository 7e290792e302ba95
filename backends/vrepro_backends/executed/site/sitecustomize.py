"""Python runs only the first `sitecustomize` on its path, so this one also runs the next."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

from vrepro_backends import executed
from vrepro_backends.executed.lines import record_lines

_others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
if (_next := PathFinder.find_spec("sitecustomize", _others)) and _next.loader:
    _next.loader.exec_module(module_from_spec(_next))

if _record := os.environ.get("VREPRO_EXECUTED_LINES"):
    record_lines(_record, os.environ["VREPRO_TRACED_PACKAGE"], os.environ["VREPRO_COVERAGE"])
elif _record := os.environ.get("VREPRO_EXECUTED"):
    if (_package := os.environ.get("VREPRO_TRACED_PACKAGE")) and sys.version_info >= (3, 11):
        executed.record_functions(_record, _package)
    else:
        executed.record_files(_record)
