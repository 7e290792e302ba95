"""A result's facts in words, shared by every kind of report."""

from vrepro.judge.verdict import format_number
from vrepro.records import BuildRecord, Check, Metrics, Result, ServerRecord

DRY_RUN = "real shapes and no values, so wrong output and speed go unseen"


def versions(build: BuildRecord) -> dict[str, str]:
    named = {"Python": build.python, "torch": build.torch, "Triton": build.triton}
    named |= {"transformers": build.transformers, "ROCm": build.rocm, "AITER": build.aiter}
    return {name: version for name, version in named.items() if version}


def kv_cache(metrics: Metrics) -> str | None:
    sizes = [(metrics.kv_cache_gib, "GiB"), (metrics.kv_cache_tokens, "tokens")]
    return ", ".join(f"{format_number(size)} {unit}" for size, unit in sizes if size is not None) or None


def accuracy(metrics: Metrics) -> str | None:
    if metrics.accuracy is None:
        return None
    error = "" if metrics.accuracy_stderr is None else f" ± {metrics.accuracy_stderr:.4f}"
    return f"{metrics.accuracy:.4f}{error} on {metrics.accuracy_label}"


def memory_faults(metrics: Metrics) -> str | None:
    if not metrics.memory_faults_by_rank:
        return None if metrics.memory_faults is None else str(metrics.memory_faults)
    by_rank = ", ".join(f"rank {rank}: {count}" for rank, count in metrics.memory_faults_by_rank.items())
    return f"{metrics.memory_faults} ({by_rank})"


def graphs(metrics: Metrics) -> str | None:
    by_mode = ", ".join(f"{count} {mode}" for mode, count in metrics.graphs_by_mode.items())
    return by_mode or (None if metrics.graphs_captured is None else "none")


def work(metrics: Metrics) -> str | None:
    words = "{phase}: {launches:,} launches, {collectives:,} collectives, {host_syncs:,} host syncs"
    return "; ".join(words.format(phase=phase, **dict(step)) for phase, step in metrics.work.items()) or None


def late_compiles(metrics: Metrics) -> str | None:
    if not metrics.late_compiles:
        return None if metrics.late_compiles is None else "none"
    in_capture = list(metrics.late_kernels.values()).count("capture")
    return f"{in_capture} during capture, {metrics.late_compiles - in_capture} after warm-up"


def boot(metrics: Metrics) -> str | None:
    return None if metrics.boot_seconds is None else f"{metrics.boot_seconds:.1f} s"


def cause(result: Result) -> str | None:
    if not (failure := result.failure):
        return None
    where = [failure.kind, failure.step and f"in {failure.step}"]
    if failure.ranks:
        where.append(f"rank{'s' * (len(failure.ranks) > 1)} {', '.join(map(str, failure.ranks))}")
    return f"{failure.title} ({', '.join(filter(None, where))})"


def check_line(check: Check) -> str:
    actual = (
        format_number(check.actual)
        if isinstance(check.actual, int | float)
        else check.actual or "not measured"
    )
    return f"{f'{check.step}: ' if check.step else ''}{check.name} {actual} (expected {check.expected})"


def server_name(server: ServerRecord) -> str:
    return f"{server.name} on {server.node}" + (f", node rank {server.node_rank}" if server.node_rank else "")


def servers(result: Result) -> str | None:
    lines = ((server_name(one), kv_cache(one.metrics)) for one in result.servers)
    return "\n".join(f"{name}: KV cache {size}" if size else name for name, size in lines) or None


def measured(result: Result) -> dict[str, str | None]:
    metrics, share = result.metrics, result.metrics.transferred_share
    return {
        "KV cache": kv_cache(metrics),
        "weights": None
        if metrics.weights_gib is None
        else f"{format_number(metrics.weights_gib)} GiB a rank",
        "fusions": ", ".join(f"{name}: {count}" for name, count in metrics.fusions.items() if count) or None,
        "accuracy": accuracy(metrics),
        **({} if share is None else {"transferred": f"{share:.1%} of the prompt tokens that decode lacked"}),
        "throughput": None if metrics.throughput is None else f"{metrics.throughput:,.0f} tokens/s",
        "boot": boot(metrics),
        "memory faults": memory_faults(metrics),
        "graphs": graphs(metrics),
        "work": work(metrics),
        "late compiles": late_compiles(metrics),
    }


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def sureness(confidence: float) -> str:
    """Rounded down: never more than was reached, and never a certainty."""
    return f"{min(int(confidence * 1000), 999) / 10:g}%"
