"""The `eval` step: lm-eval's own command line against the server."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from vrepro.diagnose import Kind, make_cause
from vrepro.errors import UntestableError
from vrepro.process.tools import run_tool
from vrepro.steps.base import Action, DryStep, ExportContext, ServerHandle, StepContext, client_call
from vrepro.steps.failures import FailedError
from vrepro.steps.questions import METRICS, EvalMetrics, Questions
from vrepro.steps.requests import dry_traffic_for
from vrepro.syntax import shell
from vrepro.syntax.values import Options, Section, Word
from vrepro.syntax.yaml_text import dump_yaml
from vrepro.text import suggestion

_HTTP_ERROR = re.compile(r"(?:ClientResponseError|HTTPError): ([45]\d\d)\b.*/v1/(?:chat/)?completions")
_FIND_TASK = "import sys, pathlib, lm_eval; print(next(pathlib.Path(lm_eval.__path__[0]).rglob(sys.argv[1])))"
_LOAD_TASK = "import sys, lm_eval.tasks; lm_eval.tasks.TaskManager().load(sys.argv[1].split(','))"
_NO_DATA_FIX = "with no access to the data set, point 'data' at a local copy"


def _lm_eval_env(host_env: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    ours = {name: value for name, value in host_env.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return ours | {name: value for name, value in env.items() if name.startswith("HF_")}


class Eval(Section, Action[EvalMetrics]):
    """An lm-eval task against the running server."""

    task: Word
    fewshot: int | None = Field(default=None, ge=0)
    limit: int | None = Field(default=None, ge=1)
    """Ask only the first questions."""
    concurrency: int = Field(default=16, ge=1, le=4096)
    data: Word | None = None
    """Other questions: a folder with train.jsonl and test.jsonl, or a script that writes one."""
    label: Word | None = None
    """What reports call the score."""
    filter: Word | None = None
    """The filter whose score is `accuracy`. By default flexible-extract, else the task's first."""
    chat: bool = False
    """Use the chat endpoint and the model's template."""
    gen_kwargs: Options = {}
    model_args: Options = {}

    metrics_type: ClassVar = EvalMetrics
    file_fields: ClassVar = ("data",)
    sends_traffic: ClassVar = True

    @property
    def data_set(self) -> str | None:
        return None if self.data else self.task

    def download(self, host_env: Mapping[str, str], env: Mapping[str, str]) -> None:
        command = [sys.executable, "-P", "-c", _LOAD_TASK, self.task]
        run_tool(command, f"get the data of {self.task}; {_NO_DATA_FIX}", env=_lm_eval_env(host_env, env))

    async def run(self, context: StepContext[EvalMetrics]) -> None:
        server, folder, task = context.server, context.scratch / f"eval-{context.name}", self.task
        folder.mkdir()
        env = _lm_eval_env(context.host_env, context.env)
        env["OPENAI_API_KEY"] = server.api_key
        env["no_proxy"] = f"{env.get('no_proxy', '')},{server.client.base_url.host}"
        if self.data:
            task = str(_write_task_file(self, Path(self.data), folder))
            env |= {
                "HF_HUB_OFFLINE": "1",
                "HF_DATASETS_OFFLINE": "1",
                "HF_DATASETS_CACHE": str(folder / "cache"),
            }
        own_data = f"{Path(self.data).name}, in {self.task}'s format" if self.data else None
        questions, live = (
            Questions(self.label or own_data or self.task, self.filter, context),
            folder / "live.jsonl",
        )
        command = [sys.executable, "-P", str(Path(__file__).with_name("live_lm_eval.py")), str(live)]
        command += lm_eval_arguments(self, task, server.url, server.model_name)
        command += ["--log_samples", "--output_path", str(folder / "out")]
        with _answers_as_they_come(live, questions, server) as poll:
            done = await context.run_program("lm-eval", command, env, folder, poll)
        if done.code == 0:
            context.metrics = _collect(self, folder / "out", questions)
            return
        last_line = done.last_lines.strip().rpartition("\n")[2]
        if refusal := _HTTP_ERROR.search(last_line):
            kind: Kind = "invalid_config" if refusal[1].startswith("4") else "python_exception"
            title = f"the server answered lm-eval with HTTP status {refusal[1]}"
            raise FailedError(make_cause(kind, title, excerpt=done.last_lines))
        raise UntestableError(f"lm-eval failed ({last_line[:200]}); {_NO_DATA_FIX}\n{done.last_lines}")

    def export(self, context: ExportContext) -> Iterator[str]:
        task, output, python = self.task, f"eval-{context.record.name}", '"${LM_EVAL_PYTHON:-python3}"'
        if data := self.data:
            has_train = data.endswith(".py") or f"{data}/train.jsonl" in context.inputs
            if data.endswith(".py"):
                yield f'"$PYTHON" {shell.quote(data)} {output}-data'
                data = f"{output}-data"
            task, find = f"{output}.yaml", " ".join(map(shell.quote, [_FIND_TASK, f"{self.task}.yaml"]))
            yield shell.write_file(task, dump_yaml(task_on_files(self.task, data, has_train=has_train)))
            yield f'echo "include: $({python} -c {find})" >>{task}'
        arguments = [
            *lm_eval_arguments(self, task, "@URL@", context.served_model or ""),
            "--output_path",
            output,
        ]
        yield f"{python} -m lm_eval " + shell.command(arguments).replace("@URL@", "'\"$URL\"'", 1)
        if context.accuracy:
            chosen = context.record.metrics.get("filter") or self.filter or "flexible-extract"
            bound = context.accuracy.model_dump_json(exclude_none=True)
            yield client_call("accuracy", output, shell.quote(chosen), shell.quote(bound))

    def without_values(self, name: str) -> DryStep:
        return dry_traffic_for("eval", name)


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


