"""A run as a bash script that needs no vrepro, and sends the same traffic."""

from collections.abc import Iterator

from vrepro.export.servers import Servers, alone
from vrepro.export.setup import carried_files, wrappers
from vrepro.records import Result
from vrepro.report import figures
from vrepro.scenario import Scenario
from vrepro.scenario.files import gather_inputs
from vrepro.scenario.miniature import fitted
from vrepro.scenario.parts import has_parts, widest
from vrepro.scenario.secrets import PLACEHOLDER
from vrepro.steps.base import ExportContext, client_call
from vrepro.syntax import shell
from vrepro.syntax.flags import to_arguments

_START = """\
set -euo pipefail
PORT="${PORT:-8000}"
URL="http://127.0.0.1:$PORT"
SERVER=
FOLDER=$(mktemp -d)
if [ "$(realpath "$FOLDER" | wc -c)" -gt 66 ]; then  # vLLM's sockets go there, and a path has 107 bytes
  rmdir "$FOLDER"
  FOLDER=$(mktemp -d -p /tmp)
fi
cd "$FOLDER"

finish() {
  status=$?
  if [ -n "$SERVER" ]; then
    for group in $SERVER; do kill -- "-$group" 2>/dev/null || true; done
    sleep 2
    for group in $SERVER; do kill -KILL -- "-$group" 2>/dev/null || true; done
    if [ "$status" != 0 ]; then tail -n +1 ./*.log; fi
  fi
  echo "exit status $status; the files of this run are in $PWD"
}
trap finish EXIT"""


def exports(scenario: Scenario) -> list[str]:
    return [
        f"# set {name} in your environment" if value == PLACEHOLDER else f"export {name}={shell.quote(value)}"
        for name, value in scenario.env.items()
    ]


def serve_line(scenario: Scenario) -> str:
    flags = {name: value for name, value in scenario.flags.items() if value != PLACEHOLDER}
    return shell.command(["vllm", "serve", scenario.model or "", *to_arguments(flags)])


def _heading(result: Result) -> str:
    lines = [
        f"{result.scenario} ({result.profile}, {result.backend} backend): {result.verdict}",
        f"Cause: {figures.cause(result) or 'none'}",
        f"vLLM: {result.build}",
        f"Hardware: {result.hardware}",
        *(
            [f"Run it inside {result.build.native} ({digest})."]
            if (digest := result.build.image_digest)
            else []
        ),
        "Exits 0 only if every step passes, and KV size and accuracy are as expected.",
    ]
    return "#!/usr/bin/env bash\n" + shell.comment("\n".join(lines))


def _start_server(scenario: Scenario) -> Iterator[str]:
    flags = {name: value for name, value in scenario.flags.items() if name not in ("host", "port")}
    serve = serve_line(scenario.model_copy(update={"flags": flags}))
    yield f"""\
if (: <"/dev/tcp/127.0.0.1/$PORT") 2>/dev/null; then echo "port $PORT is taken; set PORT"; exit 125; fi
set -m  # a process group of its own, so that its workers end with it
./{serve} \\\n  --host 127.0.0.1 --port "$PORT" >server.log 2>&1 </dev/null &
SERVER=$!
set +m
MODEL=$({client_call("wait", '"$URL"', '"$SERVER"')})"""


def _kv_checks(scenario: Scenario, logs: str) -> Iterator[str]:
    for name in ("kv_cache_tokens", "kv_cache_gib"):
        if bound := getattr(scenario.expect, name):
            yield client_call(
                "kv_cache", shell.quote(logs), name, shell.quote(bound.model_dump_json(exclude_none=True))
            )


def bash_script(result: Result, scenario: Scenario) -> str:
    scenario, inputs = gather_inputs(
        alone(result, scenario) if scenario.dry and scenario.servers else scenario
    )
    whole, scenario = scenario, fitted(scenario)[0]
    if result.flags.get("language-model-only"):  # A miniature has no weights for its vision tower.
        scenario = scenario.model_copy(update={"flags": scenario.flags | {"language-model-only": True}})
        whole = whole.model_copy(update={"flags": whole.flags | {"language-model-only": True}})
    servers = Servers(result, whole) if has_parts(whole) else None
    parts = [_heading(result), _START, "\n".join(exports(scenario)), "\n".join(wrappers(result, scenario))]
    parts += carried_files(result, fitted(widest(whole))[0] if servers else scenario, inputs)
    if scenario.patches:
        parts.append(shell.comment(f"TREE has these patches applied: {', '.join(scenario.patches)}"))
    started, served = False, scenario.flags.get("served-model-name", scenario.model)
    served_model = str(served[0] if isinstance(served, list) else served) if scenario.needs_server else None
    has_stalled = result.failure and result.failure.kind == "stall"
    timeout = scenario.timeouts.stall if has_stalled else scenario.timeouts.step
    for step, record in zip(scenario.named_steps.values(), result.steps, strict=True):
        if (step.action.needs_server or servers) and not started:
            parts += servers.start() if servers else _start_server(scenario)
            parts += _kv_checks(scenario, servers.logs if servers else "server.log")
            started = True
        context = ExportContext(record, inputs, served_model, timeout, scenario.expect.accuracy)
        lines = list(step.action.export(context))
        parts.append(
            "\n".join(
                [shell.comment(record.name), *(servers.around(step, record, lines) if servers else lines)]
            )
        )
    if started:
        parts.append('for group in $SERVER; do kill -0 "$group"; done')
    return "\n\n".join(filter(None, parts)) + "\n"
