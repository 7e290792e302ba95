"""`vrepro jobs` and `attach`."""

from typing import Annotated

import typer

from vrepro.cli import options
from vrepro.cli.doctor import doctor
from vrepro.errors import InputError

__all__ = ["attach", "doctor", "jobs"]


def jobs(
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """List a cluster's nodes with what runs on them, and the runs here that have no result yet."""
    import json

    from vrepro.cluster.cluster import Cluster
    from vrepro.runs.handle import uncollected
    from vrepro.text import printable

    nodes = Cluster(address).survey() if address else []
    waiting = [folder.name for folder in uncollected(results)]
    if as_json:
        rows = [
            {
                "name": node.name,
                "gpus": str(node.gpus),
                "free_gpus": node.free.gpus,
                "jobs": list(node.used_by),
            }
            for node in nodes
        ]
        print(json.dumps({"nodes": rows, "uncollected": waiting}, indent=1))
        return
    for node in nodes:
        print(printable(f"{node.name}  {node.gpus}, {node.free.gpus:g} free"))
        for job, use in node.used_by.items():
            print(printable(f"    {job}  {use.gpus:g} GPUs"))
    print("\n    ".join([f"{len(waiting)} runs in {results} have no result yet", *waiting]))


def attach(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="An id or its start. By default, all without a result."),
    ] = None,
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Collect a detached run, or follow one whose command was killed."""
    import contextlib
    import json
    import threading
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    from vrepro.api.runs import deciding_run
    from vrepro.cluster.cluster import Cluster
    from vrepro.records import Result
    from vrepro.report.live import LiveProgress
    from vrepro.report.terminal import console, print_summary
    from vrepro.runs import Runner
    from vrepro.runs.handle import is_followed, read_handle, uncollected
    from vrepro.store.folders import find_run, read_result

    folders = [folder for folder in uncollected(results) if folder.name.startswith(Path(run or "").name)]
    folders = folders if run else [folder for folder in folders if not is_followed(folder)]
    if not (folders or run):
        raise InputError(f"no run in {results} waits to be collected; give the store with --results")
    cancel = threading.Event()

    def collect(folder: Path) -> Result:
        runner = Runner(Cluster(address or read_handle(folder).address), results)
        with LiveProgress() if len(folders) == 1 else contextlib.nullcontext(lambda *_: None) as progress:
            return runner.attach(folder, progress, cancel)

    with ThreadPoolExecutor(len(folders) or 1) as pool:  # all at once, since their leases are running out
        try:
            runs = list(pool.map(collect, folders)) or [read_result(find_run(run or "", results))]
        finally:
            cancel.set()
    for result in runs:
        print_summary(console(stderr=as_json), result, results / result.id)
    deciding = deciding_run(runs)
    if as_json:
        every = {"runs": [result.model_dump(mode="json") for result in runs]} if len(runs) > 1 else {}
        print(json.dumps(deciding.model_dump(mode="json") | every, indent=1))
    raise typer.Exit(options.EXIT_CODES[deciding.verdict])
