"""The `eval` step: lm-eval's own command line against the server."""

import asyncio
import contextlib
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vrepro.diagnose import Kind, make_cause
from vrepro.errors import UntestableError
from vrepro.node.failures import FailedError
from vrepro.node.launch import inherited_env
from vrepro.node.server import Server
from vrepro.node.steps.context import StepContext
from vrepro.node.steps.questions import METRICS, Questions, chosen_filter
from vrepro.process.tools import run_tool
from vrepro.process.tree import ProcessTree
from vrepro.scenario import dump_yaml
from vrepro.scenario.steps import Eval
from vrepro.text import suggestion

_HTTP_ERROR = re.compile(r"(?:ClientResponseError|HTTPError): ([45]\d\d)\b.*/v1/(?:chat/)?completions")


def lm_eval_arguments(step: Eval, task: str, url: str, model: str) -> list[str]:
    model_args = {
        "model": model,
        "base_url": f"{url}/v1/chat/completions" if step.chat else f"{url}/v1/completions",
        "num_concurrent": step.concurrency,
        # With a tokenizer, lm-eval needs transformers and cuts long prompts without a word.
        "tokenizer_backend": "none",
        "tokenized_requests": False,
        "max_retries": 1,  # one try: a retry would hide a failed request
        "timeout": 86400,
        **step.model_args,
    }
    arguments = ["--model", "local-chat-completions" if step.chat else "local-completions"]
    arguments += ["--model_args", json.dumps(model_args), "--tasks", task]
    arguments += ["--num_fewshot", str(step.fewshot)] if step.fewshot is not None else []
    arguments += ["--limit", str(step.limit)] if step.limit else []
    arguments += ["--gen_kwargs", json.dumps(step.gen_kwargs)] if step.gen_kwargs else []
    return arguments + (["--apply_chat_template"] if step.chat else [])


def task_on_files(task: str, folder: str, *, has_train: bool) -> dict[str, Any]:
    """What to override in lm-eval's own task file so that it asks the questions in `folder`."""
    files = {"train": f"{folder}/{'train' if has_train else 'test'}.jsonl", "test": f"{folder}/test.jsonl"}
    overrides = {
        "task": task,
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files},
    }
    # With examples from the test split, lm-eval keeps a question out of its own prompt.
    return overrides if has_train else overrides | {"fewshot_split": "test"}


def _write_task_file(step: Eval, data: Path, folder: Path) -> Path:
    if data.is_file():
        run_tool([sys.executable, data, folder / "data"], f"make the questions with {data.name}")
        data = folder / "data"
    if not (data / "test.jsonl").is_file():
        raise UntestableError(f"{step.data} gives no test.jsonl; it must hold the questions, one a line")
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    tasks = {path.stem: path for path in (Path(spec.origin).parent / "tasks").rglob("*.yaml")}
    if step.task not in tasks:
        raise UntestableError(f"lm-eval has no task file '{step.task}'; {suggestion(step.task, tasks)[:200]}")
    overrides = task_on_files(step.task, str(data), has_train=(data / "train.jsonl").is_file())
    (folder / "task.yaml").write_text(dump_yaml({"include": str(tasks[step.task]), **overrides}))
    return folder / "task.yaml"


def _scores(figures: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """By filter, from lm-eval's keys of the form `metric,filter`."""
    metric = next((name for name in METRICS if any(key.startswith(f"{name},") for key in figures)), None)
    scores = {}
    for key, value in figures.items():
        name, _, filter_name = key.partition(",")
        if name == metric:
            stderr = figures.get(f"{name}_stderr,{filter_name}")
            scores[filter_name] = {"accuracy": value, "stderr": stderr if isinstance(stderr, float) else None}
    return scores


def _collect(step: Eval, output: Path, questions: Questions) -> dict[str, Any]:
    """lm-eval's own metrics, once it has finished."""
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
    scores = _scores(results.get(step.task) or next(iter(results.values())))
    if not scores:
        raise UntestableError(f"{step.task} reports none of {', '.join(METRICS)}; choose another task")
    chosen = chosen_filter(step, scores)
    for file in sorted(output.rglob("samples_*.jsonl")):
        by_question: dict[int, list[dict[str, Any]]] = {}
        for sample in map(json.loads, file.read_bytes().splitlines()):
            by_question.setdefault(sample["doc_id"], []).append(sample)
        for samples in by_question.values():
            questions.take(file.name.removeprefix("samples_").rpartition("_")[0], samples)
    return {
        "accuracy": scores[chosen]["accuracy"],
        "accuracy_stderr": scores[chosen]["stderr"],
        "accuracy_label": questions.label,
        "filter": chosen,
        "scores": scores,
        "questions": len(questions),
    }


async def _follow(tree: ProcessTree, live: Path, questions: Questions, server: Server) -> int:
    """lm-eval's exit code. However the step ends, the answers so far are kept."""
    with live.open("rb") as file:
        unfinished, exit_code = b"", None

        def new_lines() -> list[dict[str, Any]]:
            nonlocal unfinished
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            return list(map(json.loads, lines))

        try:
            while (exit_code := tree.wait()) is None:
                await asyncio.sleep(0.1)
                for line in new_lines():
                    server.watchdog.stalls.note_progress()
                    questions.take(**line)
                    questions.stop_on_collapse()
            return exit_code
        finally:
            for line in new_lines():
                questions.take(**line)
            if exit_code != 0:
                questions.note_figures_so_far()


async def run_eval(step: Eval, context: StepContext) -> None:
    server = context.server
    assert server
    folder = context.launch.scratch / f"eval-{context.name}"
    folder.mkdir()
    env = inherited_env() | {
        name: value for name, value in context.launch.env.items() if name.startswith("HF_")
    }
    env |= {
        "OPENAI_API_KEY": server.api_key,
        "no_proxy": f"{env.get('no_proxy', '')},{server.client.base_url.host}",
    }
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    task = step.task
    if step.data:
        task = str(_write_task_file(step, Path(step.data), folder))
        env |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    arguments = lm_eval_arguments(step, task, server.url, server.model_name)
    live, questions = folder / "live.jsonl", Questions(step, context)
    live.touch()
    command = [sys.executable, "-P", str(Path(__file__).with_name("live_lm_eval.py")), str(live), *arguments]
    tree, log = context.start([*command, "--log_samples", "--output_path", str(folder / "out")], env, folder)
    with contextlib.closing(log), tree:
        exit_code = await _follow(tree, live, questions, server)
    if exit_code == 0:
        return context.metrics.update(_collect(step, folder / "out", questions))
    last_line = log.last_lines.strip().rpartition("\n")[2]
    if refusal := _HTTP_ERROR.search(last_line):
        kind: Kind = "invalid_config" if refusal[1].startswith("4") else "python_exception"
        title = f"the server answered lm-eval with HTTP status {refusal[1]}"
        raise FailedError(make_cause(kind, title, excerpt=log.last_lines))
    fix = "with no access to the data set, point 'data' at a local copy"
    raise UntestableError(f"lm-eval failed ({last_line[:200]}); {fix}\n{log.last_lines}")
