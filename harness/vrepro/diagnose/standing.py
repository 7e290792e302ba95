"""What a traceback did to the server: most that are printed were caught and did nothing."""

import re
from enum import Enum

from vrepro.diagnose.tracebacks import Traceback


class Standing(Enum):
    FATAL = "ended the server"
    UNCAUGHT = "ended some process, perhaps only a helper"
    FAILED_REQUEST = "ended a request"
    REQUEST = "arose in a request; the reply's status will tell whose fault it was"
    DOUBTFUL = "was logged; it counts only if the server does not outlive it"
    BACKGROUND = "ended a thread or a task; it counts only if the server then dies or stalls"
    HARMLESS = "was ignored"


_IGNORED = re.compile(r"Exception ignored|\bWARN(?:ING)?\b|Warning: |[Ff]alling back|[Rr]etrying")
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


def standing(traceback: Traceback, serving: bool) -> Standing:
    headline, last = traceback.headline, traceback.chain[-1]
    stack = "\n".join(last.stack)
    if last.name.endswith(_INTERRUPTIONS) or (
        not traceback.origin and headline.startswith("Exception ignored")
    ):
        return Standing.HARMLESS
    if _DEATH.match(headline) or last.name.endswith("EngineDeadError"):
        return Standing.FATAL
    if _WORKER_CALL.match(headline) or "in worker_busy_loop" in stack:
        # A serving worker outlives a failed side call, such as loading a LoRA adapter.
        return Standing.FATAL if not serving or _MODEL_STEP.search(stack) else Standing.DOUBTFUL
    if _UNHANDLED_REQUEST.match(headline):
        rejected = "stream" in headline and last.name.endswith(_CLIENTS_FAULT)
        return Standing.REQUEST if rejected else Standing.FAILED_REQUEST
    if _MAIN_LOOP.search(stack):
        return Standing.FATAL
    if _BACKGROUND.search(headline) or "in _bootstrap_inner" in stack:
        return Standing.BACKGROUND
    if not traceback.origin and last.stack and _TOP_LEVEL.search(last.stack[0]):
        return Standing.UNCAUGHT
    if not traceback.origin and _IGNORED.search(headline):
        return Standing.HARMLESS
    said = f"{headline} {traceback.origin.decode(errors='replace')}"
    if _UTILITY_CALL.match(headline) or _REQUEST.search(said) or (serving and _REQUEST.search(stack)):
        return Standing.REQUEST
    return Standing.DOUBTFUL
