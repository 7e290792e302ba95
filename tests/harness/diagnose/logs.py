"""The parts of made-up logs, in the shapes that vLLM and the layers beneath it print."""

SITE = "/opt/env/lib/python3.12/site-packages"
API, CORE = "(APIServer pid=70) ", "(EngineCore pid=81) "
STEP = [
    "vllm/v1/executor/multiproc_executor.py:worker_busy_loop",
    "vllm/v1/worker/gpu_worker.py:execute_model",
]
SERVE = ["vllm/entrypoints/cli/main.py:main", "vllm/entrypoints/cli/serve.py:cmd"]
BECAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
WHILE = "\nDuring handling of the above exception, another exception occurred:\n\n"


def worker(rank):
    return f"(Worker_TP{rank} pid={90 + rank}) "


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def logged(process, level, text, origin="core.py:10"):
    return prefixed(f"{process}{level} 03-04 05:06:07 [{origin}] ", text)


def traceback(frames, error, source="step()"):
    lines = ["Traceback (most recent call last):"]
    for number, frame in enumerate(frames):
        file, function = frame.split(":")
        path = file if file.startswith("/") else f"{SITE}/{file}"
        lines += [f'  File "{path}", line {40 + number}, in {function}', f"    {source}", "    ^^^^^^"]
    return "\n".join([*lines, error, ""])


def in_worker(error, *frames, rank=1, source="step()", before=""):
    text = "WorkerProc hit an exception.\n" + before + traceback([*STEP, *frames], error, source)
    return logged(worker(rank), "ERROR", text, "multiproc_executor.py:9")


def in_core(error, *frames, before=""):
    text = before + traceback(["vllm/v1/engine/core.py:run_engine_core", *frames], error)
    return logged(CORE, "ERROR", f"EngineCore encountered a fatal error.\n{text}")


def in_api(error, *frames, before=""):
    return prefixed(API, before + traceback([*SERVE, *frames], error))


def reply(status):
    return f'{API}INFO:     10.0.0.9:5000 - "POST /v1/completions HTTP/1.1" {status} Status\n'


def died(rank, code=""):
    code = f" (exit code: {code})" if code else ""
    return logged(
        CORE, "ERROR", f"Worker proc VllmWorker-{rank} died unexpectedly{code}, shutting down", "m.py:2"
    )


def in_request(error, headline="Error in chat completion stream generator."):
    frames = ["vllm/entrypoints/openai/serving.py:create", "vllm/tool_parsers/x.py:parse_call"]
    return logged(API, "ERROR", f"{headline}\n{traceback(frames, error)}", "serving.py:7")


BOOT = logged(API, "INFO", "vLLM API server version 0.31.0")
UP = BOOT + f"{API}INFO:     Application startup complete.\n" + reply(200)
WAIT = logged(CORE, "INFO", "No available shared memory broadcast block found in 60 seconds.")
SIGTERM = logged(API, "INFO", "[shutdown] API server: shutdown triggered")
DEAD = logged(
    API,
    "ERROR",
    "AsyncLLM output_handler failed.\n"
    + traceback(
        ["vllm/v1/engine/async_llm.py:output_handler"], "vllm.v1.engine.exceptions.EngineDeadError: x"
    ),
    "async_llm.py:3",
)
NO_BOOT = in_api(
    "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
)
PEER_GONE = in_worker(
    "RuntimeError: [/src/gloo/transport/tcp/pair.cc:5] Connection closed by peer [10.0.0.2]:4242", rank=0
)
FAULT = "Memory access fault by GPU node-4 (Agent handle: 0x1a2b) on address 0x7f00aa000. Reason: Unknown.\n"
QUEUE = ":0:rocdevice.cpp   :30: 123456 us:  Callback: Queue 0x7f0a00 aborting with error : "
WATCHDOG = (
    "[rank2]:[E304 05:06:07.1 ProcessGroupNCCL.cpp:6] [Rank 2] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=4, Timeout(ms)=600000) ran for 600001 milliseconds\n"
)
NCCL = "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"
OOM = "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB. GPU 1 has 9 GiB"
CAUGHT = traceback(["vllm/plugins/__init__.py:load"], "ModuleNotFoundError: No module named 'extra'")
