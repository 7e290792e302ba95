"""`vrepro explain`: the first cause and the facts of any vLLM log."""

import dataclasses
import json
import sys
import textwrap
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vrepro.cli.input_file import opened
from vrepro.cli.options import Json
from vrepro.errors import InputError

if TYPE_CHECKING:
    from vrepro.diagnose import Diagnosis

_HEALTHY: dict[str, Any] = {
    "kind": "none",
    "title": None,
    "signature": None,
    "ranks": [],
    "excerpt": "",
    "files": [],
}


def explain(
    log: Annotated[
        str, typer.Argument(metavar="LOG", help="A log, plain or compressed; '-' is standard input.")
    ],
    as_json: Json = False,
) -> None:
    """Name the first cause of a failure in any vLLM log."""
    from vrepro.diagnose import UnreadableLog, diagnose_stream

    with opened(log) as file:
        try:
            diagnosis = diagnose_stream(file)
        except UnreadableLog as error:
            raise InputError(f"{log}: cannot read it: {error}") from error
    text = json.dumps(_document(diagnosis), indent=2) if as_json else _summary(diagnosis)
    # Not through Rich, which would take a log's [brackets] for markup.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))


def _document(diagnosis: "Diagnosis") -> dict[str, Any]:
    cause = dataclasses.asdict(diagnosis.cause) if diagnosis.cause else _HEALTHY
    return cause | dataclasses.asdict(diagnosis.facts)


def _summary(diagnosis: "Diagnosis") -> str:
    from vrepro.text import printable

    def pairs(values: dict[str, Any]) -> str:
        return "; ".join(f"{name} {value}" for name, value in values.items())

    cause, facts = diagnosis.cause, diagnosis.facts
    sizes = [f"{facts.kv_cache_gib} GiB"] if facts.kv_cache_gib is not None else []
    sizes += [f"{facts.kv_cache_tokens:,} tokens"] if facts.kv_cache_tokens is not None else []
    by_rank = ", ".join(f"rank {rank}: {count}" for rank, count in facts.memory_faults_by_rank.items())
    rows = {
        "signature": cause.signature if cause else "",
        "ranks": ", ".join(map(str, cause.ranks)) if cause else "",
        "memory faults": f"{facts.memory_faults} ({by_rank})" if facts.memory_faults else "",
        "KV cache": ", ".join(sizes),
        "graphs": pairs(facts.graphs),
        "backends": pairs(facts.backends),
        "versions": pairs(facts.versions),
    }
    lines = [f"{cause.kind}: {cause.title}" if cause else "none: this log shows no failure"]
    lines += [f"  {name:<14} {value}" for name, value in rows.items() if value]
    if cause and cause.excerpt:
        lines += ["", textwrap.indent(cause.excerpt, "  ")]
    elif not any(rows.values()):
        lines.append("  It says nothing about a vLLM server either; is it the right file?")
    return printable("\n".join(lines))
