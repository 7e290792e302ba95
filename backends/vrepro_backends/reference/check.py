"""The whole check, from the first request to the report."""

import contextlib
import dataclasses
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vrepro_backends.emulation import config as emulation
from vrepro_backends.miniature.config import (
    DERIVED_FILE,
    WEIGHTS_FILE,
    Config,
    UnsupportedModelError,
    first_of,
    flattened,
    overridden,
    quantization_of,
    text_part,
)

from . import routed, traffic
from .protocol import CHUNK_TOKENS, PlainJob, trace_folder

if TYPE_CHECKING:
    from .compare import Comparison
    from .trace import Trace

_FAR_SHORT = 1.0  # in logprob, of the best token
_MOST_FAR_SHORT = 0.2
# The flags that say what is computed, and not how.
_OF_THE_MODEL = (
    "hf-overrides",
    "quantization",
    "dtype",
    "kv-cache-dtype",
    "language-model-only",
    "trust-remote-code",
)
# Variables that choose kernels, and those by which a process would report to the server's run.
_NOT_FOR_PLAIN = re.compile(
    r"VLLM_(ROCM|USE|MLA|ATTENTION|DP)_|AITER_|VLLM_RPC_BASE_PATH$|VREPRO_(EVENTS|EXECUTED|TRACE$)"
)
_SHARED_CODE = (
    "The reference was the same build on its plain paths, so a mistake in code that both sides share, "
    "such as the model's definition or its loading, would pass."
)


class NoReferenceError(Exception):
    """The message says why the reference that was asked for could not run."""


@dataclass(frozen=True)
class Request:
    reference: str = "transformers"
    """Or `plain`, or `auto` for the first of the two that can run."""
    flags: dict[str, Any] = field(default_factory=dict)
    """The server's."""
    texts: list[str] = field(default_factory=list)
    seed: int = 0
    python: str = sys.executable
    """The build's own."""
    router: str | None = None
    """The address of a router before prefill and decode servers. The client is then a prefill server's."""
    decoder: str | None = None
    """The address of one of those decode servers."""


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


def _has_fp4_experts(config: Config) -> bool:
    return "fp4" in json.dumps([quantization_of(config), text_part(config).get("expert_dtype")])


def _is_on_cpu() -> bool:
    return emulation.is_emulated() and emulation.config().mode == "cpu"


def _sparse_from(config: Config) -> int:
    """The first position for which an indexer leaves keys out, or 0."""
    text = {key.rpartition(".")[2]: value for key, value in flattened(text_part(config)).items()}
    blocks = first_of(text, "sparse_topk_blocks", "index_topk_blocks")
    pooled = min(filter(None, text.get("compress_ratios") or ()), default=1)
    return blocks * (first_of(text, "sparse_block_size", "index_block_size") or 128) or pooled * first_of(
        text, "index_topk"
    )


def _with_plain_paths(job: PlainJob, python: str) -> "Comparison":
    if not _is_on_cpu():
        raise NoReferenceError(
            "vLLM's plain paths are a reference only on a described GPU that runs on a CPU"
        )
    env = {name: value for name, value in os.environ.items() if not _NOT_FOR_PLAIN.match(name)}
    env |= dataclasses.replace(emulation.config(), compile=False, aiter_tables=None).as_env()
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VREPRO_BACKEND": "upstream"}
    # On ROCm a model with an indexer does not start without AITER, and some schemes have no other kernel.
    for uses_aiter in (
        ("1",) if first_of(json.loads((job.folder / "config.json").read_bytes()), "index_topk") else "01"
    ):
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "job")).write_bytes(pickle.dumps(job))
            done = subprocess.run(
                [python, "-m", f"{__package__}.plain", file],
                env=env | {"VLLM_ROCM_USE_AITER": uses_aiter, "VLLM_RPC_BASE_PATH": folder},
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                check=False,
            )
            if not done.returncode:
                return pickle.loads(file.read_bytes())
        print(done.stdout[-4000:])
    last_words = (done.stdout.strip() or f"exit code {done.returncode}").splitlines()[-1]
    raise NoReferenceError(f"vLLM's plain paths do not run this model here: {last_words:.300}")


def _with_a_reference(
    report: Report, asked: Request, job: PlainJob, config: Config, trace: "Trace | None"
) -> "Comparison | None":
    from . import compare, model

    is_derived = (job.folder / DERIVED_FILE).exists() and not (job.folder / WEIGHTS_FILE).exists()
    if asked.reference != "plain" and not is_derived:
        try:
            reference = model.Transformers(job.folder, config)
            return compare.compare(reference, job.sequences, trace, job.sparse_from, job.bits)
        except (UnsupportedModelError, model.CannotLoadError) as error:
            if asked.reference == "auto":
                report.unchecked.append(f"transformers was no reference: {error}.")
            elif isinstance(error, model.CannotLoadError):
                raise NoReferenceError(f"cannot compare with transformers: {error}") from error
            else:
                report.unchecked.append(
                    f"The logprobs were compared with no reference: {error}. "
                    "A sweep still compares them with its baseline."
                )
                return None
    if asked.reference == "transformers":
        raise NoReferenceError("transformers does not define this miniature's tensors; use `reference: auto`")
    comparison = _with_plain_paths(job, asked.python)
    report.unchecked.append(_SHARED_CODE)
    return comparison


