"""Unwrap a chain of exceptions down to the one that matters, and name it."""

import re
from dataclasses import replace

from vrepro.diagnose.line_patterns import death_by
from vrepro.diagnose.model import Finding, Kind, Tier
from vrepro.diagnose.patterns import NO_NVIDIA_DRIVER, OWN_OPEN_FILES, ROWS, Row, fill, match_message
from vrepro.diagnose.tracebacks import Frame, Raised, Traceback

_PACKAGE_FILE = re.compile(r".*(?:^|/)((?:vllm|aiter|vrepro_backends)/(?!.*-packages/).+\.py)$")
# Frames that only pass a call on.
_PLUMBING = re.compile(
    r"(?:^|/)(?:torch|triton|pydantic|numpy|ray|uvloop|zmq)/"
    r"|/lib(?:64)?/python[\d.]+/(?!(?:site|dist)-packages)|^<|aiter/jit/|torch_?inductor|torch_compile_cache"
    r"|vllm/(?:tracing|triton_utils)/|vrepro_backends/(?:emulation/|patching)"
)
_COMMON_NAMES = re.compile(
    r"forward\w*|__\w+__|<\w+>|wrapper|apply|run|main|build|load_weights|weight_loader"
)
_CLEAN_UP = re.compile(r"shutdown|close|clean_?up|__exit__|__aexit__|__del__|destroy")
_RELAY = re.compile(
    r"Worker failed with error '(.*?)(?:', please check the stack trace|$)|Call to \w+ method failed: (.*)",
    re.DOTALL,
)
# Raised and caught as a way to choose a path; the failure is what came after.
_CONTROL_FLOW = (
    "KeyError",
    "AttributeError",
    "ImportError",
    "NotFoundError",
    "StopIteration",
    "Empty",
    "TimeoutError",
    "CancelledError",
)
# These messages name their bug, wherever a release happens to raise them.
_SELF_EXPLAINING = re.compile(
    r"AttributeError: (?!'(?:NoneType|tuple|list|dict|str|int|Tensor)')|ImportError|ModuleNotFoundError"
    r"|NameError|TypeError: [\w.<>]+\(\) "
)
_REFUSALS = ("ValueError", "NotImplementedError", "AssertionError", "RuntimeError", "ArgumentTypeError")
_CHECKS_CONFIG = re.compile(
    r"vllm/(?:config(?:/|\.py)|engine/arg_utils|.*/cli_args|.*argparse_utils|model_executor/models/config)"
    r"|:(?:check_and_update_config|get_attn_backend_cls|_?verify_\w+|check_if_supports_dtype)$"
)
_UNSUPPORTED = re.compile(
    r"not (?:currently |yet )?(?:support|compatible|divisible)|unsupported|incompatible|only support"
    r"|requires?\b|cannot be (?:used|enabled)|\s--[a-z]",
    re.IGNORECASE,
)
_RUNS_THE_MODEL = re.compile(r"forward|execute_model|_dummy_run|load_weights")
_COMPUTES = re.compile(r"vllm/(?:model_executor|models|attention|v1/attention|kernels|_\w+_ops)")
_OUR_CLIENTS = re.compile(r"/(?:lm_eval|vrepro/(?:node|steps))/")
_ADVICE = re.compile(r" \[type=\w+, input_value.*| Did you mean:? .*| \(/[^)]*\)$")
_SENTENCE_END = re.compile(r"(?<=[a-z)\]'\d]{2}[.!]) +(?=[A-Z])(?!Reason)")
_KERNEL = re.compile(r"^def (\w+)\(|^(?:[\w.]+ = )?(?:\w+\.)*(\w+)\[.{1,80}\]\(", re.MULTILINE)


