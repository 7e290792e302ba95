"""The part of an exported script that starts a run's several servers, and their router."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from vrepro.judge.verdict import TRANSFER_HAPPENED
from vrepro.records import Result, StepRecord
from vrepro.scenario import Scenario
from vrepro.scenario.miniature import fitted
from vrepro.scenario.parts import Part, parts_of
from vrepro.scenario.secrets import PLACEHOLDER
from vrepro.scenario.wiring import (
    LOOPBACK,
    ROUTER_PACKAGE,
    Place,
    Wiring,
    can_trace,
    ports_needed,
    transfer_config,
    variables,
)
from vrepro.steps import Step
from vrepro.steps.base import client_call
from vrepro.syntax import shell
from vrepro.syntax.flags import to_arguments
from vrepro_backends.reference.protocol import ROUTER_VARIABLE, SERVER_VARIABLE, TRACE_VARIABLE

_FIRST_PORT = 21000
# The brackets have these quoted, so that a variable of the shell can take their place.
_ADDRESS, _INTERFACE = "<address of node {}>", "<interface>"
_START = """\
start() {  # in a process group of its own, so that its workers end with it
  set -m
  "${@:2}" >"$1" 2>&1 </dev/null &
  SERVER="$! $SERVER"
  set +m
}"""


def alone(result: Result, scenario: Scenario) -> Scenario:
    """Of a dry run: the server that failed, or else the first."""
    parts, failed = parts_of(scenario), result.failure and result.failure.server
    part = next((part for part in parts if part.server == failed), parts[0])
    config = (
        {"kv-transfer-config": transfer_config(scenario.transfer, part.role, {})} if scenario.transfer else {}
    )
    env = part.scenario.env | ({SERVER_VARIABLE: part.server} if config else {})
    return part.scenario.model_copy(update={"flags": part.scenario.flags | config, "env": env})


def _with_variables(line: str) -> str:
    line = re.sub(_ADDRESS.format(r"(\d+)"), r"""'"${NODES[\1]}"'""", line)
    return line.replace(_INTERFACE, """'"$INTERFACE"'""")


class Servers:
    def __init__(self, result: Result, scenario: Scenario) -> None:
        added = {name: True for name in ("language-model-only",) if scenario.flags.get(name)}
        own = [fitted(part.scenario)[0] for part in parts_of(scenario.with_rules(result.by_version))]
        self._parts = [
            replace(part, scenario=one.model_copy(update={"flags": one.flags | added}))
            for part, one in zip(parts_of(scenario), own, strict=True)
        ]
        self._result, self._scenario, self._nodes = (
            result,
            scenario,
            1 + max(part.job for part in self._parts),
        )
        firsts = itertools.accumulate(map(ports_needed, self._parts), initial=_FIRST_PORT)
        self._places = [
            Place(_ADDRESS.format(part.job) if self._nodes > 1 else LOOPBACK, first)
            for part, first in zip(self._parts, firsts, strict=False)
        ]
        self._wiring = Wiring(scenario, self._parts, self._places)

    @staticmethod
    def _log(part: Part) -> str:
        return f"{part.server}-{part.node_rank}.log"

    def _gpus(self, part: Part) -> dict[str, str]:
        if not self._result.hardware.gpus:
            return {}
        before = self._parts[: self._parts.index(part)]
        first = sum(other.scenario.needs.gpus for other in before if other.job == part.job)
        name = "HIP_VISIBLE_DEVICES" if self._result.hardware.gpu == "real" else "CUDA_VISIBLE_DEVICES"
        return {name: ",".join(map(str, range(first, first + part.scenario.needs.gpus)))}

    def command(self, part: Part) -> str:
        place, own = self._places[self._parts.index(part)], part.scenario
        env = variables(part, place, _INTERFACE if self._nodes > 1 else "lo") | self._gpus(part)
        env |= {name: value for name, value in own.env.items() if self._scenario.env.get(name) != value}
        env = {
            name: value for name, value in env.items() if name in own.env or name not in self._scenario.env
        }
        flags = self._wiring.flags(part, own.flags) | {"host": self._wiring.host(part)}
        flags = {name: value for name, value in flags.items() if value != PLACEHOLDER}
        words = [f"{name}={value}" for name, value in env.items() if value != PLACEHOLDER]
        return _with_variables(
            shell.command(["env", *words, "vllm", "serve", own.model or "", *to_arguments(flags)])
        )

    def commands(self) -> Iterator[str]:
        """For a bug report."""
        for part in self._parts:
            yield f"# {part.server}" + (f", on node {part.job}" if self._nodes > 1 else "")
            yield self.command(part)
        if self._scenario.servers:
            yield _with_variables(shell.command(["vllm-router", *self._wiring.router_arguments()]))

    def _url(self, part: Part) -> str:
        return _with_variables(shell.quote(self._wiring.url(part)))

    def start(self) -> Iterator[str]:
        if self._nodes > 1:
            addresses = " ".join(f"ADDRESS{number}" for number in range(self._nodes))
            usage = f"on each node, run NODES='{addresses}' NODE=its-number INTERFACE=its-card bash SCRIPT"
            yield f"""\
