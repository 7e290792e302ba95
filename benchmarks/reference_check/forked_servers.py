"""Many short-lived servers from one import of vLLM, each compared with a reference. For a build's Python."""

import contextlib
import inspect
import json
import multiprocessing
import os
import pkgutil
import re
import signal
import socket
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers.modeling_utils  # noqa: F401
import vllm.v1.engine.core
import vllm.v1.worker.gpu_worker  # noqa: F401
from vllm.entrypoints.cli import main as cli
from vllm.entrypoints.cli import serve as _  # noqa: F401

from vrepro_backends.miniature.__main__ import generate
from vrepro_backends.miniature.config import towers
from vrepro_backends.miniature.derive import derive
from vrepro_backends.reference.check import Report, Request, check
from vrepro_backends.reference.traffic import Client, RequestError

FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Mutation:
    function: str
    """As `module:Class.method`."""
    old: str
    new: str
    shows_in: str | None = None
    """The first part of the model whose output it changes. None for a fix."""

    def apply(self) -> None:
        function = inspect.unwrap(pkgutil.resolve_name(self.function))
        source = inspect.getsource(function)
        assert self.old in source, f"{self.function} no longer holds {self.old!r}"
        # Inside a class of the same name, so that `super()` and private names compile as before.
        owner = function.__qualname__.partition(".")[0]
        text = f"class {owner}:\n" + textwrap.indent(textwrap.dedent(source.replace(self.old, self.new)), " ")
        [body] = filter(inspect.iscode, compile(text, "mutation", "exec").co_consts)
        function.__code__ = next(
            code for code in filter(inspect.iscode, body.co_consts) if code.co_name == function.__name__
        )


@dataclass(frozen=True)
class WrongScale:
    """One matrix of the loaded model is 5% too large."""

    name: str
    """Of its scales. MXFP4's are powers of two, so there it names the module whose output is scaled."""
    shows_in: str

    def apply(self) -> None:
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        def load(loader: Any, model: Any, *args: Any, usual: Any = DefaultModelLoader.load_weights) -> None:
            usual(loader, model, *args)
            [part] = (
                one
                for name, one in (*model.named_parameters(), *model.named_modules())
                if re.search(self.name, name)
            )
            if router := getattr(part, "router", None):
                route = router._compute_routing
                router._compute_routing = lambda *args, **kwargs: _first_too_large(route(*args, **kwargs))
            elif hasattr(part, "register_forward_hook"):
                part.register_forward_hook(lambda module, args, output: _first_too_large(output))
            else:
                part.data.mul_(1.05)

        DefaultModelLoader.load_weights = load


def _first_too_large(results: tuple[Any, ...]) -> tuple[Any, ...]:
    return results[0] * 1.05, *results[1:]


@dataclass(frozen=True)
class Case:
    model: str
    """The folder of a real model's config, which is shrunk as for one of `real_ranks`."""
    flags: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    mutation: Mutation | WrongScale | None = None
    env: dict[str, str] = field(default_factory=dict)
    real_ranks: int = 8
    reference: str = "auto"


def _child(log: Path, work: Callable[[], object]) -> Any:
    def run() -> None:
        os.setpgid(0, 0)
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        work()

    process = FORK.Process(target=run)
    process.start()
    return process


def _generate(case: Case, configs: Path, model: Path) -> None:
    from vllm._aiter_ops import rocm_aiter_ops

    rocm_aiter_ops.refresh_env_variables()
    generate(
        configs / case.model,
        model,
        case.seed,
        [case.real_ranks, case.flags.get("tensor-parallel-size", 1)],
        {},
    )
    derive(model, case.flags.get("speculative-config"))


def _flags(case: Case, model: Path) -> dict[str, Any]:
    flags = {"max-model-len": 2048, "max-num-batched-tokens": 1024, "max-num-seqs": 8, **case.flags}
    has_towers = towers(json.loads((model / "config.json").read_text()))
    return flags | ({"language-model-only": True} if has_towers else {})


def _serve(case: Case, model: Path, port: int) -> None:
    from vllm._aiter_ops import rocm_aiter_ops

    rocm_aiter_ops.refresh_env_variables()
    if case.mutation:
        case.mutation.apply()
    sys.argv = ["vllm", "serve", str(model), "--host", "127.0.0.1", "--port", str(port)]
    for name, value in _flags(case, model).items():
        sys.argv += [f"--{name}"] if value is True else [f"--{name}", json.dumps(value).strip('"')]
    cli.main()


def _check(case: Case, port: int, file: Path) -> None:
    try:
        asked = Request(case.reference, _flags(case, file.with_name("model")), seed=case.seed)
        report = check(Client(f"http://127.0.0.1:{port}", ""), asked, lambda: None)
    except RequestError as error:
        report = Report(failure=f"a request failed: {error}", refusal=(error.status, str(error)))
    file.write_text(json.dumps(vars(report)))


def compare(configs: Path, case: Case, log: Path) -> Report:
    with tempfile.TemporaryDirectory() as name, socket.socket() as spare:
        folder, before = Path(name), dict(os.environ)
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
        spare.close()
        os.environ.update(VLLM_ROCM_USE_AITER="1", VLLM_RPC_BASE_PATH=name)
        log.write_text("")
        model = folder / "model"
        _child(log, lambda: _generate(case, configs, model)).join()
        os.environ.update(case.env)
        server = _child(log, lambda: _serve(case, model, port))
        try:
            while server.is_alive() and b"Application startup complete" not in log.read_bytes():
                time.sleep(0.2)
            if server.is_alive():
                _child(log, lambda: _check(case, port, folder / "report")).join()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.join()
            os.environ.clear()
            os.environ.update(before)
        if not (folder / "report").exists():
            return Report(untestable=f"no report; see {log}")
        return Report(**json.loads((folder / "report").read_text()))
