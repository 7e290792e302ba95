"""A three-node Ray on this machine: faults, runs on two nodes, a long queue, and what more nodes gain.

Run as root, from the checkout: `python -m benchmarks.cluster`. Prints one JSON row a line, and exits 1 if a
result was lost or wrong, or something was left behind.
"""

import argparse
import contextlib
import json
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from tests.support import spanning
from tests.support.command import ROOT, VREPRO, users_env, wait_until
from tests.support.lab import Lab, why_not_here
from tests.support.repositories import STAND_IN_SERVER, commit
from vrepro.store.folders import read_result, read_scenario

GRACE, AFTER_LEASE = 20, 15
NODES, AT_ONCE = (0, 1, 2), 20
Row = dict[str, Any]


class Client:
    """A `vrepro matrix` against the lab."""

    def __init__(self, lab: Lab, name: str, scenario: Row, *arguments: str) -> None:
        self.store = lab.client_folder / name
        self.store.mkdir(exist_ok=True)
        self._env = users_env(
            **lab.variables, VREPRO_LEASE_SECONDS=str(GRACE), VREPRO_RESULTS=str(self.store)
        )
        file = lab.client_folder / f"{name}.yaml"
        file.write_text(json.dumps({"name": name, "build": str(lab.folder / "vllm"), **scenario}))
        self.log = lab.client_folder / f"{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*VREPRO, "matrix", file, *arguments], env=self._env, stdout=log, stderr=log
            )

    def collect(self) -> None:
        subprocess.run([*VREPRO, "attach"], env=self._env, capture_output=True, check=False)


def fill(folder: Path) -> None:
    with contextlib.suppress(OSError), (folder / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))


def signal_jobs(lab: Lab, number: signal.Signals) -> None:
    for process in lab.processes(1):
        with contextlib.suppress(psutil.Error):
            if "vrepro.node" in process.cmdline():
                process.send_signal(number)


# Each brings its fault about, beside the nodes on which every job must then end by itself.
FAULTS: dict[str, tuple[Callable[[Lab, Client], object], tuple[int, ...]]] = {
    "client-killed": (lambda _, client: client.process.kill(), NODES),
    "client-stopped": (lambda _, client: client.process.send_signal(signal.SIGSTOP), NODES),
    "client-interrupted": (lambda _, client: client.process.send_signal(signal.SIGINT), NODES),
    "client-disk-full": (lambda _, client: fill(client.store), ()),
    "job-killed": (lambda lab, _: signal_jobs(lab, signal.SIGKILL), (1,)),
    "job-stopped": (lambda lab, _: signal_jobs(lab, signal.SIGSTOP), (1,)),
    "node-disk-full": (lambda lab, _: fill(lab.home(1)), ()),
    "node-killed": (lambda lab, _: lab.raylet(1).kill(), (1,)),
    "network-cut": (lambda lab, _: lab.set_link(1, "down"), (1,)),
    "head-lost": (lambda lab, _: lab.stop_nodes([0]), (1, 2)),
}


def left_behind(lab: Lab, nodes: tuple[int, ...], processes: set[psutil.Process] | None = None) -> list[str]:
    """With `processes`, only those: a retry may have started others since."""
    found = []
    for node in nodes:
        for stray in lab.strays(node):
            if processes is None or stray in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    found.append(f"node-{node}: {stray.name()}")
        if lab.processes(node):
            files = lab.inside(node, "/dev/shm").glob("left-by-*")
            pids = None if processes is None else {str(one.pid) for one in processes}
            found += [file.name for file in files if pids is None or file.name.rpartition("-")[2] in pids]
    return found


def release(lab: Lab, nodes: set[int]) -> None:
    for node in nodes:
        with contextlib.suppress(OSError, ValueError):  # a node that is gone
            (lab.home(node) / "go").touch()


def judge_store(store: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for folder in store.glob("[0-9]*"):
        if not (folder / "result.json").exists():
            counts["lost" if (folder / "job.json").exists() else "never_submitted"] += 1
            continue
        verdict = read_result(folder).verdict  # raises if it is half written
        counts[verdict if verdict in ("untestable", read_scenario(folder).env["SHOULD"]) else "wrong"] += 1
    return counts


def heal(lab: Lab, fault: str, client: Client) -> None:
    if fault.endswith("disk-full"):
        ((client.store if fault.startswith("client") else lab.home(1)) / "filler").unlink()
    elif fault == "head-lost":
        lab.stop_nodes()
        lab.start_nodes()
    elif fault in ("node-killed", "network-cut"):
        lab.stop_nodes([1])
        lab.set_link(1, "up")
        lab.start_nodes([1])


def one_fault(lab: Lab, fault: str) -> Row:
    bring_about, hit = FAULTS[fault]
    steps = [{"requests": {}}, {"name": "wait", "script": str(ROOT / "tests/support/hard_to_end.py")}]
    (store := lab.client_folder / fault).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", store], check=True)
    arguments = ["--vary=env.SHOULD=pass,fail", f"--repeat={AT_ONCE // 2}", f"--parallel={AT_ONCE}"]
    client = Client(lab, fault, {"model": "some/model", "steps": steps}, *arguments)
    try:
        wait_until(
            lambda: sum(bool(log.stat().st_size) for log in store.glob("*/step-wait.log")) >= AT_ONCE, 400
        )
        before = {process for node in hit for process in lab.strays(node)}
        bring_about(lab, client)
        deadline = time.monotonic() + GRACE + AFTER_LEASE
        release(lab, set(NODES) - set(hit))
        while time.monotonic() < deadline and left_behind(lab, hit, before):
            time.sleep(0.5)
        clean_after = round(time.monotonic() - deadline + GRACE + AFTER_LEASE, 1) if hit else None
        left = left_behind(lab, hit, before)
        release(lab, set(NODES))
        client.process.send_signal(signal.SIGCONT)
        client.process.wait(400)
        heal(lab, fault, client)
        client.collect()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not left_behind(lab, NODES), GRACE + AFTER_LEASE)
        counts = judge_store(store)
        left += left_behind(lab, NODES) + ["a traceback"] * ("Traceback" in client.log.read_text())
    finally:
        client.process.kill()
        subprocess.run(["umount", "--lazy", store], check=True)
    for node in NODES:
        (lab.home(node) / "go").unlink(missing_ok=True)
    is_sound = not (counts["lost"] or counts["wrong"] or left)
    if not is_sound:
        print(client.log.read_text()[-3000:], file=sys.stderr)
    return {
        "name": fault,
        "runs": counts.total(),
        **counts,
        "clean_after": clean_after,
        "left": left,
        "ok": is_sound,
    }


