"""The `eval` step: lm-eval's own command line against the server."""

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
from vrepro.node.steps.context import StepContext, exit_code_of
from vrepro.process.tools import run_tool
from vrepro.scenario import dump_yaml
from vrepro.scenario.steps import Eval
from vrepro.text import suggestion

_HTTP_ERROR = re.compile(r"(?:ClientResponseError|HTTPError): ([45]\d\d)\b.*/v1/(?:chat/)?completions")
_PREFERRED_FILTER = "flexible-extract"
_PREFERRED_METRICS = ("exact_match", "acc", "acc_norm")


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
    metric = next(
        (name for name in _PREFERRED_METRICS if any(key.startswith(f"{name},") for key in figures)), None
    )
    scores = {}
    for key, value in figures.items():
        name, _, filter_name = key.partition(",")
        if name == metric:
            stderr = figures.get(f"{name}_stderr,{filter_name}")
            scores[filter_name] = {"accuracy": value, "stderr": stderr if isinstance(stderr, float) else None}
    return scores


def _collect(step: Eval, output: Path, context: StepContext) -> None:
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
    scores = _scores(results.get(step.task) or next(iter(results.values())))
    if not scores:
        raise UntestableError(
            f"{step.task} reports none of {', '.join(_PREFERRED_METRICS)}; choose another task"
        )
    chosen = step.filter or (_PREFERRED_FILTER if _PREFERRED_FILTER in scores else next(iter(scores)))
    if chosen not in scores:
        raise UntestableError(f"{step.task} has no filter '{chosen}'; {suggestion(chosen, scores)}")
    questions: dict[tuple[Path, int], dict[str, Any]] = {}
    for file in sorted(output.rglob("samples_*.jsonl")):
        for sample in map(json.loads, file.read_bytes().splitlines()):
            asked = {"step": context.name, "index": sample["doc_id"], "question": sample["doc"]}
            question = questions.setdefault(
                (file, sample["doc_id"]),
                asked | {"reply": sample["resps"][0][0], "answers": {}, "correct": {}},
            )
            question["answers"][sample["filter"]] = sample["filtered_resps"][0]
            score = next((sample[name] for name in _PREFERRED_METRICS if name in sample), None)
            question["correct"][sample["filter"]] = bool(score)
    for question in questions.values():
        context.channel.record("questions.jsonl", question)
    own_data = f"{Path(step.data).name}, in {step.task}'s format" if step.data else None
    context.metrics.update(
        accuracy=scores[chosen]["accuracy"],
        accuracy_stderr=scores[chosen]["stderr"],
        accuracy_label=step.label or own_data or step.task,
        filter=chosen,
        scores=scores,
        questions=len(questions),
    )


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
    command = [
        sys.executable,
        "-m",
        "lm_eval",
        *arguments,
        "--log_samples",
        "--output_path",
        str(folder / "out"),
    ]
    tree, log = context.start(command, env, folder)
    with contextlib.closing(log), tree:
        exit_code = await exit_code_of(tree)
    if exit_code == 0:
        return _collect(step, folder / "out", context)
    last_line = log.last_lines.strip().rpartition("\n")[2]
    if refusal := _HTTP_ERROR.search(last_line):
        kind: Kind = "invalid_config" if refusal[1].startswith("4") else "python_exception"
        title = f"the server answered lm-eval with HTTP status {refusal[1]}"
        raise FailedError(make_cause(kind, title, excerpt=log.last_lines))
    fix = "with no access to the data set, point 'data' at a local copy"
    raise UntestableError(f"lm-eval failed ({last_line[:200]}); {fix}\n{log.last_lines}")
