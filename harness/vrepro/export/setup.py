"""The part of an exported script that sets its folder up: wrappers for the build, and carried files."""

import inspect
from collections.abc import Iterator
from pathlib import Path

from vrepro.export import client
from vrepro.paths import BACKENDS_PACKAGE, files_under
from vrepro.records import Result
from vrepro.scenario import Scenario
from vrepro.scenario.files import miniature_folder
from vrepro.scenario.miniature import derivation_options, generator_options
from vrepro.scenario.schema import AUTO
from vrepro.steps import traffic
from vrepro.syntax import shell

_LARGEST_SHOWN_FILE = 100_000


def uses_our_backends(result: Result) -> bool:
    return result.backend == "bundled" or result.hardware.gpu == "described"


def _settings(result: Result, scenario: Scenario) -> Iterator[str]:
    """What vrepro itself set for the run, as lines of a script whose $HERE is the script's folder."""
    yield "export VLLM_NO_USAGE_STATS=1 PYTHONFAULTHANDLER=1"
    yield 'export no_proxy="${no_proxy:-${NO_PROXY:-}},127.0.0.1,localhost"'
    yield 'export TMPDIR="$HERE" VLLM_RPC_BASE_PATH="$HERE"'
    if scenario.jit_cache == "cold":
        yield 'export VLLM_CACHE_ROOT="$HERE/jit/vllm" TRITON_CACHE_DIR="$HERE/jit/triton"'
    path = []
    if (aiter := result.build.aiter_tree) and not (result.emulation and result.emulation.aiter_tables):
        yield f"AITER=${{AITER:-{shell.quote(aiter)}}}  # AITER's checkout"
        path.append("$AITER")
        yield 'export AITER_JIT_DIR="$HERE/jit/aiter"'
    if emulation := result.emulation:
        if emulation.op_sources:
            yield "# In the next line, op_sources is the folder that holds vLLM's `csrc`."
        yield from (f"export {name}={shell.quote(value)}" for name, value in emulation.as_env().items())
        if not result.servers or result.is_dry:
            yield "export VLLM_HOST_IP=127.0.0.1"
        elif scenario.transfer and scenario.transfer.connector == "nixl":
            path.append("$HERE/vrepro_backends/emulation/transfer/site")
        path.append("$HERE/vrepro_backends/emulation/site")
    if result.backend == "bundled":
        path.append("$HERE/vrepro_backends/bundled/site")
    if tree := result.build.tree:
        yield f"TREE=${{TREE:-{shell.quote(tree)}}}  # the folder that holds `vllm`"
        path.append("$TREE")
    if added := result.build.added:
        yield f"PACKAGES=${{PACKAGES:-{shell.quote(':'.join(added))}}}  # folders with the added packages"
        path.append("$PACKAGES")
    if uses_our_backends(result):
        yield f"export VREPRO_BACKEND={shell.quote(result.backend)}"
        path.append("$HERE")
    if "VLLM_PLUGINS" in result.env:  # The run's list also has ours, which vLLM would otherwise skip.
        yield f"export VLLM_PLUGINS={shell.quote(result.env['VLLM_PLUGINS'])}"
    if path:
        yield f'export PYTHONPATH="{":".join(path)}${{PYTHONPATH:+:$PYTHONPATH}}"'


def wrappers(result: Result, scenario: Scenario) -> Iterator[str]:
    """Defines $PYTHON, and writes `./python` and `./vllm`, which run it as vrepro did."""
    python = result.build.interpreter if result.build.tree and not result.build.image_digest else None
    yield f"PYTHON=${{PYTHON:-{shell.quote(python or 'python3')}}}  # one that has vLLM's dependencies"
    lines = ["#!/usr/bin/env bash", 'HERE=$(cd "$(dirname "$0")" && pwd)', *_settings(result, scenario)]
    yield shell.write_file("python", "\n".join(lines))
    yield """printf 'exec %q "$@"\\n' "$PYTHON" >>python"""
    yield shell.write_file("vllm", '#!/bin/sh\nexec ./python -m vllm.entrypoints.cli.main "$@"')
    yield "chmod +x python vllm"


def _generate(scenario: Scenario, inputs: dict[str, Path]) -> Iterator[str]:
    source = scenario.hf_config or ""
    if source in inputs:
        yield f"mkdir source && cp {shell.quote(source)} source/config.json"
    elif f"{source}/config.json" in inputs:
        yield f"cp -r {shell.quote(source)} source"
    else:
        download = (
            "import sys, huggingface_hub as hub; hub.snapshot_download(sys.argv[1], local_dir='source', "
        )
        download += "allow_patterns='*config.json')"
        yield f'"$PYTHON" -c {shell.quote(download)} {shell.quote(source)}'
    options = " ".join(map(shell.quote, generator_options(scenario)))
    yield f'"$PYTHON" -m vrepro_backends.miniature source {AUTO} {options}'
    options = " ".join(map(shell.quote, [AUTO, *derivation_options(scenario)]))
    yield f'PYTHONPATH="$PWD" ./python -m vrepro_backends.miniature.derive {options}'


def carried_files(result: Result, scenario: Scenario, inputs: dict[str, Path]) -> Iterator[str]:
    packed: dict[str, Path] = {}
    is_generated = scenario.model == AUTO and not scenario.dry
    has_reference = any(step.logprobs and step.logprobs.reference for step in scenario.steps)
    if uses_our_backends(result) or miniature_folder(scenario.model) or is_generated or has_reference:
        packed |= {
            str(file.relative_to(BACKENDS_PACKAGE.parent)): file for file in files_under(BACKENDS_PACKAGE)
        }
    if miniature := miniature_folder(scenario.model):
        packed |= {f"{scenario.model}/{file.relative_to(miniature)}": file for file in files_under(miniature)}
    for name, file in inputs.items():
        data = file.read_bytes()
        if len(data) < _LARGEST_SHOWN_FILE and data.isascii() and b"\0" not in data:
            yield shell.write_file(name, data.decode())
        else:
            packed[name] = file
    if scenario.needs_server:
        yield shell.write_file("traffic.py", inspect.getsource(traffic))
        yield shell.write_file("client.py", inspect.getsource(client).replace(traffic.__name__, "traffic"))
    if packed:
        yield "# What the run had besides vLLM: its model, data, described GPU or bundled backend."
        yield shell.unpack_files(packed)
    if is_generated:
        yield from _generate(scenario, inputs)
    if miniature and not any(miniature.glob("*.safetensors")):
        model = shell.quote(scenario.model or "")
        yield f'mv {model} source && "$PYTHON" -m vrepro_backends.miniature source {model}'
