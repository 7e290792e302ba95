"""Replace the runs in `recorded/` with those of `benchmarks/graph_modes.py --json > TABLE`.

Usage: python -m tests.harness.gpu_runs.keep TABLE RESULTS
"""

import json
import lzma
import re
import shutil
import sys
from pathlib import Path

from benchmarks.likeness import replies_in

RECORDED = Path(__file__).with_name("recorded")
# Logs stay as they were printed, but for the folders of the machine that they came from.
FOLDERS = (
    (rb"(?:/[\w.+-]+)+/(?:site-packages|trees/[\w.+-]+|vrepro-\w+/path)/", b"/site-packages/"),
    (rb"(?:/[\w.+-]+)+/models/([\w-]+)-[0-9a-f]{16}", rb"/models/\1"),
    (rb"(?:/[\w.+-]+)+/(?:jit/[0-9a-f]{16}|vrepro-\w+)\b", b"/cache"),
)


def keep(row, results):
    run, folder = results / row.pop("run"), RECORDED / row["name"]
    folder.mkdir(parents=True)
    log = (run / "server.log").read_bytes()
    for pattern, plain in FOLDERS:
        log = re.sub(pattern, plain, log)
    (folder / "server.log.xz").write_bytes(lzma.compress(log))
    if replies := replies_in(run):
        kept = [{key: reply[key] for key in ("step", "index", "token_ids", "logprobs")} for reply in replies]
        (folder / "replies.json.xz").write_bytes(lzma.compress(json.dumps(kept).encode()))


if __name__ == "__main__":
    table = json.loads(Path(sys.argv[1]).read_text())
    shutil.rmtree(RECORDED, ignore_errors=True)
    for row in table["rows"]:
        keep(row, Path(sys.argv[2]))
    (RECORDED / "table.json").write_text(json.dumps(table, indent=1, ensure_ascii=False) + "\n")
