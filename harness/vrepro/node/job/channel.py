"""Evidence leaves the node as lines on the job's standard output, while the job runs.

So no shared disk is needed, and what a dead node had seen is not lost with it.
"""

import base64
import itertools
import json
import threading
import time
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO

from vrepro.records import Phase
from vrepro.redaction import redact, redact_within

_MARK = "@vrepro "
_FLUSH_SECONDS = 0.5
_FLUSHES_A_HEARTBEAT = 6
_FRAME_BYTES = 1 << 20


class Channel:
    """The node's end. Everything sent is cleared of secrets first."""

    def __init__(self, output: BinaryIO, secrets: Iterable[str] = ()) -> None:
        self.secrets = list(secrets)
        self.aliases: dict[str, str] = {}
        """Folders of the cache, each with the user's folder that logs and failures are to name instead."""
        self._output = output
        self._lock = threading.RLock()
        self._sent = 0
        self._pending: dict[str, bytearray] = {}
        threading.Thread(target=self._flush_often, daemon=True).start()

    def phase(self, at: Phase | str, detail: str = "") -> None:
        """`at` is a phase, or the name of a step."""
        detail, is_step = redact(detail, self.secrets), not isinstance(at, Phase)
        self._send(type="phase", name=at, is_step=is_step, detail=detail, at=time.time())

    def write(self, file: str, text: str) -> None:
        """Append whole lines to a file of the result folder."""
        data = self.cleared(text).encode(errors="surrogateescape")
        with self._lock:
            pending = self._pending.setdefault(file, bytearray())
            pending += data
            if len(pending) > _FRAME_BYTES:
                self._flush()

    def record(self, file: str, fields: dict[str, Any]) -> None:
        self.write(file, json.dumps(redact_within(fields, self.secrets)) + "\n")

    def cleared(self, text: str) -> str:
        """With aliases, and without secrets."""
        for folder, alias in self.aliases.items():
            text = text.replace(folder, alias)
        return redact(text, self.secrets)

    def finish(self, evidence: dict[str, Any]) -> None:
        for failure in filter(None, [evidence.get("failure"), *evidence.get("other_failures", ())]):
            failure |= {key: self.cleared(failure[key]) for key in ("title", "excerpt")}
        with self._lock:
            self._flush()
            self._send(type="evidence", evidence=redact_within(evidence, self.secrets), at=time.time())

    def _send(self, **frame: Any) -> None:
        with self._lock:
            # The leading newline keeps the frame apart from anything else that wrote half a line.
            self._output.write(f"\n{_MARK}{json.dumps({'number': self._sent, **frame})}\n".encode())
            self._output.flush()
            self._sent += 1

    def _flush(self) -> None:
        with self._lock:
            for file, data in self._pending.items():
                self._send(type="file", name=file, data=base64.b64encode(zlib.compress(data, 1)).decode())
            self._pending.clear()

    def _flush_often(self) -> None:
        for count in itertools.count(1):
            time.sleep(_FLUSH_SECONDS)
            self._flush()
            if count % _FLUSHES_A_HEARTBEAT == 0:
                self._send(type="heartbeat")


def read_frame(line: str) -> dict[str, Any] | None:
    """The client's end: the frame on one line of the job's output, if it holds a whole one."""
    if not line.startswith(_MARK):
        return None
    try:
        frame = json.loads(line.removeprefix(_MARK))
    except ValueError:
        return None
    if frame["type"] == "file":
        frame["data"] = zlib.decompress(base64.b64decode(frame["data"]))
    return frame
