"""A script step that leaves all that is hard to clean up, waits for ~/go, and then fails if told to."""

import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

subprocess.Popen(
    ["sh", "-c", "trap '' TERM; exec sleep 3600"], env={"PATH": os.defpath}, start_new_session=True
)
with Path(f"/dev/shm/left-by-{os.getpid()}").open("w+b") as file:
    file.truncate(4096)
    memory = mmap.mmap(file.fileno(), 4096)
time.sleep(0.6)
print("waiting to go", flush=True)
while not Path("~/go").expanduser().exists():
    time.sleep(0.2)
sys.exit("the bug" if os.environ.get("SHOULD") == "fail" else 0)
