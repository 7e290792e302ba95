"""The node's side of `steps.base.StepContext`."""

import asyncio
import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from vrepro.builds.environments import reference_python
from vrepro.builds.patches import Patch, apply_patches
from vrepro.builds.resolver import added_packages
from vrepro.builds.sources import copy_sources
from vrepro.diagnose import Cause, make_cause
from vrepro.node.job.channel import Channel
from vrepro.node.server.launch import Launch, inherited_env, safe_path_option, shadows_in
from vrepro.node.server.log import Log
from vrepro.node.server.stacks import take_stack
from vrepro.node.server.stalls import waiting_place
from vrepro.process.tree import ProcessTree
from vrepro.scenario import Scenario
from vrepro.steps.base import ProgramExit, ServerHandle
from vrepro.steps.failures import FailedError
from vrepro.steps.flips import Answers


class NodeStepContext:
    def __init__(
        self,
        name: str,
        scenario: Scenario,
        launch: Launch,
        channel: Channel,
        server: ServerHandle | None,
        baseline: Answers,
        python_version: str,
    ) -> None:
        action = scenario.named_steps[name].action
        self.name, self.baseline, self.record = name, baseline, channel.record
        self.metrics: Any = action.metrics_type()
        self.python, self.scratch, self.is_dry = str(launch.build.python), launch.scratch, bool(scenario.dry)
        self.host_env, self.env = inherited_env(), dict(launch.env)
        if launch.emulation and self.is_dry:  # Only the server is dry: other programs compute real values.
            self.env |= dataclasses.replace(launch.emulation, mode="cpu", compile=False).as_env()
        if server:
            self.env |= {"VREPRO_SERVER_URL": server.url, "VREPRO_MODEL": server.model_name}
        self.has_own_tests = not scenario.tests_from
        self.cache, self.python_version = launch.cache, python_version
        self._scenario, self._launch, self._channel, self._server = scenario, launch, channel, server
        # A client that runs over has a slow server, which the run's own limit reports.
        self._timeout = None if action.sends_traffic else scenario.timeouts.step

    @property
    def server(self) -> ServerHandle:
        assert self._server
        return self._server

    def reference_python(self) -> str:
        return str(reference_python(self._launch.build, self.cache))

    def install(self, packages: Sequence[str], *, with_dependencies: bool = True) -> Path:
        build, identity = self._launch.build, self._launch.modules.identity
        return added_packages(
            packages, identity, build.tested, self.cache, with_dependencies=with_dependencies
        )

    def blame(self, cause: Cause) -> Cause:
        return self._launch.modules.judge(cause)

    def copy_sources(self, folder: Path) -> str:
        scenario, build = self._scenario, self._launch.build
        source = copy_sources(scenario.tests_from, build, self.cache, folder)
        if not scenario.tests_from:  # A pull request's diff brings its own tests.
            patches = [Patch.read(Path(path)) for path in scenario.patches]
            apply_patches(folder, patches, build.spec, self.cache, only=["tests/*"])
        return source

    async def run_program(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        poll: Callable = lambda: None,
    ) -> ProgramExit:
        if command[0] == self.python:
            command = [self.python, *safe_path_option(self.python_version), *command[1:]]
            cwd = self._without_shadows(cwd)
        log = Log(f"step-{self.name}.log", self._channel)
        with contextlib.closing(log), self._launch.start(command, log.feed, env, cwd) as tree:
            try:
                code = await asyncio.wait_for(exit_code_of(tree, poll), self._timeout)
            except TimeoutError:
                raise self._timed_out(name, tree.main_pid) from None
        return ProgramExit(code, log.last_lines, log.diagnosis(failed=True).cause if code else None)

    def _without_shadows(self, folder: Path) -> Path:
        """The folder; or links to its files, if a child's `python -m` would find another vLLM there."""
        if not (shadows := shadows_in(folder)):
            return folder
        links = Path(tempfile.mkdtemp(dir=self.scratch))
        for entry in set(folder.iterdir()) - set(shadows):
            (links / entry.name).symlink_to(entry)
        return links

    def _timed_out(self, name: str, pid: int) -> FailedError:
        place, text = "an unknown place", ""
        with contextlib.suppress(psutil.NoSuchProcess):
            stack = take_stack(psutil.Process(pid), name)
            place, text = waiting_place(stack.frames), stack.text
            self._channel.write("stacks.txt", text)
        return FailedError(make_cause("stall", f"{name} ran out of time in {place}", excerpt=text[:3000]))


async def exit_code_of(tree: ProcessTree, poll: Callable = lambda: None) -> int:
    while (exit_code := tree.wait()) is None:
        await asyncio.sleep(0.05)
        poll()
    return exit_code
