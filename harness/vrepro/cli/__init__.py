"""The `vrepro` command. Commands import what they need when they run, so that `--help` is quick."""

import gc
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from vrepro import __version__
from vrepro.cli.bisect import bisect
from vrepro.cli.cache import clean
from vrepro.cli.cluster import attach, doctor, jobs
from vrepro.cli.compare import compare
from vrepro.cli.explain import explain
from vrepro.cli.gate import gate
from vrepro.cli.history import baseline, history, prune, report
from vrepro.cli.import_paste import import_paste
from vrepro.cli.knobs import matrix, minimize
from vrepro.cli.locate import locate
from vrepro.cli.python import python
from vrepro.cli.results import export, show
from vrepro.cli.run import run
from vrepro.cli.scenarios import check, list_scenarios, schema
from vrepro.cli.serve import serve
from vrepro.cli.streams import Streams
from vrepro.cli.sweep import sweep
from vrepro.cli.triage import triage
from vrepro.errors import ExitCode, InputError, UntestableError

_GROUPS: dict[str, dict[str, Callable[..., None]]] = {
    "Gate a change": {"gate": gate, "serve": serve, "compare": compare},
    "Triage a report": {
        "triage": triage,
        "explain": explain,
        "import": import_paste,
        "bisect": bisect,
        "matrix": matrix,
        "minimize": minimize,
        "locate": locate,
        "export": export,
    },
    "Run the nightly on a cluster": {
        "sweep": sweep,
        "report": report,
        "baseline": baseline,
        "doctor": doctor,
        "jobs": jobs,
        "attach": attach,
        "prune": prune,
    },
    "Scenarios and their runs": {
        "run": run,
        "list": list_scenarios,
        "check": check,
        "show": show,
        "history": history,
        "python": python,
        "schema": schema,
        "clean": clean,
    },
}


class _Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """By job, and with each first sentence whole. Typer groups them only when it loads rich."""
        width = max(map(len, self.commands))
        for title, names in _GROUPS.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)


class _Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        """Typer prints an argument's Python type, and has no switch for that."""
        return re.sub(r"<(str|list\[str\])>", lambda found: " " * len(found[0]), super().get_help(ctx))


app = typer.Typer(
    cls=_Group,
    help="Reproduce vLLM regressions on AMD GPUs.\n\nA scenario is a YAML file that says what to serve, "
    "what to send and what must hold. Without an AMD GPU, vrepro describes one to vLLM, whose ROCm code then "
    "runs on the CPU.",
    epilog="Exit codes: 0 passed, 1 failed, 125 could not be tested, 2 bad input, 130 interrupted.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_PASSES_OPTIONS_ON = {"allow_interspersed_args": False, "ignore_unknown_options": True}
for group in _GROUPS.values():
    for name, command in group.items():
        settings = _PASSES_OPTIONS_ON if command is python else None
        app.command(name, cls=_Command, context_settings=settings)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vrepro {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print vrepro's version."
    ),
) -> None:
    pass


def _decline(error: Exception, code: ExitCode) -> None:
    from vrepro.redaction import redact
    from vrepro.text import printable

    message = "\n".join(map(printable, redact(str(error)).splitlines()))
    print(f"vrepro: {message}", file=sys.stderr)
    if "--json" in sys.argv:
        import json

        print(json.dumps({"error": message}))
    sys.exit(code)


def _run(streams: Streams) -> None:
    try:
        app()
    except SystemExit as ending:
        if not (error := streams.output_error()):
            raise
        message = f"cannot write standard output: {error.strerror}; free some space, or send it elsewhere"
        print(f"vrepro: {message}", file=sys.stderr)
        sys.exit(ending.code or ExitCode.UNTESTABLE)


def main() -> None:
    # Both shorten the start: imports make little garbage, and httpx would load a command line of its own.
    gc.set_threshold(50_000)
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    streams = Streams()
    try:
        _run(streams)
    except InputError as error:
        _decline(error, ExitCode.BAD_INPUT)
    except UntestableError as error:
        _decline(error, ExitCode.UNTESTABLE)
    except Exception:
        import traceback

        # A bug of ours. Python would exit 1, which `git bisect run` takes for a bad commit.
        traceback.print_exc()
        sys.exit(ExitCode.UNTESTABLE)