def _scores(reported: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """By filter, from lm-eval's keys of the form `metric,filter`."""
    metric = next((name for name in METRICS if any(key.startswith(f"{name},") for key in reported)), None)
    scores = {}
    for key, value in reported.items():
        name, _, filter_name = key.partition(",")
        if name == metric:
            stderr = reported.get(f"{name}_stderr,{filter_name}")
            scores[filter_name] = {"accuracy": value, "stderr": stderr if isinstance(stderr, float) else None}
    return scores


def _collect(step: Eval, output: Path, questions: Questions) -> EvalMetrics:
    """lm-eval's own metrics, once it has finished."""
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
    scores = _scores(results.get(step.task) or next(iter(results.values())))
    if not scores:
        raise UntestableError(f"{step.task} reports none of {', '.join(METRICS)}; choose another task")
    chosen = questions.choose_filter(scores)
    for file in sorted(output.rglob("samples_*.jsonl")):
        by_question: dict[int, list[dict[str, Any]]] = {}
        for sample in map(json.loads, file.read_bytes().splitlines()):
            by_question.setdefault(sample["doc_id"], []).append(sample)
        for samples in by_question.values():
            questions.take(file.name.removeprefix("samples_").rpartition("_")[0], samples)
    return EvalMetrics(
        accuracy=scores[chosen]["accuracy"],
        accuracy_stderr=scores[chosen]["stderr"],
        accuracy_label=questions.label,
        filter=chosen,
        scores=scores,
        questions=len(questions),
    )


@contextlib.contextmanager
def _answers_as_they_come(live: Path, questions: Questions, server: ServerHandle) -> Iterator[Callable]:
    """Gives a function to poll with. However the step ends, the answers so far are kept."""
    live.touch()
    with live.open("rb") as file:
        unfinished = b""

        def new_lines() -> list[dict[str, Any]]:
            nonlocal unfinished
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            return list(map(json.loads, lines))

        def poll() -> None:
            if not live.with_suffix(".asking").exists():  # Until lm-eval has its data, the server is idle.
                server.note_progress()
            for line in new_lines():
                server.note_progress()
                questions.take(**line)
                questions.stop_on_collapse()

        try:
            yield poll
        finally:
            for line in new_lines():
                questions.take(**line)
            questions.note_metrics_so_far()
