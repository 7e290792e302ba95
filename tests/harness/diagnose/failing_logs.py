"""One log for each way to fail. A new row in the pattern tables gets one here."""

from dataclasses import dataclass

from tests.harness.diagnose.logs import (
    API,
    BECAUSE,
    BOOT,
    CAUGHT,
    CORE,
    DEAD,
    FAULT,
    NCCL,
    NO_BOOT,
    OOM,
    PEER_GONE,
    QUEUE,
    SERVE,
    SIGTERM,
    SITE,
    UP,
    WAIT,
    WATCHDOG,
    WHILE,
    died,
    in_api,
    in_core,
    in_request,
    in_worker,
    logged,
    prefixed,
    reply,
    traceback,
    worker,
)


@dataclass(frozen=True)
class Failure:
    log: str
    kind: str
    title: str  # a part of it
    fatal: bool = True


_KV_LOAD_FAILED = logged(CORE, "ERROR", "Failing 1 request(s) due to KV load failure (failure_policy=fail)")


def _in_connector(error):
    frames = ["vllm/distributed/kv_transfer/kv_connector/v1/nixl/worker.py:handshake"]
    return logged(CORE, "ERROR", f"NIXL transfer failure: handshake_failed\n{traceback(frames, error)}")


FAILURES = {
    "a KV load that failed": Failure(
        UP + _KV_LOAD_FAILED + reply(500), "python_exception", "KV load failed", fatal=False
    ),
    "a KV load that failed for a reason": Failure(
        UP + _in_connector("AssertionError: block sizes differ") + _KV_LOAD_FAILED + reply(500),
        "python_exception",
        "block sizes differ",
        fatal=False,
    ),
    "the router's 500": Failure(
        UP + "2027-01-02 17:04:13 ERROR vllm_router_rs: Prefill request failed to 10.0.0.2:8100: closed\n",
        "python_exception",
        "could not reach a server",
        fatal=False,
    ),
    "a transfer whose peer is gone": Failure(
        UP + in_core("nixl._bindings.nixlRemoteDisconnectError: NIXL_ERR_REMOTE_DISCONNECT"),
        "python_exception",
        "lost its peer",
    ),
    "driver fault after its victim": Failure(
        UP + PEER_GONE + FAULT + died(1), "gpu_memory_fault", "access fault"
    ),
    "fault with a reason": Failure(
        UP + FAULT.replace("Unknown", "Write access to a read-only page"),
        "gpu_memory_fault",
        "read-only page",
    ),
    "fault with its kernel": Failure(
        UP + "Kernel Name: gather_rows\n" + FAULT, "gpu_memory_fault", "gather_rows"
    ),
    "illegal access": Failure(
        UP + in_worker("torch.AcceleratorError: HIP error: an illegal memory access was encountered") + DEAD,
        "gpu_memory_fault",
        "illegal memory access",
    ),
    "aperture violation": Failure(
        UP + QUEUE + "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION: beyond the largest address. code: 0x29\n",
        "gpu_memory_fault",
        "APERTURE_VIOLATION",
    ),
    "queue abort after a vague error": Failure(
        UP
        + in_worker("RuntimeError: CUDA error: unspecified launch failure")
        + QUEUE
        + "HSA_STATUS_ERROR_EXCEPTION: A hardware exception. code: 0x1016\n",
        "gpu_error",
        "HSA_STATUS_ERROR_EXCEPTION",
    ),
    "no kernel for the GPU": Failure(
        BOOT + in_worker("RuntimeError: HIP error: invalid device function", "vllm/_custom_ops.py:rms_norm"),
        "gpu_error",
        "invalid device function (in rms_norm)",
    ),
    "blas": Failure(
        BOOT + in_worker("RuntimeError: CUDA error: HIPBLAS_STATUS_INTERNAL_ERROR when calling x"),
        "gpu_error",
        "HIPBLAS_STATUS_INTERNAL_ERROR",
    ),
    "hip error inside aiter": Failure(
        BOOT
        + "[AITER] /src/k.h:7 fail to call hipModuleLoad(m) ---> [HIP error](file not found)\n"
        + died(0),
        "gpu_error",
        "file not found",
    ),
    "hang": Failure(
        UP + WAIT + "HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang\n", "gpu_hang", "hang"
    ),
    "memory in the indexer": Failure(
        UP + in_worker(OOM, "vllm/a.py:logits") + DEAD, "out_of_memory", "logits"
    ),
    "memory in the experts": Failure(
        UP + in_worker(OOM, "vllm/a.py:experts") + DEAD, "out_of_memory", "experts"
    ),
    "no room for a cache": Failure(
        BOOT + in_core("ValueError: No available memory for the cache blocks. Try more.") + NO_BOOT,
        "out_of_memory",
        "cache blocks",
    ),
    "host memory, told last": Failure(
        UP + died(3) + DEAD + "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.\n",
        "out_of_memory",
        "OOM killer",
    ),
    "watchdog after a time-out": Failure(
        UP + in_core("TimeoutError: RPC call to execute_model timed out.") + WATCHDOG,
        "collective_failure",
        "ALLREDUCE",
    ),
    "nccl": Failure(BOOT + in_worker(NCCL) + NO_BOOT, "collective_failure", "unhandled system error"),
    "peer gone, and nothing else": Failure(UP + PEER_GONE + DEAD, "collective_failure", "closed by peer"),
    "exception after its victims": Failure(
        UP + WATCHDOG + PEER_GONE + in_worker("KeyError: 'scale'", "vllm/q.py:dequantize", rank=3),
        "python_exception",
        "KeyError: 'scale' (in dequantize)",
    ),
    "one bare assertion": Failure(
        UP + in_worker("AssertionError", "vllm/a.py:build", source="assert heads == 16"),
        "python_exception",
        "assert heads == 16",
    ),
    "another bare assertion": Failure(
        UP + in_worker("AssertionError", "vllm/a.py:build", source="assert not causal"),
        "python_exception",
        "not causal",
    ),
    "error during clean-up": Failure(
        UP
        + in_core(
            "AttributeError: 'Core' object has no attribute 'pool'",
            "vllm/b.py:shutdown",
            before=traceback(["vllm/s.py:schedule"], "IndexError: pop from empty list") + WHILE,
        ),
        "python_exception",
        "pop from empty list",
    ),
    "error after a handled miss": Failure(
        UP + in_core("TypeError: bad plan", before=traceback(["vllm/s.py:cached"], "KeyError: 7") + WHILE),
        "python_exception",
        "bad plan",
    ),
    "carried by ray": Failure(
        UP
        + in_core(
            "ray.exceptions.RayTaskError(ZeroDivisionError): ray::Worker.run() (pid=5, ip=10.0.0.2)\n"
            + traceback(["vllm/moe.py:route"], "ZeroDivisionError: division by zero").partition("\n")[2]
        ),
        "python_exception",
        "ZeroDivisionError: division by zero (in route)",
    ),
    "carried by a subprocess": Failure(
        BOOT
        + logged(
            API,
            "ERROR",
            "Error in inspecting model architecture 'X'\n"
            + traceback(["vllm/registry.py:inspect"], "RuntimeError: Error raised in subprocess:")
            + traceback(
                ["vllm/x.py:<module>"], "ImportError: cannot import name 'rope' from 'lib' (/a/b/lib.py)"
            ),
        )
        + in_api(
            "pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "  Value error, Model architectures ['X'] failed to be inspected."
        ),
        "python_exception",
        "cannot import name 'rope'",
    ),
    "only relayed": Failure(
        UP + in_core("RuntimeError: Worker failed with error 'shapes differ', please check the stack trace"),
        "python_exception",
        "shapes differ",
    ),
    "caught first, fatal later": Failure(
        BOOT
        + logged(API, "ERROR", f"Plugin failed\n{CAUGHT}")
        + in_worker("NameError: name 'q' is not defined"),
        "python_exception",
        "name 'q'",
    ),
    "a request that got a 500": Failure(
        UP + in_request("KeyError: 'name'", "Error in handler") + reply(500) + reply(200),
        "python_exception",
        "KeyError: 'name' (in parse_call)",
        fatal=False,
    ),
    "unhandled in the web server": Failure(
        UP
        + reply(500)
        + f"{API}ERROR:    Exception in ASGI application\n"
        + prefixed(
            API, traceback(["starlette/r.py:app", "vllm/entrypoints/x.py:render"], "TypeError: no len")
        )
        + reply(200),
        "python_exception",
        "no len",
        fatal=False,
    ),
    "killed, after its victim": Failure(UP + PEER_GONE + died(1, -9) + DEAD, "native_crash", "SIGKILL"),
    "engine gone without a word": Failure(
        BOOT + prefixed(API, CAUGHT) + UP + DEAD + f"{API}INFO:     Shutting down\n", "native_crash", "died"
    ),
    "segfault by exit code": Failure(
        BOOT + NO_BOOT.replace("{}", "{'Core': -11}"), "native_crash", "Segmentation"
    ),
    "segfault with a stack": Failure(
        UP + "Fatal Python error: Segmentation fault\n\nCurrent thread 0x7f01 (most recent call first):\n"
        f'  File "{SITE}/torch/_ops.py", line 3 in __call__\n  File "{SITE}/vllm/ops.py", line 4 in top_k\n'
        + died(0),
        "native_crash",
        "in top_k",
    ),
    "bus error from the shell": Failure(
        BOOT + "run.sh: line 4:   512 Bus error               (core dumped) vllm serve m\n",
        "native_crash",
        "Bus error",
        fatal=False,
    ),
    "c++ exception": Failure(
        UP
        + "terminate called after throwing an instance of 'std::out_of_range'\n  what():  map::at\n"
        + died(0),
        "native_crash",
        "map::at",
    ),
    "triton source error": Failure(
        BOOT
        + in_worker(
            "triton.compiler.errors.CompilationError: at 9:4:\ndef _scale_rows(x):\n x.foo\n ^\nno foo",
            "vllm/k.py:scale",
            "triton/compiler/compiler.py:compile",
        ),
        "compile_failure",
        "no foo (kernel _scale_rows",
    ),
    "triton error with a cause": Failure(
        BOOT
        + in_worker(
            "triton.compiler.errors.CompilationError: at 2:4:\ndef _pad(x):\n tl.arange(0, 3)\n ^",
            before=traceback(["triton/language/core.py:arange"], "ValueError: no power of two") + BECAUSE,
        ),
        "compile_failure",
        "(kernel _pad, in execute_model): ValueError: no power of two",
    ),
    "no access to the device": Failure(
        "Unable to open /dev/kfd read-write: Permission denied\n"
        + in_api("RuntimeError: Failed to infer device type"),
        "environment",
        "/dev/kfd read-write: Permission denied; then RuntimeError: Failed to infer",
    ),
    "triton pass": Failure(
        BOOT
        + "k.py:3:0: note: Pipeline failed while executing [`Fold` on 'tt.func' operation: @_conv]\n"
        + in_worker(
            "RuntimeError: PassManager::run failed", "vllm/k.py:conv", "triton/backends/amd/c.py:make"
        ),
        "compile_failure",
        "@_conv",
    ),
    "aiter build": Failure(
        BOOT
        + in_worker("RuntimeError: [aiter] build [module_norm] under /b/module_norm failed !!!")
        + NO_BOOT,
        "compile_failure",
        "module_norm",
    ),
    "bad choice": Failure(
        "vllm serve: error: argument --dtype: invalid choice: 'fp7' (choose from 'auto')\n",
        "invalid_config",
        "--dtype",
    ),
    "pydantic refusal": Failure(
        BOOT
        + in_api(
            "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
            "  Value error, 12 heads cannot be split over 8 ranks. [type=value_error, input_value=Args()]"
        ),
        "invalid_config",
        "heads cannot be split",
    ),
    "too long for the cache": Failure(
        BOOT
        + in_core(
            "ValueError: To serve one request with the model's max seq len (9), 4 GiB KV cache is needed"
        ),
        "invalid_config",
        "max seq len",
    ),
    "refused by the platform": Failure(
        BOOT
        + in_core(
            "ValueError: marlin is not supported on ROCm.", "vllm/platforms/rocm.py:verify_quantization"
        ),
        "invalid_config",
        "marlin",
    ),
    "full disk inside a compiler's error": Failure(
        BOOT
        + in_worker("torch._inductor.exc.InductorError: OSError: [Errno 28] No space left on device: '/c/k'"),
        "environment",
        "No space left",
    ),
    "small /dev/shm behind nccl": Failure(
        BOOT
        + "n1:9 NCCL WARN Error while attaching to shared memory segment /dev/shm/nccl-a (size 9)\n"
        + in_worker(NCCL),
        "environment",
        "/dev/shm",
    ),
    "permissions behind a wrapper": Failure(
        BOOT
        + in_api(
            "RuntimeError: cannot load the model",
            before=traceback(["hub/f.py:lock"], "PermissionError: [Errno 13] Permission denied: '/m/x'")
            + BECAUSE,
        ),
        "environment",
        "Permission denied",
    ),
    "port taken, in one line": Failure(
        BOOT + "ERROR:    [Errno 98] error while attempting to bind on '::': address already in use\n",
        "environment",
        "already in use",
    ),
    "remarks after a bare traceback": Failure(
        traceback(SERVE, "TypeError: odd") + "+ rm x\nrm: Permission denied\nServer failed to start\n",
        "python_exception",
        "odd",
    ),
    "killed at boot, after a caught error": Failure(
        CAUGHT + BOOT + "Killed\n", "native_crash", "SIGKILL", fatal=False
    ),
    "heap corruption": Failure(
        UP + "double free or corruption (out)\n" + died(1, -6), "native_crash", "double free"
    ),
    "no GPU": Failure(
        BOOT + in_core("RuntimeError: No HIP GPUs are available"), "environment", "No HIP GPUs"
    ),
    "rendezvous port": Failure(
        BOOT
        + in_core(
            "torch.distributed.DistNetworkError: failed to listen. name: EADDRINUSE, address already in use"
        ),
        "environment",
        "address already in use",
    ),
    "silent workers": Failure(UP + WAIT * 3 + SIGTERM + DEAD, "stall", "broadcast block", fatal=False),
    "stale build lock": Failure(
        BOOT + f"{worker(0)}[aiter] waiting for baton release at /b/lock_module_moe\n" + WAIT * 4,
        "stall",
        "lock_module_moe",
        fatal=False,
    ),
    "time-out, then killed": Failure(
        UP + in_core("TimeoutError: RPC call to sample_tokens timed out.") + died(0), "stall", "sample_tokens"
    ),
    "a missing host library": Failure(
        BOOT
        + in_api("ImportError: libmpi_cxx.so.40: cannot open shared object file: No such file or directory"),
        "environment",
        "lacks the library libmpi_cxx.so.40",
    ),
    "a host library that the loader misses": Failure(
        "python3: error while loading shared libraries: libnuma.so.1: cannot open shared object file: No\n",
        "environment",
        "libnuma.so.1",
        fatal=False,
    ),
    "a missing library of the build's own": Failure(
        BOOT + in_api(f"OSError: {SITE}/aiter/libmha.so: cannot open shared object file: No such file"),
        "python_exception",
        "libmha.so",
    ),
    "leaked file descriptors": Failure(
        UP + in_core("OSError: [Errno 24] Too many open files: '/dev/null'", "vllm/v1/x.py:step") + DEAD,
        "python_exception",
        "Too many open files",
    ),
    "the machine's file table is full": Failure(
        UP + in_core("OSError: [Errno 23] Too many open files in system"), "environment", "in system"
    ),
    "a full file system is named": Failure(
        BOOT + "n:1:1 [0] NCCL WARN could not extend /dev/shm/nccl-Ab: No space left on device\n" + NO_BOOT,
        "environment",
        "/dev/shm/nccl-Ab",
    ),
    "a full file system is named further down": Failure(
        BOOT + in_core("RuntimeError: the build failed\nld: cannot write /scratch/a.o: Disk quota exceeded"),
        "environment",
        "/scratch/a.o",
    ),
    "hipBLASLt has no kernels": Failure(
        BOOT + "rocblaslt error: Could not load /r/TensileLibrary_lazy_gfx90a.dat\n" + NO_BOOT,
        "gpu_error",
        "TensileLibrary_lazy_gfx90a",
    ),
    "device-side assertion": Failure(
        UP + "/s/k.hip:7: void pick_rows(T *) [T = float]: Device-side assertion `i < n' failed.\n" + died(0),
        "gpu_error",
        "assertion `i < n' failed in pick_rows",
    ),
    "a native assertion over several lines": Failure(
        BOOT + "python: /s/Map.h:9:\nV &Map::at(K) [K = int]:\nAssertion `found' failed.\n" + died(0),
        "native_crash",
        "Assertion `found' failed",
    ),
    "AITER's kernel look-up without its prefix": Failure(
        BOOT + "get_heuristic_kernel_mla: cannot get heuristic kernel! q_type:bf16 gqa:4\n",
        "native_crash",
        "get_heuristic_kernel_mla: cannot get heuristic kernel",
        fatal=False,
    ),
    "stack frame too large": Failure(
        BOOT + "error: k.py:5:0: stack frame size (9000) exceeds limit (8000) in function 'wide'\n" + NO_BOOT,
        "compile_failure",
        "stack frame size (9000) exceeds limit (8000) in function 'wide'",
    ),
    "an exception right after NCCL's warning": Failure(
        "n:1:1 [0] init.cc:9 NCCL WARN Duplicate GPU detected\nRuntimeError: NCCL error: invalid usage\n",
        "collective_failure",
        "invalid usage: Duplicate GPU",
        fatal=False,
    ),
    "prefixes shortened by hand": Failure(
        prefixed(
            "(EngineCore) ERROR ... [core.py:9] ",
            traceback(["vllm/v1/x.py:run_engine_core"], "KeyError: 'q'"),
        ),
        "python_exception",
        "KeyError: 'q'",
    ),
    "a segfault in a kernel that AITER compiled": Failure(
        "!!!!!!! Segfault encountered !!!!!!!\n"
        + "".join(
            f'  File "<unknown>", line 0, in {name}\n'
            for name in ("__restore_rt", f"pa_ragged_{'0f' * 16}", "ffi_call", "c10::Dispatcher::call()")
        ),
        "native_crash",
        "(SIGSEGV) in pa_ragged",
    ),
    "cut after the engine's last words": Failure(
        BOOT + logged("", "ERROR", "EngineCore failed to start.\n" + traceback(["vllm/a.py:load"], "")),
        "python_exception",
        "failed to start, and the log ends before the exception (the last frame is load)",
        fatal=False,
    ),
    "pytest's section": Failure(
        "==== FAILURES ====\n____ test_sum[2] ____\n\n    def test_sum(n):\n>       assert n == 3\n"
        "E       assert 2 == 3\n\ntests/test_a.py:4: AssertionError\n____ test_b ____\nE       KeyError: 1\n"
        "==== short test summary info ====\nFAILED tests/test_a.py::test_sum[2] - assert 2...\n",
        "python_exception",
        "AssertionError: assert 2 == 3 (in test_sum)",
        fatal=False,
    ),
    "pytest's summary": Failure(
        "FAILED test_a.py::TestGemm::test_wide[a b] - RuntimeError: HIP error: invalid device function\n",
        "gpu_error",
        "invalid device function (in test_wide)",
        fatal=False,
    ),
    "a server that dies under pytest": Failure(
        "==== FAILURES ====\n____ test_serve ____\nE       RuntimeError: Server exited unexpectedly.\n"
        "------ Captured stdout ------\n" + in_core("ZeroDivisionError: division by zero"),
        "python_exception",
        "ZeroDivisionError",
    ),
}
