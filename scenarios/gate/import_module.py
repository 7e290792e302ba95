"""Imports one module of vLLM, for a gate in which no server did."""

import sys
from importlib import import_module
from pathlib import Path

import vllm.engine.arg_utils  # As in a server, since some modules import each other in a circle.

[file] = sys.argv[1:]
if (Path(vllm.__file__).parents[1] / file).exists():  # The base lacks a file that the diff adds.
    import_module(file.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
