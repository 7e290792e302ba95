"""`vrepro explain`: the first cause and the facts of any vLLM log."""

import dataclasses
import json
import sys
import textwrap
from typing import Annotated, Any

import typer

import vrepro
from vrepro.cli.input_file import opened
from vrepro.cli.options import Json


def explain(
    log: Annotated[
        str, typer.Argument(metavar="LOG", help="A log, plain or compressed; '-' is standard input.")
    ],
    as_json: Json = False,
) -> None:
    """Name the first cause of a failure in any vLLM log."""
    with opened(log) as file:
        found = vrepro.explain(file)
    text = json.dumps(dataclasses.asdict(found), indent=2) if as_json else _summary(found)
    # Not through Rich, which would take a log's [brackets] for markup.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))


def _summary(found: "vrepro.Explanation") -> str:
    from vrepro.text import printable

    def pairs(values: dict[str, Any]) -> str:
        return "; ".join(f"{name} {value}" for name, value in values.items())

    sizes = [f"{found.kv_cache_gib} GiB"] if found.kv_cache_gib is not None else []
    sizes += [f"{found.kv_cache_tokens:,} tokens"] if found.kv_cache_tokens is not None else []
    by_rank = ", ".join(f"rank {rank}: {count}" for rank, count in found.memory_faults_by_rank.items())
    rows = {
        "signature": found.signature,
        "ranks": ", ".join(map(str, found.ranks)),
        "memory faults": f"{found.memory_faults} ({by_rank})" if found.memory_faults else "",
        "KV cache": ", ".join(sizes),
        "graphs": pairs(found.graphs),
        "backends": pairs(found.backends),
        "versions": pairs(found.versions),
    }
    without_cause = (
        "this log has error lines that vrepro cannot place" if found.unplaced else "this log shows no failure"
    )
    lines = [f"{found.kind}: {found.title or without_cause}"]
    lines += [f"  {name:<14} {value}" for name, value in rows.items() if value]
    if quoted := found.excerpt or "\n".join(found.unplaced):
        lines += ["", textwrap.indent(quoted, "  ")]
    elif not any(rows.values()):
        lines.append("  It says nothing about a vLLM server either; is it the right file?")
    return printable("\n".join(lines))
