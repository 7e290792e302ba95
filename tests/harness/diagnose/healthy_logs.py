"""Logs that look alarming and show no failure."""

from tests.harness.diagnose.logs import (
    API,
    BOOT,
    CAUGHT,
    DEAD,
    FAULT,
    PEER_GONE,
    SERVE,
    SIGTERM,
    STEP,
    UP,
    WAIT,
    died,
    in_request,
    logged,
    prefixed,
    reply,
    traceback,
    worker,
)

HEALTHY = {
    "empty": "",
    "warning with a traceback": UP + logged(API, "WARNING", f"Warm-up failed\n{CAUGHT}"),
    "error with a traceback at boot": logged(API, "ERROR", f"Plugin failed\n{CAUGHT}") + UP,
    "caught, and still booting": BOOT
    + logged(API, "ERROR", f"Plugin failed\n{CAUGHT}")
    + BOOT.replace("vLLM", "x"),
    "a helper process died": BOOT + traceback(["cpuinfo/c.py:<module>"], "OSError: no flags") + UP,
    "a side thread died": UP
    + "Exception in thread Thread-1:\n"
    + traceback(["vllm/usage.py:report"], "KeyError: 1"),
    "ignored at exit": UP + "Exception ignored in: <function X.__del__>\n" + CAUGHT,
    "rejected request": UP
    + in_request("ValueError: too long", "Error in preprocessing prompt inputs")
    + reply(400),
    "rejected stream": UP + reply(200) + in_request("vllm.exceptions.VLLMValidationError: too long"),
    "rejection quoting a fault": UP
    + in_request(f"ValueError: bad input {FAULT}", "Bad request")
    + reply(400),
    "missing adapter": UP
    + logged(
        worker(0),
        "ERROR",
        "WorkerProc hit an exception.\n"
        + traceback([STEP[0], "vllm/lora.py:add_lora"], "ValueError: no adapter"),
    )
    + reply(404),
    "prompt over several lines": UP
    + logged(API, "INFO", f"The user wrote:\n{FAULT}{CAUGHT}GPU KV cache size"),
    "a client prints a prompt": UP
    + f"Prompt: 'why {FAULT.strip()}', Generated text: 'Fatal Python error: Aborted'\n",
    "a script searches the log": UP + "+ grep -c 'Memory access fault by GPU' server.log\n",
    "slow first build": BOOT + "[aiter] start build [module_moe] under /b\n" + WAIT * 9,
    "slow boot": BOOT + "[aiter] waiting for baton release at /b/lock_x\n" + WAIT * 9 + UP,
    "slow compilation": BOOT + WAIT * 4 + logged(worker(0), "INFO", "torch.compile takes 250.1 s in total"),
    "a client's own error": UP
    + traceback(["/c/client.py:<module>"], "openai.BadRequestError: Error code: 400"),
    "one long step": UP + WAIT,
    "a helper crashed": BOOT + "Segmentation fault (core dumped)\n/bin/sh: 1: python: not found\n" + UP,
    "a broken logging call": UP
    + "Call stack:\n"
    + traceback(["vllm/v1/engine/core.py:run_engine_core"], "Message: 'x'").partition("\n")[2],
    "an offline script ends": "Processed prompts: 100%|##| 4/4 [00:01<00:00]\n"
    + logged("", "ERROR", "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client."),
    "nccl chatter": BOOT + "n1:9:9 [0] NCCL WARN Missing iommu=pt, which may hang or fail\n" + UP,
    "sigterm": UP + SIGTERM + died(0) + PEER_GONE + DEAD + "terminate called without an active exception\n",
    "ctrl-c": UP + "^C" + prefixed(API, traceback(SERVE, "KeyboardInterrupt")) + died(0),
    "ctrl-c at boot": BOOT + prefixed(API, traceback(SERVE, "KeyboardInterrupt")),
}
