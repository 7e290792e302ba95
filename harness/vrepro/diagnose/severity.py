"""What a traceback did to the server: most that are printed were caught and did nothing."""

import re
from enum import Enum
from functools import lru_cache

from vrepro.diagnose.tracebacks import Traceback


class Severity(Enum):
    FATAL = "ended the server"
    UNCAUGHT = "ended some process, perhaps only a helper"
    FAILED_REQUEST = "ended a request"
    REQUEST = "arose in a request; the reply's status will tell whose fault it was"
    DOUBTFUL = "was logged; it counts only if the server does not outlive it"
    BACKGROUND = "ended a thread or a task; it counts only if the server then dies or stalls"
    HARMLESS = "was ignored"


_IGNORED = re.compile(
    r"Exception ignored|(?<!NCCL )\bWARN(?:ING)?\b|Warning: |[Ff]alling back|[Rr]etrying|failed to import"
)
_INTERRUPTIONS = ("KeyboardInterrupt", "SystemExit", "CancelledError", "ClientDisconnect", "GeneratorExit")
_DEATH = re.compile(
    r"(?:EngineCore|WorkerProc|RayWorkerProc) (?:failed|encountered a fatal)|AsyncLLM output_handler failed"
    r"|Engine background task failed|Exception occurred while running API servers"
)
_WORKER_CALL = re.compile(r"WorkerProc hit an exception|Error executing method|Exception in worker")
_MAIN_LOOP = re.compile(
    r", in (?:run_engine_core|worker_main|run_server|run_mp_engine|run_engine_loop|output_handler"
    r'|wait_for_engine_startup)$|vllm/entrypoints/cli/serve\.py"',
    re.MULTILINE,
)
_MODEL_STEP = re.compile(
    r", in (?:execute_model|sample_tokens|execute_dummy_batch|get_output)$", re.MULTILINE
)
_UTILITY_CALL = re.compile(r"Invocation of \w+ method failed")
_UNHANDLED_REQUEST = re.compile(r"Exception in ASGI application|Error in [\w ]{1,40} stream generator")
_CLIENTS_FAULT = ("ValueError", "ValidationError", "TemplateError", "NotFoundError", "HTTPException")
_REQUEST = re.compile(
    r"vllm/entrypoints/(?!cli/|llm\.py)|starlette/|fastapi/|serving|[Rr]equest|prompt inputs"
)
_BACKGROUND = re.compile(r"Exception in (?:thread|callback)|exception was never retrieved|--- Logging error")
_TOP_LEVEL = re.compile(r"in (?:<module>|_run_module_as_main|_bootstrap)$")


def announces_death(text: str) -> bool:
    return bool(_DEATH.match(text))


def severity(traceback: Traceback) -> Severity:
    # An exception group's own stack says where it ended up.
    last = next(raised for raised in reversed(traceback.chain) if raised.link != "member")
    where = traceback.writer, traceback.origin, traceback.serving, traceback.headless
    return _severity(traceback.headline, last.name, "\n".join(last.stack), *where)


@lru_cache(maxsize=64)  # a busy server rejects the same request a million times
def _severity(
    headline: str, name: str, stack: str, writer: bytes, origin: bytes, serving: bool, headless: bool
) -> Severity:
    if name.endswith(_INTERRUPTIONS) or (not origin and headline.startswith("Exception ignored")):
        return Severity.HARMLESS
    if headless and headline.startswith(("Call stack:", "Stack (most recent")):
        return Severity.HARMLESS
    if _DEATH.match(headline) or name.endswith("EngineDeadError"):
        return Severity.FATAL
    if _WORKER_CALL.match(headline) or "in worker_busy_loop" in stack:
        # A serving worker outlives a failed side call, such as loading a LoRA adapter.
        return Severity.FATAL if not serving or _MODEL_STEP.search(stack) else Severity.DOUBTFUL
    if _UNHANDLED_REQUEST.match(headline):
        rejected = "stream" in headline and name.endswith(_CLIENTS_FAULT)
        return Severity.REQUEST if rejected else Severity.FAILED_REQUEST
    if _MAIN_LOOP.search(stack):
        return Severity.FATAL
    if _BACKGROUND.search(headline) or "in _bootstrap_inner" in stack:
        return Severity.BACKGROUND
    if not origin and _TOP_LEVEL.search(stack.partition("\n")[0]):
        return Severity.UNCAUGHT
    if not origin and _IGNORED.search(headline):
        return Severity.HARMLESS
    said = f"{headline} {origin.decode(errors='replace')}"
    in_the_front_end = b"APIServer" in writer or _REQUEST.search(stack)
    if _UTILITY_CALL.match(headline) or _REQUEST.search(said) or (serving and in_the_front_end):
        return Severity.REQUEST
    return Severity.DOUBTFUL
