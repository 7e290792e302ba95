"""The `script` step: a Python file under the build's Python, judged by its exit code."""

import asyncio
import contextlib
import os
from pathlib import Path

import psutil

from vrepro.diagnose import make_cause
from vrepro.errors import EmulationError, ExitCode, UntestableError
from vrepro.node.failures import FailedError, ending
from vrepro.node.stacks import take_stack
from vrepro.node.stalls import waiting_place
from vrepro.node.steps.context import StepContext, exit_code_of
from vrepro.scenario.steps import Script


def _environment(script: Path, context: StepContext) -> dict[str, str]:
    env = dict(context.launch.env)
    env.pop("VREPRO_DRY", None)  # only the server is dry; a script computes real values
    env["PYTHONPATH"] += os.pathsep + str(script.parent)  # last, so that it cannot shadow the build
    if context.server:
        env |= {"VREPRO_SERVER_URL": context.server.url, "VREPRO_MODEL": context.server.model_name}
    return env


def _timed_out(pid: int, script: Path, context: StepContext) -> FailedError:
    place, text = "an unknown place", ""
    with contextlib.suppress(psutil.NoSuchProcess):
        stack = take_stack(psutil.Process(pid), script.name)
        place, text = waiting_place(stack.frames), stack.text
        context.channel.write("stacks.txt", text)
    return FailedError(make_cause("stall", f"{script.name} ran out of time in {place}", excerpt=text[:3000]))


async def run_script(step: Script, context: StepContext) -> None:
    script = Path(step.path)
    command = [str(context.launch.build.python), step.path, *step.args]
    tree, log = context.start(command, _environment(script, context), script.parent)
    with contextlib.closing(log), tree:
        try:
            exit_code = await asyncio.wait_for(exit_code_of(tree), context.timeout)
        except TimeoutError:
            raise _timed_out(tree.main_pid, script, context) from None
    context.metrics["exit_code"] = exit_code
    if exit_code == 0:
        return
    last_line = next((line for line in reversed(log.last_lines.splitlines()) if line.strip()), "").strip()
    if exit_code == ExitCode.UNTESTABLE:
        raise UntestableError(
            f"{script.name} could not test this build: {last_line or 'it gave no reason'}\n{log.last_lines}"
        )
    if step.server and "VREPRO_DRY" in context.launch.env:
        raise EmulationError(
            f"{script.name} failed against a dry server, whose answers are not real\n{log.last_lines}"
        )
    title = f"{script.name} {ending(exit_code)}" + (f": {last_line}" if last_line and exit_code > 0 else "")
    fallback = make_cause(
        "native_crash" if exit_code < 0 else "python_exception", title, excerpt=log.last_lines
    )
    raise FailedError(log.diagnosis(failed=True).cause or fallback)
