"""Sends two prompts to a model that embeds or scores, and so takes no completion requests."""

import json
import os
import urllib.request

body = {"model": os.environ["VREPRO_MODEL"], "input": [[100] * 32, [101] * 200]}
request = urllib.request.Request(
    f"{os.environ['VREPRO_SERVER_URL']}/pooling",
    json.dumps(body).encode(),
    {"Content-Type": "application/json"},
)
with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
    outputs = json.load(reply)["data"]
assert len(outputs) == 2, f"two prompts gave {len(outputs)} outputs"
