"""lm-eval's own command line, but each generated answer is also scored and written down as it comes.

lm-eval itself gives nothing until the last answer, and nothing at all if the server dies. Run as a file:
`live_lm_eval.py SAMPLES_FILE ARGUMENTS...`. The lines have the fields of lm-eval's `--log_samples`. An empty
file beside it, with the suffix `.asking`, says that lm-eval has its data.
"""

import copy
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, TextIO

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import CacheHook
from lm_eval.api.task import Task


def score_as_they_come(output: TextIO) -> None:
    waiting: dict[Any, list[tuple[Any, Any]]] = defaultdict(list)
    build_all_requests = Task.build_all_requests

    def build_and_remember(task: Any, **options: Any) -> None:
        build_all_requests(task, **options)
        Path(output.name).with_suffix(".asking").touch()
        for instance in task.instances:
            # Other kinds of question take several requests, and are scored at the end.
            if instance.request_type == "generate_until" and instance.repeats == 1:
                waiting[instance.args[0]].append((task, instance))

    def score(_: object, kind: str, request: tuple[Any, ...], reply: str) -> None:
        if kind != "generate_until" or not waiting.get(request[0]):
            return
        task, asked = waiting[request[0]].pop()
        instance = copy.copy(asked)
        instance.resps, instance.filtered_resps = [reply], {}
        for ensemble in task._filters:
            ensemble.apply([instance])
        samples = [
            {"doc_id": asked.doc_id, "doc": asked.doc, "resps": [[reply]], "filter": name}
            | {"filtered_resps": [answer], **task.process_results(asked.doc, [answer])}
            for name, answer in instance.filtered_resps.items()
        ]
        print(
            json.dumps({"task": asked.task_name, "samples": samples}, default=_plain), file=output, flush=True
        )

    Task.build_all_requests = build_and_remember
    CacheHook.add_partial = score  # lm-eval calls it with each reply


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)


if __name__ == "__main__":
    with Path(sys.argv.pop(1)).open("a", encoding="utf-8") as file:
        score_as_they_come(file)
        cli_evaluate()
