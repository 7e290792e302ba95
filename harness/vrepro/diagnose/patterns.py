"""What an error's message means, wherever it was printed. A new failure is one more row.

Rows are tried in order, against "ExceptionName: message", without regard to case.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from vrepro.diagnose.model import Kind, Tier


@dataclass(frozen=True)
class Row:
    kind: Kind
    pattern: str
    # Formatted with the pattern's groups, {0} being the whole match. Without one, the message is the title.
    title: str = ""
    identity: str = ""  # the same, for the signature; the title by default
    tier: Tier = Tier.ROOT
    located: bool = False  # whether the function that raised it tells one bug from another
    vague: bool = False
    note: str = ""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern, re.IGNORECASE)


_ILLEGAL = (
    r"illegal memory access|(?:hip|cuda)ErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS|misaligned address"
)
ILLEGAL_ACCESS = re.compile(_ILLEGAL, re.IGNORECASE)
NO_NVIDIA_DRIVER = r"Found no NVIDIA driver|Torch not compiled with CUDA"
_RUNTIME = r"\b(?:HIP|CUDA)(?: runtime| driver)? (?:error|failure)"
BLAS_ERROR = r"\b(?:rocBLAS|(?:roc|hip)BLASLt|(?:roc|hip)blaslt) error\b.{0,300}"
OVER_A_KERNELS_LIMIT = (
    r"(?:stack frame size|local memory) \(\d+\) exceeds limit(?: \(\d+\))? in (?:function )?\S+"
)
# A library of the build's own is named by its path, or is torch's.
MISSING_HOST_LIBRARY = (
    r"(?<![\w/.-])(lib(?!torch|c10|vllm|aiter)[\w+.-]{1,80}\.so[.\d]*): cannot open shared object file"
)
OWN_OPEN_FILES = r"Too many open files(?! in system)"
_TO_THE_STOP = r"([^\n.]{1,160})"

_RELAYS = [
    Row(
        "native_crash",
        r"Failed core proc\(s\): \{[^}]*: (-\d+)",
        "The engine process died unexpectedly",
        tier=Tier.SILENCE,
    ),
    Row(
        "native_crash",
        r"ActorDiedError|RayActorError|WorkerCrashedError|BrokenProcessPool",
        "A worker process died unexpectedly",
        tier=Tier.SILENCE,
    ),
    Row(
        "native_crash",
        r"Process \S+ \(PID: \d+\) died|Engine process (?:\(pid \d+\) )?died",
        "The engine process died unexpectedly",
        tier=Tier.SILENCE,
    ),
    Row(
        "native_crash",
        r"Engine(?:Dead|Generate)Error|Engine (?:core initialization|process) failed"
        r"|WorkerProc initialization failed"
        r"|^RuntimeError: (?:cancelled|Executor failed|Engine loop has died)"
        r"|See (?:the )?(?:root cause|stack trace)",
        "The engine process died unexpectedly",
        tier=Tier.ECHO,
    ),
    Row(
        "python_exception",
        r"failed to be inspected|Error raised in subprocess"
        r"|^[\w.]*(?:ExceptionGroup|RayTaskError|ChildFailedError|RemoteTraceback)"
        r"|CalledProcessError: Command '\[[^\]]{0,200}python"
        r"|^openai\.(?:InternalServer|APIConnection)|Server (?:exited unexpectedly|failed to start)",
        tier=Tier.ECHO,
    ),
]

_MACHINE = [
    Row(
        "environment", r"gated ?repo", "The model is in a gated repo: its access token is missing or refused"
    ),
    Row(
        "environment",
        r"\b(40[13]) (?:Client Error|Unauthorized|Forbidden)|Invalid (?:user token|credentials)"
        r"|NoCredentialsError",
        "Credentials are missing or refused: {0} (unauthorized)",
        "credentials",
    ),
    Row(
        "environment",
        r"No space left on device|Disk quota exceeded|Read-only file system|Address already in use"
        r"|EADDRINUSE|Too many open files in system|Permission denied|Input/output error|Stale file handle"
        r"|Cannot assign requested address|\[Errno 1\] Operation not permitted"
        r"|Not enough (?:free )?disk space|can't start new thread",
        "{0}: {line}",
        "{0}",
        located=True,
    ),
    Row(
        "environment",
        r"Error while (?:creating|attaching to) shared memory segment"
        r"|(?:insufficient|not enough) .{0,30}/dev/shm",
        "Too little shared memory in /dev/shm: {0}",
        "/dev/shm",
    ),
    Row(
        "environment",
        r"Free memory on device.{0,80} is less than desired",
        "Free memory on the GPU at startup is less than desired: other processes hold it",
    ),
    Row(
        "environment",
        r"Error in memory profiling\. Initial free memory",
        "Error in memory profiling: another process changed the GPU's free memory",
    ),
    Row(
        "environment",
        r"No (?:HIP|CUDA) GPUs are available|no (?:ROCm|CUDA)-capable device|(?:hip|cuda)ErrorNoDevice"
        rf"|Failed to infer device type|{NO_NVIDIA_DRIVER}|invalid device ordinal|Unable to open /dev/kfd"
        r"|driver version is insufficient|NVIDIA driver on your system is too old|busy or unavailable"
        r"|uncorrectable ECC error|AMDSMI_STATUS_(?:DRIVER_NOT_LOADED|NO_PERM)|NVMLError_\w+|0 active drivers"
        r"|lib(?:cuda|amdhip64|hsa-runtime64|nvidia-ml|drm\w*)\.so[.\d]*: cannot open shared object file"
        r"|(?:larger than|exceeds) the (?:total )?number of available GPUs|Failed to find C compiler"
        r"|rocminfo failed|version .GLIBC\w*_[\d.]+. not found",
        identity="{0}",
    ),
    Row("environment", MISSING_HOST_LIBRARY, "The host lacks the library {1}: {line}", "{1}"),
    Row(
        "environment",
        r"Temporary failure in name resolution|Name or service not known|Network is unreachable"
        r"|No route to host|CERTIFICATE_VERIFY_FAILED|couldn't connect to '?https?:|LocalEntryNotFoundError"
        r"|OfflineModeIsEnabled|429 (?:Client Error|Too Many)|HTTPSConnectionPool|RepositoryNotFoundError"
        r"|5\d\d Server Error.{0,80}https:",
        "A download failed: {0}: {line}",
        "{0}",
    ),
    Row(
        "environment",
        r"SafetensorError: .{0,60}(?:header|incomplete)|PytorchStreamReader failed"
        r"|Invalid repository ID or local dir|Repo id must be in the form"
        r"|is not a local folder and is not a valid model"
        r"|No such file or directory: \S{1,300}\.(?:safetensors|gguf)",
        identity="{0}",
    ),
]

_MEMORY = [
    # The limit is per process, so the build used it up. A leak surfaces at whichever call comes next.
    Row("python_exception", OWN_OPEN_FILES, "Out of file descriptors: {line}", "{0}"),
    Row(
        "out_of_memory",
        r"No available memory for the cache blocks",
        "Out of memory: no available memory for the cache blocks of the KV cache",
    ),
    Row(
        "out_of_memory",
        r"node (?:was )?running low on memory|ray\.exceptions\.OutOfMemoryError",
        "Host out of memory: Ray killed a worker, as the node was running low on memory",
        "host",
    ),
    Row(
        "out_of_memory",
        r"(?:HIP|CUDA)[\w :'\[\],]{0,30}out of memory|OutOfMemoryError|ErrorOutOfMemory|ErrorMemoryAllocation"
        r"|CUDA_ERROR_OUT_OF_MEMORY|BLAS_STATUS_ALLOC_FAILED|Failed to (?:CUDA|HIP) (?:c|m)alloc",
        "GPU out of memory",
        located=True,
    ),
    Row(
        "out_of_memory",
        r"^[\w.]*MemoryError|Cannot allocate memory|can't allocate memory|std::bad_alloc",
        "Host out of memory: {0}",
        "host",
        located=True,
    ),
]

_GPU = [
    Row("gpu_memory_fault", r"\bMemoryCheckError: ([^\n]+)", "{1}"),  # from the described GPU
    # The runtime reports these at some later call, so where they surface says nothing about the bug.
    Row(
        "gpu_memory_fault",
        _ILLEGAL,
        "GPU memory access fault: an illegal memory access was encountered",
        note="kernel",
    ),
    Row(
        "gpu_memory_fault",
        r"HSA_STATUS_ERROR_MEMORY_(?:APERTURE_VIOLATION|FAULT)",
        "GPU memory access fault: {0} (memory aperture violation)",
        note="kernel",
    ),
    Row(
        "gpu_hang",
        r"GPU Hang|the launch timed out and was terminated|ErrorLaunchTimeOut",
        "GPU hang",
        note="kernel",
    ),
    Row(
        "out_of_memory",
        r"HSA_STATUS_ERROR_OUT_OF_RESOURCES.{0,300}Available Free mem : \d{1,3} MB",
        "GPU out of memory: HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    ),
    Row("gpu_error", r"(HSA_STATUS_ERROR\w*)(?:: ([^\n.]{1,120}))?", "GPU error: {0}", "{1}", note="kernel"),
    Row(
        "gpu_error",
        r"operation failed due to a previous error during capture|unspecified launch failure"
        r"|ErrorLaunchFailure",
        "GPU error: {0}",
        vague=True,
    ),
    Row(
        "gpu_error",
        r"operation not permitted (?:when stream is capturing|on an event last recorded in a capturing \w+)"
        r"|device-side assert triggered|an illegal instruction was encountered",
        "GPU error: {0}",
    ),
    Row(
        "gpu_error",
        r"(?:hip|cu|roc)BLAS(?:LT)?_STATUS_(?!SUCCESS)\w+",
        "GPU error: {0}",
        located=True,
        vague=True,
    ),
    Row("gpu_error", rf"{BLAS_ERROR}|use hipBLASLt on an? unsupported architecture", "GPU error: {0}"),
]

_COLLECTIVES = [
    Row(
        "collective_failure",
        r"Watchdog caught collective operation timeout.{0,80}?OpType=_?(\w+)",
        "Watchdog timeout in the collective {1}",
        tier=Tier.SYMPTOM,
    ),
    Row(
        "collective_failure",
        r"Connection (?:closed|reset) by (?:remote )?peer.{0,9}(?:\[|This is typically)"
        r"|gloo.{0,200}(?:closed|reset) by|remote process exited|ncclRemoteError"
        r"|[NR]CCL communicator was aborted|DistNetworkError.{0,60}(?:recv|reset)"
        r"|TCPStore.{0,200}(?:Broken pipe|shut down too early)",
        "A Gloo or NCCL peer went away: connection closed by peer ({0})",
        "peer went away",
        tier=Tier.VICTIM,
    ),
    Row(
        "collective_failure",
        r"gloo.{0,200}Timed out waiting \d+ms for (\w+)",
        "Gloo timeout: timed out waiting for a {1} operation",
        tier=Tier.SYMPTOM,
        located=True,
    ),
    Row(
        "collective_failure",
        r"[NR]CCL error(?: in: \S+,|:) ([a-z][a-z ]{3,60}[a-z])",
        "NCCL error: {1}",
        tier=Tier.SYMPTOM,
        note="collective",
    ),
    Row(
        "collective_failure",
        r"Dist(?:Backend|Network|Store)Error|\bnccl[A-Z]\w+Error|\b[NR]CCL (?:error|timeout)|gloo/"
        r"|Gloo connect|ProcessGroupNCCL's watchdog got stuck|client socket has (?:timed out|failed)"
        r"|waiting for clients",
        tier=Tier.SYMPTOM,
    ),
]

_BUILDS = [
    Row("compile_failure", OVER_A_KERNELS_LIMIT, "A kernel is too large: {0}"),
    Row(
        "compile_failure",
        r"(?:failed jit build \[|Error building extension '|\bbuild \[(?=\w+\].{0,300}failed)"
        r"|No module named '(?:aiter\.jit\.|(?=module_)))(\w+)",
        "JIT build of {1} failed",
        note="compiler",
    ),
    Row(
        "compile_failure",
        r"out of resource: ([a-z ]{1,30}), Required",
        "Triton OutOfResources: out of resource: {1}",
        located=True,
    ),
    Row(
        "compile_failure",
        r"PassManager::run failed|LLVM ERROR|triton\.[\w.]*(?:Compil|Unsupported|PTXAS)\w+|^CompilationError"
        r"|InductorError|CppCompileError|LoweringException|BackendCompilerFailed|NoValidChoicesError"
        r"|ninja: build stopped|Ninja build failed"
        r"|Command '.{0,200}\b(?:hipcc|nvcc|gcc|ninja|clang|ld\.lld)\b",
        located=True,
        note="compiler",
    ),
]

_OTHERS = [
    Row("gpu_error", r"\[HIP error\]\(([^)]{1,160})\)", "GPU error: {1}"),
    Row(
        "gpu_error",
        rf"(?:{_RUNTIME}|Triton Error \[(?:HIP|CUDA)\]):? +(?:Code: \d+, Messs?age: )?'?{_TO_THE_STOP}",
        "GPU error: {1}",
        located=True,
    ),
    Row(
        "gpu_error",
        r"\b(?:hip|cuda)Error[A-Z]\w+|CUDA_ERROR_\w+|miopenStatus\w+",
        "GPU error: {0}",
        located=True,
    ),
    Row(
        "stall",
        r"RPC call to (\w+) timed out",
        "No progress: the RPC call to {1} timed out",
        tier=Tier.SILENCE,
        note="lock",
    ),
    Row(
        "stall",
        r"Timed out waiting for engines?\b[^\n.]{0,80}|RayChannelTimeoutError|Engine iteration timed out"
        r"|Did not receive response from front-end|No heartbeat received",
        "No progress: {0}",
        tier=Tier.SILENCE,
        note="lock",
    ),
    Row(
        "stall",
        r"^[\w.]*TimeoutError: ?$",
        "No progress: a wait timed out (TimeoutError)",
        tier=Tier.SILENCE,
        located=True,
    ),
    Row(
        "invalid_config",
        r"max seq len.{0,300}KV cache|KV cache is needed, which is larger",
        "The model's max seq len (max_model_len) is more than the KV cache can hold",
    ),
    Row(
        "invalid_config",
        r"is not valid for this configuration|No valid attention backend found"
        r"|validation errors? for \w*Config|must be divisible by (?:the )?(?:tensor|pipeline)"
        r"|are not supported for now|User-specified max_model_len"
        r"|Transformers does not recognize this architecture|trust_remote_code=True"
        r"|Unknown quantization method",
    ),
    Row(
        "python_exception",
        r"nixlRemoteDisconnectError|NIXL_ERR_REMOTE_DISCONNECT|the remote engine is gone"
        r"|MoRIIO READ (?:barrier )?failed|RDMA transfer (?:failed|timed out)",
        "A KV transfer lost its peer: {line}",
        "a KV transfer lost its peer",
        tier=Tier.VICTIM,
    ),
    Row(
        "python_exception",
        r"^(?:BrokenPipeError|EOFError|ConnectionResetError|ConnectionRefusedError|zmq\.error\.ContextTerminated)",
        tier=Tier.VICTIM,
        located=True,
    ),
]

ROWS = [*_RELAYS, *_MACHINE, *_MEMORY, *_GPU, *_COLLECTIVES, *_BUILDS, *_OTHERS]


def match_message(message: str) -> tuple[Row, re.Match[str]] | None:
    # Lines further down may be some wrapper's remarks, which must not turn a cause into an echo.
    head = "\n".join(message.split("\n", 2)[:2])
    for row in ROWS:
        if found := row.regex.search(head if row.tier is Tier.ECHO else message):
            return row, found
    return None


def fill(template: str, found: re.Match[str], line: str) -> str:
    """A row's title or identity. `{line}` is the message, which then need not repeat the match."""
    if template.endswith("{0}: {line}") and found[0] in line:
        template = template.replace("{0}: ", "")
    return template.format(found[0], *(group or "" for group in found.groups()), line=line)