# The servers listen on these addresses, with no password.
read -ra NODES <<<"${{NODES:-}}"
if [ "${{#NODES[@]}}" != {self._nodes} ] || [ -z "${{NODE:-}}" ] || [ -z "${{INTERFACE:-}}" ]; then
  echo {shell.quote(usage)}; exit 125
fi
export no_proxy="${{no_proxy:-}},$(IFS=,; echo "${{NODES[*]}}")\""""
        else:
            port = self._wiring.port(self._parts[0])
            is_taken = f'(: <"/dev/tcp/{LOOPBACK}/{port}") 2>/dev/null'
            yield f'if {is_taken}; then echo "port {port} is taken"; exit 125; fi'
        if self._scenario.servers:
            fix = f"install {ROUTER_PACKAGE}, and put vllm-router on the PATH or in ROUTER"
            has_router = '[ "${NODE:-0}" != 0 ] || command -v "${ROUTER:=vllm-router}" >/dev/null'
            yield f"{has_router} || {{ echo {shell.quote(fix)}; exit 125; }}"
        yield f'{_START}\nexport PATH="$PWD:$PATH" {TRACE_VARIABLE}="$PWD/trace"'
        # A reference that finds no trace compares only the logprobs.
        untraced = "" if can_trace(self._parts) else f'{TRACE_VARIABLE}="$PWD/untraced" '
        for part in self._parts:
            line = f"{untraced}start {self._log(part)} {self.command(part)}"
            yield f'if [ "$NODE" = {part.job} ]; then\n{line}\nfi' if self._nodes > 1 else line
        if self._nodes > 1:
            yield 'if [ "$NODE" != 0 ]; then wait -n; exit; fi  # Node 0 runs the steps; then end this.'
        yield "\n".join(
            f"""MODEL=$({client_call("wait", self._url(head), "$SERVER")})""" for head in self._wiring.heads
        )
        if self._scenario.servers:
            router = _with_variables(shell.command(self._wiring.router_arguments()))
            transfer = self._scenario.transfer
            registrations = len(self._wiring.heads) if transfer and transfer.connector == "moriio" else 0
            wait = client_call("wait_for_router", self._wiring.router_url, str(registrations))
            yield f'start router.log "$ROUTER" {router}\n{wait}\nexport ROUTED_MODEL="$MODEL"'

    @property
    def logs(self) -> str:
        """Of the servers whose first node is the one that runs the steps."""
        return " ".join(self._log(head) for head in self._wiring.heads if head.job == 0)

    def around(self, step: Step, record: StepRecord, lines: list[str]) -> Iterator[str]:
        """A step's own lines, with its address and the proof of its transfer."""
        head, router = self._wiring.target(step), self._wiring.router_url
        yield f"URL={self._url(head) if head else router}"
        if step.logprobs and self._scenario.transfer and not step.to:
            decoder = next(self._url(head) for head in self._wiring.heads if head.role == "decode")
            yield from (f"export {ROUTER_VARIABLE}={router}' '{decoder}", *lines, f"unset {ROUTER_VARIABLE}")
        elif "transferred_share" in record.metrics:
            decoders = " ".join(self._url(head) for head in self._wiring.heads if head.role == "decode")
            bound = self._scenario.expect.transferred_share or TRANSFER_HAPPENED
            yield from (f"BEFORE=$({client_call('prompt_counts', decoders)})", *lines)
            yield client_call(
                'transferred "$BEFORE"', shell.quote(bound.model_dump_json(exclude_none=True)), decoders
            )
        else:
            yield from lines
