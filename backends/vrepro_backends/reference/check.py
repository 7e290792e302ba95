"""The whole check, from the first request to the report."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vrepro_backends.emulation import config as emulation
from vrepro_backends.miniature.config import (
    Config,
    UnsupportedModelError,
    first_of,
    overridden,
    quantization_of,
    text_part,
)

from . import traffic
from .protocol import CHUNK_TOKENS, trace_folder

if TYPE_CHECKING:
    from .compare import Distances
    from .trace import Trace

_FAR_SHORT = 1.0  # in logprob, of the best token
_MOST_FAR_SHORT = 0.2


@dataclass
class Report:
    reference: str | None = None
    """What the server was compared with, if with anything."""
    failure: str | None = None
    refusal: tuple[int, str] | None = None
    """The status and body of an answer that was an error."""
    untestable: str | None = None
    layer: int | None = None
    score: float | None = None
    accepted_drafts: int | None = None
    covered: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


def _model_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json", local_files_only=True)).parent


@contextlib.contextmanager
def _tracing() -> Iterator[Path | None]:
    """Gives the folder in which the trace lies afterwards."""
    if not (folder := trace_folder()):
        yield None
        return
    shutil.rmtree(kept := folder.with_suffix(".kept"), ignore_errors=True)
    folder.mkdir(exist_ok=True)
    try:
        yield kept
    finally:
        folder.rename(kept)


def _bits(config: Config, flags: dict[str, Any]) -> int:
    """The narrowest floats that the server may compute in, by its settings alone."""
    settings = json.dumps([quantization_of(config), flags.get("quantization")])
    if "fp4" in settings or '"num_bits": 4' in settings:
        return 4
    has_fp8_keys = str(flags.get("kv-cache-dtype")).startswith("fp8")
    # AITER may quantize MLA's projections whatever the checkpoint holds.
    return 8 if settings != "[{}, null]" or has_fp8_keys or first_of(config, "kv_lora_rank") else 16


def _distances(
    model: Any, sequences: list[traffic.Sequence], trace: "Trace | None", config: Config, bits: int
) -> tuple[list["Distances"], bool]:
    """Also whether they are layer by layer."""
    from . import compare

    if not trace:
        return compare.end_to_end(model, sequences, bits), False
    by_layer = compare.layer_by_layer(model, sequences, trace, first_of(config, "index_topk"))
    if by_layer[-2].score > 1:
        # If the reference comes nearer without the trace, vLLM's blocks do not end where transformers' do.
        whole = compare.end_to_end(model, sequences, min(bits, *trace.bits.values()))
        if whole[0].score <= 1 and 2 * whole[0].median_error < by_layer[-2].median_error:
            return whole, False
    return by_layer, True


def _compare(report: Report, folder: Path, config: Config, bits: int, *observed: Any) -> None:
    import transformers

    from . import model as reference

    try:
        model = reference.load(folder, config)
    except UnsupportedModelError as error:
        report.unchecked.append(
            f"The logprobs were compared with no reference: {error}. "
            "A sweep still compares them with its baseline."
        )
        return
    except reference.CannotLoadError as error:
        report.untestable = f"cannot compare with transformers: {error}"
        return
    sequences, trace = observed
    parts, is_by_layer = _distances(model, sequences, trace, config, bits)
    report.reference = f"transformers {transformers.__version__}"
    report.score = round(min(max(part.score for part in parts), 1e6), 3)
    if not is_by_layer:
        report.unchecked.append(
            "The layers could not be traced, so only the final logprobs were compared with transformers', "
            "within wider limits."
        )
    if wrong := next((part for part in parts if part.score > 1), None):
        report.failure, report.layer = (
            f"the output differs from transformers', first in {wrong.name}",
            wrong.layer,
        )
    report.lines = [line for part in ([wrong] if wrong else parts) for line in part.lines()]


def check(
    client: traffic.Client,
    flags: dict[str, Any],
    texts: list[str],
    seed: int,
    on_answered: Callable[[], object],
) -> Report:
    """`flags` are the server's. `on_answered` is called once the server has nothing more to do."""
    folder, report = _model_folder(client.model["root"]), Report()
    changes = flags.get("hf-overrides") or {}
    config = overridden(json.loads((folder / "config.json").read_bytes()), changes)
    has_window = text_part(config).get("use_sliding_window", True)
    span = first_of(config, *["sliding_window"] * has_window, "attention_chunk_size", "index_topk")
    chunk = flags.get("max-num-batched-tokens") or traffic.LONGEST_PROMPT
    # On a CPU the scheduler makes short chunks for us.
    is_on_cpu = emulation.is_emulated() and emulation.config().mode == "cpu"
    length = traffic.prompt_length(client, span, CHUNK_TOKENS if is_on_cpu else chunk)
    counters = ("prefix_cache_hits", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
    before = [client.counter(name) for name in counters]
    with _tracing() as traced:
        sequences = traffic.send(client, first_of(config, "vocab_size"), length, span, texts, seed)
    cached, drafts, accepted = (
        client.counter(name) - old for name, old in zip(counters, before, strict=True)
    )
    shortfalls = traffic.shortfalls_without_speculation(client, sequences) if drafts else []
    on_answered()

    from .trace import read_trace  # only now, since importing torch would hold the requests up

    trace = read_trace(traced) if traced else None
    _compare(report, folder, config, _bits(config, flags), sequences, trace)
    far = sum(shortfall > _FAR_SHORT for shortfall in shortfalls)
    if far > _MOST_FAR_SHORT * len(shortfalls) and not report.failure:
        report.failure = "with speculation, the greedy output differs from that without it"
        report.lines = [
            f"{far} of {len(shortfalls)} tokens are far from the best when they are read as a prompt"
        ]
    largest_step = trace.largest_step if trace else chunk
    paths = {"chunked prefill": largest_step < length, "a cached prefix": cached > 0}
    paths["batched decode"] = str(flags.get("max-num-seqs")) != "1"
    paths |= {"a context past the window": span < length} if span else {}
    paths |= {"accepted drafts": accepted > 0} if drafts else {}
    report.accepted_drafts = accepted if drafts else None
    report.covered = [name for name, was_taken in paths.items() if was_taken]
    if missed := [name for name, was_taken in paths.items() if not was_taken]:
        report.unchecked.append(f"The comparison with transformers did not reach {', or '.join(missed)}.")
    return report
