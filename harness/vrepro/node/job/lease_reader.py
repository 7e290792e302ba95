"""Prints a value from Ray's key-value store once a second. Run as a file by the Python that has Ray."""

import contextlib
import os
import sys
import time

from ray._raylet import GcsClient  # type: ignore[attr-defined]

if __name__ == "__main__":
    print("@ready", flush=True)
    client = GcsClient(address=os.environ["RAY_ADDRESS"])
    while True:
        with contextlib.suppress(Exception):  # a head that does not answer renews nothing
            print(
                f"@value {(client.internal_kv_get(sys.argv[1].encode(), timeout=5) or b'').hex()}", flush=True
            )
        time.sleep(1)