def faults(lab: Lab, names: list[str]) -> Iterator[Row]:
    yield from (one_fault(lab, name) for name in FAULTS if "faults" in names or name in names)


# Of real vLLM: the set-up, what happens, and to which node.
SPANNING_FAULTS = {
    f"{set_up}-{kind}-{node}": (set_up, kind, node)
    for set_up in spanning.SET_UPS
    for kind in ("killed", "cut")
    for node in spanning.NODES
}


def spanning_fault(lab: Lab, name: str) -> Row:
    """A server that was killed must be the first cause, and a link that was cut must blame no build."""
    set_up, kind, node = SPANNING_FAULTS[name]
    struck = []

    def fault() -> None:
        spanning.kill_server(lab, node) if kind == "killed" else lab.set_link(node, "down")
        struck.append(time.monotonic())

    run = spanning.under_load(lab, name, set_up, fault)
    seconds, left = round(time.monotonic() - struck[0], 1), spanning.left_behind(lab)
    verdict, failure = run.result["verdict"], run.failure or {}
    is_right = verdict == "untestable"
    if kind == "killed":
        is_right = (verdict, failure.get("node")) == ("fail", f"node-{node}")
    else:
        lab.stop_nodes([node])
        lab.set_link(node, "up")
        lab.start_nodes([node])
    row = {"name": name, "verdict": verdict, "title": failure.get("title"), "ended_after": seconds}
    return row | {"left": left, "ok": is_right and not left}


def two_clients(lab: Lab) -> Iterator[Row]:
    """Each wants two whole nodes of the three."""
    needs, steps = {"gpus": 8, "nodes": 2}, [{"requests": {"output_tokens": 4}}]
    clients = [spanning.start(lab, f"client-{number}", "tp2", steps, needs=needs) for number in (1, 2)]
    verdicts, left = [client.finish().result["verdict"] for client in clients], spanning.left_behind(lab)
    yield {
        "name": "two-clients",
        "verdicts": verdicts,
        "left": left,
        "ok": verdicts == ["pass"] * 2 and not left,
    }


def waiting_runs(seconds: float, needs: Row) -> Row:
    return {"describe": "MI355X", "needs": needs, "steps": [{"idle": seconds}]}


def long_queue(lab: Lab, runs: int = 500) -> Iterator[Row]:
    client = Client(
        lab, "queue", waiting_runs(0, {"gpus": 4}), "--vary=env.N=1", f"--repeat={runs}", "--parallel=64"
    )
    started, memory = time.monotonic(), {}
    while client.process.poll() is None:
        with contextlib.suppress(psutil.Error):
            finished = len(list(client.store.glob("*/result.json")))
            memory[finished // 100 * 100] = psutil.Process(client.process.pid).memory_info().rss >> 20 or None
        time.sleep(2)
    passed = sum(read_result(file.parent).verdict == "pass" for file in client.store.glob("*/result.json"))
    figures = {
        "passed": passed,
        "seconds": round(time.monotonic() - started),
        "client_mib_by_hundred": memory,
    }
    yield {"name": "queue", **figures, "ok": passed == runs}


def scaling(lab: Lab) -> Iterator[Row]:
    pace = {}
    for nodes, models in ((1, ["MI350X"]), (3, ["MI350X", "MI355X"])):
        scenario, started = waiting_runs(20, {"gpus": 8, "accelerator": models}), time.monotonic()
        client = Client(lab, f"on-{nodes}", scenario, "--vary=env.N=1", f"--repeat={3 * nodes}")
        assert client.process.wait() == 0, client.log.read_text()
        pace[nodes] = 3 * nodes / (time.monotonic() - started)
    yield {
        "name": "scaling",
        "three_nodes_against_one": round(pace[3] / pace[1], 2),
        "ok": pace[3] >= 2.5 * pace[1],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = ["faults", "spanning", "two-clients", "queue", "scaling"]
    parser.add_argument("--only", action="append", choices=[*groups, *FAULTS, *SPANNING_FAULTS])
    names = parser.parse_args().only or groups
    if reason := why_not_here():
        parser.error(reason)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    is_sound = True
    with Lab(cpus=8) as lab:
        commit(lab.folder / "vllm", STAND_IN_SERVER)
        parts = [
            faults(lab, names),
            (spanning_fault(lab, name) for name in SPANNING_FAULTS if {"spanning", name} & set(names)),
            *[two_clients(lab)] * ("two-clients" in names),
            *[scaling(lab)] * ("scaling" in names),
            *[long_queue(lab)] * ("queue" in names),
        ]
        for row in (row for part in parts for row in part):
            print(json.dumps(row), flush=True)
            is_sound &= row["ok"]
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
