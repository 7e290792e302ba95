"""Copies this job's state file to Ray's key-value store, and prints the other jobs' states as they change.

Run as a file by the Python that has Ray: `board_link.py FILE JOB KEY...`, with a key for each job.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from ray._raylet import GcsClient  # type: ignore[attr-defined]

if __name__ == "__main__":
    file, own, keys = Path(sys.argv[1]), int(sys.argv[2]), [key.encode() for key in sys.argv[3:]]
    client = GcsClient(address=os.environ["RAY_ADDRESS"])
    seen: dict[bytes, bytes] = {}
    while True:
        with contextlib.suppress(Exception):  # A head that does not answer shows as silent peers.
            client.internal_kv_put(keys[own], file.read_bytes(), True, timeout=5)
            for key in keys[:own] + keys[own + 1 :]:
                if (state := client.internal_kv_get(key, timeout=5)) and state != seen.get(key):
                    seen[key] = state
                    print(f"\n@state {state.decode()}", flush=True)
        time.sleep(0.25)
