"""A run as a bash script that needs no vrepro, and sends the same traffic."""

import json
from collections.abc import Iterator
from pathlib import Path

from vrepro.export.setup import carried_files, wrappers
from vrepro.node.steps.evaluate import lm_eval_arguments, task_on_files
from vrepro.records import Result, StepRecord
from vrepro.report import figures
from vrepro.scenario import Scenario, dump_yaml
from vrepro.scenario.files import gather_inputs
from vrepro.scenario.secrets import PLACEHOLDER
from vrepro.scenario.steps import Step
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
    kill -- "-$SERVER" 2>/dev/null || true
    sleep 2
    kill -KILL -- "-$SERVER" 2>/dev/null || true
    if [ "$status" != 0 ]; then cat server.log; fi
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


def _client(*words: str) -> str:
    return f'"$PYTHON" client.py {" ".join(words)}'


def _start_server(scenario: Scenario) -> Iterator[str]:
    flags = {name: value for name, value in scenario.flags.items() if name not in ("host", "port")}
    serve = serve_line(scenario.model_copy(update={"flags": flags}))
    yield f"""\
if (: <"/dev/tcp/127.0.0.1/$PORT") 2>/dev/null; then echo "port $PORT is taken; set PORT"; exit 125; fi
set -m  # a process group of its own, so that its workers end with it
./{serve} \\\n  --host 127.0.0.1 --port "$PORT" >server.log 2>&1 </dev/null &
SERVER=$!
set +m
MODEL=$({_client("wait", '"$URL"', '"$SERVER"')})"""
    for name in ("kv_cache_tokens", "kv_cache_gib"):
        if bound := getattr(scenario.expect, name):
            yield _client("kv_cache server.log", name, shell.quote(bound.model_dump_json(exclude_none=True)))


def _eval_lines(step: Step, record: StepRecord, scenario: Scenario, inputs: dict[str, Path]) -> Iterator[str]:
    assert step.eval
    task, output = step.eval.task, shell.quote(f"eval-{record.name}")
    if data := step.eval.data:
        has_train = data.endswith(".py") or f"{data}/train.jsonl" in inputs
        if data.endswith(".py"):
            yield f'"$PYTHON" {shell.quote(data)} {output}-data'
            data = f"eval-{record.name}-data"
        task = f"eval-{record.name}.yaml"
        finder = (
            "import sys, pathlib, lm_eval; print(next(pathlib.Path(lm_eval.__path__[0]).rglob(sys.argv[1])))"
        )
        yield shell.write_file(task, dump_yaml(task_on_files(step.eval.task, data, has_train=has_train)))
        yield (
            f'echo "include: $("${{LM_EVAL_PYTHON:-python3}}" -c {shell.quote(finder)} '
            f'{shell.quote(step.eval.task + ".yaml")})" >>{shell.quote(task)}'
        )
    served = scenario.flags.get("served-model-name", scenario.model)
    arguments = lm_eval_arguments(
        step.eval, task, "@URL@", str(served[0] if isinstance(served, list) else served)
    )
    words = shell.command([*arguments, "--output_path", f"eval-{record.name}"]).replace(
        "@URL@", "'\"$URL\"'", 1
    )
    yield f'"${{LM_EVAL_PYTHON:-python3}}" -m lm_eval {words}'
    if bound := scenario.expect.accuracy:
        chosen = record.metrics.get("filter") or step.eval.filter or "flexible-extract"
        yield _client(
            "accuracy", output, shell.quote(chosen), shell.quote(bound.model_dump_json(exclude_none=True))
        )


def _step_lines(step: Step, record: StepRecord, scenario: Scenario, result: Result) -> Iterator[str]:
    if step.logprobs:
        yield _client('logprobs "$URL"', shell.quote(json.dumps(step.logprobs.texts)))
    elif step.bench or step.requests:
        stalled = result.failure and result.failure.kind == "stall"
        seconds = scenario.timeouts.stall if stalled else scenario.timeouts.step
        for name, traffic in (
            step.bench.traffic(record.name) if step.bench else {record.name: step.action}
        ).items():
            spec = shell.quote(json.dumps(traffic.model_dump()))
            yield _client('requests "$URL"', shell.quote(name), spec, f"{seconds:g}")
    elif step.script:
        server = 'VREPRO_SERVER_URL="$URL" VREPRO_MODEL="${MODEL:-}" ' if scenario.needs_server else ""
        yield f"{server}./python {' '.join(map(shell.quote, [step.script.path, *step.script.args]))}"
    else:
        yield f"sleep {step.idle:g}"


def bash_script(result: Result, scenario: Scenario) -> str:
    scenario, inputs = gather_inputs(scenario)
    parts = [_heading(result), _START, "\n".join(exports(scenario)), "\n".join(wrappers(result, scenario))]
    parts += carried_files(result, scenario, inputs)
    if scenario.patches:
        parts.append(shell.comment(f"TREE has these patches applied: {', '.join(scenario.patches)}"))
    started = False
    for step, record in zip(scenario.named_steps.values(), result.steps, strict=True):
        if step.needs_server and not started:
            parts += _start_server(scenario)
            started = True
        lines = (
            _eval_lines(step, record, scenario, inputs)
            if step.eval
            else _step_lines(step, record, scenario, result)
        )
        parts.append("\n".join([shell.comment(record.name), *lines]))
    if started:
        parts.append('kill -0 "$SERVER"')
    return "\n\n".join(filter(None, parts)) + "\n"