def _compare(report: Report, asked: Request, job: PlainJob, config: Config, trace: "Trace | None") -> None:
    try:
        if not (comparison := _with_a_reference(report, asked, job, config, trace)):
            return
    except NoReferenceError as error:
        report.untestable = str(error)
        return
    parts, report.reference = comparison.parts, comparison.reference
    report.score = round(min(max(part.score for part in parts), 1e6), 3)
    if not comparison.is_by_layer:
        report.unchecked.append(
            "The layers could not be traced, so only the final logprobs were compared with the reference's, "
            "within wider limits."
        )
    if wrong := next((part for part in parts if part.score > 1), None):
        whose = "that of vLLM's plain paths" if _SHARED_CODE in report.unchecked else "transformers'"
        report.failure, report.layer = f"the output differs from {whose}, first in {wrong.name}", wrong.layer
    report.lines = [line for part in ([wrong] if wrong else parts) for line in part.lines()]


def check(client: traffic.Client, asked: Request, on_answered: Callable[[], object]) -> Report:
    """`on_answered` is called once the server has nothing more to do."""
    folder, report, flags = _model_folder(client.model["root"]).resolve(), Report(), asked.flags
    config = overridden(json.loads((folder / "config.json").read_bytes()), flags.get("hf-overrides") or {})
    has_window, sparse_from = text_part(config).get("use_sliding_window", True), _sparse_from(config)
    span = max(first_of(config, *["sliding_window"] * has_window, "attention_chunk_size"), sparse_from)
    chunk = flags.get("max-num-batched-tokens") or traffic.LONGEST_PROMPT
    if _is_on_cpu():  # There the scheduler makes short chunks for us.
        chunk = min(chunk, max(CHUNK_TOKENS, client.block_size()))
    length = traffic.prompt_length(client, span, chunk)
    counters = ("prefix_cache_hits", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
    decoder = client.at(asked.decoder or client.url)
    before = [decoder.counter(name) for name in counters]
    transferred = decoder.counter("external_prefix_cache_hits")
    with _tracing() as traced:
        vocabulary = first_of(config, "vocab_size")
        if asked.router:
            sequences = routed.send(client.at(asked.router), vocabulary, length, asked.texts, asked.seed)
        else:
            sequences = traffic.send(client, vocabulary, length, span, asked.texts, asked.seed)
    transferred = decoder.counter("external_prefix_cache_hits") - transferred
    cached, drafts, accepted = (
        decoder.counter(name) - old for name, old in zip(counters, before, strict=True)
    )
    shortfalls = traffic.shortfalls_without_speculation(client, sequences) if drafts else []
    on_answered()

    from .trace import read_trace  # only now, since importing torch would hold the requests up

    trace = read_trace(traced) if traced else None
    of_the_model = {name: flags[name] for name in _OF_THE_MODEL if flags.get(name)}
    job = PlainJob(
        folder, of_the_model, sequences, traced, sparse_from, _bits(config, flags), _has_fp4_experts(config)
    )
    _compare(report, asked, job, config, trace)
    far = sum(shortfall > _FAR_SHORT for shortfall in shortfalls)
    if far > _MOST_FAR_SHORT * len(shortfalls) and not report.failure:
        report.failure = "with speculation, the greedy output differs from that without it"
        report.lines = [
            f"{far} of {len(shortfalls)} tokens are far from the best when they are read as a prompt"
        ]
    largest_step = trace.largest_step if trace else chunk
    paths = {"chunked prefill": largest_step < length, "a cached prefix": cached > 0}
    paths["three chunks"] = 3 * largest_step <= length
    paths["batched decode"] = str(flags.get("max-num-seqs")) != "1"
    paths |= {"a padded graph": bool(trace and trace.has_padded_graph)} if _is_on_cpu() else {}
    paths |= {"a context past the window": span < length} if span else {}
    paths |= {"accepted drafts": accepted > 0} if drafts else {}
    paths |= {routed.AFTER_A_TRANSFER: transferred > 0} if asked.router else {}
    report.accepted_drafts = accepted if drafts else None
    report.covered = [name for name, was_taken in paths.items() if was_taken]
    if missed := [name for name, was_taken in paths.items() if not was_taken]:
        report.unchecked.append(f"The comparison with a reference did not reach {', or '.join(missed)}.")
    return report
