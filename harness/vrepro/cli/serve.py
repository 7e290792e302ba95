"""`vrepro serve`."""

import sys
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from vrepro.cli import options
from vrepro.errors import ExitCode, InputError
from vrepro.options import Options

if TYPE_CHECKING:
    from vrepro.node.server.server import Server


def _print_address(server: "Server") -> None:
    import json
    import shlex

    body = json.dumps({"model": server.model_name, "prompt": "Hello", "max_tokens": 4})
    request = ["curl", f"{server.url}/v1/completions", "-H", "Content-Type: application/json", "-d", body]
    print(server.url, flush=True)
    print(f"vrepro: serving until Ctrl-C. Try:\n{shlex.join(request)}", file=sys.stderr, flush=True)


@options.with_run_options(address=None, results=None)
def serve(
    scenario: options.ScenarioArgument,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="On loopback. By default, a free one.")
    ] = None,
    **shared: Unpack[Options],
) -> None:
    """Keep a scenario's server in the foreground, and print its address.

    It runs on this machine, and sends no request. breakpoint() in any of its processes gives a prompt here.
    """
    from vrepro.api.common import announce, file_of, say
    from vrepro.cluster.cluster import Cluster
    from vrepro.node import foreground
    from vrepro.runs import plan_run

    if port:
        shared["settings"] = [*shared.get("settings", ()), f"flags.port={port}"]
    cluster = Cluster()  # It only tells what this machine has, and starts no Ray.
    plan = plan_run(file_of(scenario, shared.get("build")), cluster, **shared)
    name = plan.scenario.name
    if not plan.scenario.model:
        raise InputError(f"{name} has no model to serve in the profile '{plan.profile}'; try --profile dry")
    if plan.scenario.servers:
        raise InputError(f"{name} has several servers, and serve keeps one; use `vrepro run`")
    if lacking := cluster.lacks(plan.scenario.needs):
        raise InputError(f"the profile '{plan.profile}' {lacking}; use --profile dry, or a miniature's")
    if plan.scenario.dry and plan.scenario.backend == "bundled":
        raise InputError(
            "a dry run skips the kernels that make up the bundled backend; use --backend upstream"
        )
    announce(True, plan)
    cause = foreground.serve(
        plan.scenario, stands_in=plan.stands_in, say=lambda text: say(True, text), on_ready=_print_address
    )
    say(True, f"vrepro: the server went down: {cause.title}")
    raise typer.Exit(ExitCode.UNTESTABLE if cause.kind == "environment" else ExitCode.FAILED)
