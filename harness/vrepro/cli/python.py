"""`vrepro python`."""

from typing import Annotated

import typer

from vrepro.cli import options


def python(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARGUMENT]...", help="For Python: a file, -m MODULE or -c CODE."),
    ] = None,
    build: options.Build = None,
    describe: Annotated[
        str | None, typer.Option(metavar="GPU", help="Describe this GPU, such as MI355X.")
    ] = None,
    backend: options.Backend = None,
    patches: options.Patches = None,
    aiter: options.Aiter = None,
    aiter_repo: options.AiterRepo = None,
    settings: options.Settings = None,
) -> None:
    """Run a build's Python here, on the CPU, as a script step would.

    For writing probes. There is no Ray job and no result.
    """
    import os
    import signal
    import subprocess
    import sys
    from pathlib import Path

    from vrepro.builds import prepare_build
    from vrepro.builds.aiter import aiter_option
    from vrepro.builds.cache import Cache
    from vrepro.node.health.hardware import allocate_gpus
    from vrepro.node.server.launch import plan_launch, safe_path_option, shadows_in, verify_build
    from vrepro.process.scratch import scratch_folder
    from vrepro.scenario import parse_scenario

    settings = [*(settings or ()), *([f"describe={describe}"] if describe else [])]
    scenario = parse_scenario("{name: python, steps: [{idle: 0}]}").resolve(
        settings=settings, backend=backend
    )
    with (
        Cache(lambda detail: print(detail, file=sys.stderr)) as cache,
        scratch_folder() as scratch,
    ):
        prepared = prepare_build(
            build, patches or (), cache, aiter=aiter_option(aiter, aiter_repo), packages=scenario.packages
        )
        launch = plan_launch(scenario, prepared, allocate_gpus(scenario), cache, scratch)
        command = [str(prepared.python), *safe_path_option(verify_build(launch).python or "")]
        env = launch.env | {"PYTHONPATH": launch.env["PYTHONPATH"] + os.pathsep + str(Path.cwd())}
        if shadows_in(Path.cwd()):  # Its children start here too.
            env["PYTHONSAFEPATH"] = "1"
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for that Python
        exit_code = subprocess.run([*command, *(arguments or [])], env=env, check=False).returncode
    raise typer.Exit(exit_code if exit_code >= 0 else 128 - exit_code)