def explain_traceback(traceback: Traceback) -> Finding:
    chain = traceback.chain
    judged = [_judge(raised, traceback.serving) for raised in chain]
    frames = [frame for raised in reversed(chain) for frame in raised.frames()]
    files = tuple(dict.fromkeys(found[1] for f in reversed(frames) if (found := _PACKAGE_FILE.match(f.file))))
    if _is_own_assertion(chain[-1]):
        return replace(judged[-1][1], files=files)
    root = _root(chain, [finding for _, finding in judged])
    finding = judged[root][1]
    # What the table knows beats a plain exception, and a fault of the machine beats all.
    known = [
        ((one.kind != "environment", one.tier, one.vague, place, _preference(one, index, root)), index, one)
        for index, (place, one) in enumerate(judged)
        if one.kind != "python_exception" and place is not None
        if one.tier < Tier.SILENCE or (one.tier is Tier.SILENCE and one.tier <= finding.tier)
    ]
    if known:
        _, index, finding = min(known)
        if finding.kind == "compile_failure" and index != root and "Compil" in chain[index].name:
            reason = _headline(chain[root])  # Triton's own error names the kernel, and its cause says why
            if reason.partition(": ")[2] not in finding.title:
                finding = replace(
                    finding, title=f"{finding.title}: {reason}", identity=f"{finding.identity} {reason}"
                )
    elif judged[-1][1].kind == "invalid_config":
        finding = judged[-1][1]
    elif root != len(chain) - 1 and chain[-1].link == "cause" and judged[-1][1].tier is Tier.ROOT:
        finding = replace(finding, title=f"{finding.title}, raised as {_headline(chain[-1])}")
    return replace(finding, files=files)


def own_frame(frames: list[Frame]) -> Frame | None:
    """The innermost frame that does more than pass a call on."""
    own = (frame for frame in reversed(frames) if not _PLUMBING.search(frame.file))
    return next(own, frames[-1] if frames else None)


def place_of(frame: Frame) -> str:
    """A function's name; files move between releases, so the file is added only to a common name."""
    if _COMMON_NAMES.fullmatch(frame.function) or not frame.function:
        return f"{frame.file.rpartition('/')[2]}:{frame.function}".rstrip(":")
    return frame.function


def _root(chain: list[Raised], findings: list[Finding]) -> int:
    best = min(finding.tier for finding in findings)
    candidates = [index for index, finding in enumerate(findings) if finding.tier == best]
    root = candidates.pop()
    for earlier in reversed(candidates):
        cleaning_up = any(_CLEAN_UP.search(frame.function) for frame in chain[root].frames())
        handled = chain[earlier + 1].link == "context" and chain[earlier].name.endswith(_CONTROL_FLOW)
        if handled and not cleaning_up:
            break
        root = earlier
    return root


def _preference(finding: Finding, index: int, root: int) -> int:
    """Among exceptions that match one row, the root is best, but for a build: its last names the kernel."""
    return -index if finding.kind == "compile_failure" or index != root else -99


def _is_own_assertion(raised: Raised) -> bool:
    """A script's own check, whose message may well quote some other error."""
    return raised.name == "AssertionError" and any(
        not _is_in_library(one.file) for one in raised.frames()[-1:]
    )


