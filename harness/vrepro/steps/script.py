"""The `script` step: a Python file under the build's Python, judged by its exit code."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar

from vrepro.diagnose import Kind, make_cause
from vrepro.diagnose.tracebacks import Frame
from vrepro.errors import EmulationError, ExitCode, UntestableError
from vrepro.records import Record
from vrepro.steps.base import Action, ExportContext, StepContext
from vrepro.steps.failures import FailedError, ending
from vrepro.syntax import shell
from vrepro.syntax.values import OneOrMore, Section, Text, Word


class ScriptMetrics(Record):
    exit_code: int | None = None


class Script(Section, Action[ScriptMetrics]):
    """A Python file run by the build's Python: exit 0 passes, 125 is untestable, all else fails."""

    path: Word
    args: list[Text] = []
    files: Annotated[list[Word], OneOrMore] = []
    """Files, folders or patterns below the script's folder that it reads without spelling their names."""
    server: bool = False
    """Start the server first. Its address is in `VREPRO_SERVER_URL`."""

    metrics_type: ClassVar = ScriptMetrics
    file_fields: ClassVar = ("path",)
    sends_traffic: ClassVar = False

    @property
    def needs_server(self) -> bool:
        return self.server

    async def run(self, context: StepContext[ScriptMetrics]) -> None:
        name, folder = Path(self.path).name, Path(self.path).parent
        # The script's folder comes last, so that it cannot shadow the build.
        env = context.env | {"PYTHONPATH": f"{context.env['PYTHONPATH']}{os.pathsep}{folder}"}
        command = [context.python, "-m", "vrepro_backends.script", self.path, *self.args]
        done = await context.run_program(name, command, env, folder)
        context.metrics.exit_code = done.code
        if done.code == 0:
            return
        output = done.last_lines
        last_line = next((line for line in reversed(output.splitlines()) if line.strip()), "").strip()
        if done.code == ExitCode.UNTESTABLE:
            raise UntestableError(
                f"{name} could not test this build: {last_line or 'it gave no reason'}\n{output}"
            )
        if self.server and context.is_dry:
            raise EmulationError(f"{name} failed against a dry server, whose answers are not real\n{output}")
        title = f"{name} {ending(done.code)}" + (f": {last_line}" if last_line and done.code > 0 else "")
        kind: Kind = "native_crash" if done.code < 0 else "python_exception"
        cause = done.cause or make_cause(kind, title, excerpt=output)
        if done.code > 1:  # With no traceback, the exit code alone may tell two checks apart.
            cause = replace(cause, frames=(*cause.frames, Frame("", "", ending(done.code))))
        raise FailedError(cause)

    def export(self, context: ExportContext) -> Iterator[str]:
        server = 'VREPRO_SERVER_URL="$URL" VREPRO_MODEL="${MODEL:-}" ' if context.served_model else ""
        yield f"{server}./python {' '.join(map(shell.quote, [self.path, *self.args]))}"

    def without_values(self, name: str) -> None:
        return None