def _judge(raised: Raised, serving: bool) -> tuple[int | None, Finding]:
    """One exception's finding, and the place in the table of the row that it matched."""
    message = "\n".join(raised.message).strip()
    if relay := _RELAY.match(message):
        inner = Raised(name=raised.name, message=(relay[1] or relay[2] or "").split("\n"))
        if not _RELAY.match(inner.message[0]):
            place, finding = _judge(inner, serving)
            return place, replace(finding, tier=max(finding.tier, Tier.RELAYED))
    frames = raised.frames()
    frame = own_frame(frames)
    line = _headline(raised)
    known = None if _is_own_assertion(raised) else match_message(f"{raised.name}: {message}"[:6000])
    if known and frame and re.fullmatch(NO_NVIDIA_DRIVER, known[1][0]) and _COMPUTES.search(frame.file):
        known = None  # an op that asks for "cuda" by name, on a machine that has none, is the op's bug
    if known:
        row, found = known
        if row.pattern == OWN_OPEN_FILES and any(_OUR_CLIENTS.search(one.file) for one in frames):
            return 0, Finding("environment", f"{line}; raise `ulimit -n`", found[0])
        if row.kind == "environment" and found[0] not in line:
            # The line that holds the match says which file or device is meant.
            line = next((text.strip()[-240:] for text in raised.message if found[0] in text), line)
        title = fill(row.title or "{line}", found, line)
        identity = fill(row.identity, found, line) if row.identity else title
        finding = Finding(row.kind, title, identity, row.tier, row.vague, row.note)
        if row.pattern.startswith("Failed core"):
            finding = death_by(int(found[1][:4]), finding)
        return ROWS.index(row), _locate(finding, row, raised, frame)
    kind: Kind = "invalid_config" if not serving and _is_refusal(raised, frames) else "python_exception"
    if not message and frame and frame.source:
        line = f"{line}: {frame.source}"
    located = kind == "python_exception" and not _SELF_EXPLAINING.match(line)
    return None, _locate(Finding(kind, line, line), Row(kind, "", located=located), raised, frame)


def _locate(finding: Finding, row: Row, raised: Raised, frame: Frame | None) -> Finding:
    if frame is None or not row.located:
        return finding
    place = place_of(frame)
    title = f"{finding.title[:200]} (in {place})"
    if row.kind == "compile_failure" and (
        kernel := _KERNEL.search("\n".join([*raised.message, frame.source]))
    ):
        title = f"{finding.title[:200]} (kernel {kernel[1] or kernel[2]}, in {place})"
    frames = (*_own_callers(raised, frame), frame) if row.kind == "python_exception" else ()
    return replace(finding, title=title, identity=f"{place} {finding.identity}", frames=frames)


def _own_callers(raised: Raised, frame: Frame) -> list[Frame]:
    """A script or a test may make all its checks through one helper."""
    frames = [] if re.search("(^|/)(vllm|aiter)/", frame.file) else raised.frames()
    return [one for one in frames if one != frame and not _is_in_library(one.file)]


def _is_in_library(file: str) -> bool:
    is_installed = re.search(r"-packages/|/(?:_?pytest\w*|pluggy)/", file)
    return bool(is_installed or _PACKAGE_FILE.match(file) or _PLUMBING.search(file))


def _is_refusal(raised: Raised, frames: list[Frame]) -> bool:
    frame = own_frame(frames)
    if not frame or not raised.name.endswith(_REFUSALS) or "vllm/" not in frame.file:
        return False
    if _CHECKS_CONFIG.search(f"{frame.file}:{frame.function}") and raised.message[0]:
        return frame is frames[-1]
    deliberate = raised.name in ("ValueError", "NotImplementedError") and _UNSUPPORTED.search(
        raised.message[0]
    )
    return bool(deliberate) and not any(_RUNS_THE_MODEL.match(frame.function) for frame in frames)


def _headline(raised: Raised) -> str:
    """The exception's name and the part of its message that says what happened, without the advice."""
    lines = [text.strip() for text in raised.message if text.strip()] or [""]
    first = lines[0]
    if re.match(r"\d+ validation errors? for ", first):  # pydantic: the field, then the complaint
        details = [text for text in lines[1:3] if not text.startswith("For further")]
        first = ": ".join(details).replace("Value error, ", "") or first
    elif re.fullmatch(r"(?:\w+: )?at \d+:\d+:", first):  # Triton: the source, a caret, then the complaint
        carets = [index for index, text in enumerate(lines[:-1]) if text == "^"]
        first = lines[carets[0] + 1] if carets else ""
    elif first.endswith(":") and len(lines) > 1:
        first = f"{first} {lines[1]}"
    sentences = _SENTENCE_END.split(_ADVICE.sub("", first[:600]))
    said = sentences[0] if len(sentences[0]) >= 40 else " ".join(sentences[:2])
    return f"{raised.name.rpartition('.')[2]}: {said}".removesuffix(": ")
