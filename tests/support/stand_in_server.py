"""A small server that speaks as `vllm serve` does, for quick tests. `--misbehave HOW` picks a way to fail."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ARGUMENTS = sys.argv[1:]


def flag(name, default=None):
    return ARGUMENTS[ARGUMENTS.index(name) + 1] if name in ARGUMENTS else default


HOW = flag("--misbehave")
REQUESTS = itertools.count(1)


def wait_for_the_other_ranks():
    time.sleep(3600)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": ARGUMENTS[1]}]}) if "models" in self.path else "")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if path := flag("--record"):
            with open(path, "a") as file:  # noqa: PTH123
                file.write(json.dumps(body) + "\n")
        if HOW == "refuse":
            return self.reply(400, json.dumps({"error": {"message": "the prompt is too long"}}))
        if HOW == "error-chunk":
            return self.reply(200, 'data: {"error": {"message": "engine trouble"}}\n\ndata: [DONE]\n\n')
        if HOW == "exit-0" or (HOW == "dies-on-the-fourth" and next(REQUESTS) == 4):
            os._exit(0)
        if not body.get("stream"):
            return self.reply(200, json.dumps({"choices": [{"index": 0, "text": "#### 7"}]}))
        if HOW == "fault":
            for rank in (0, 1):
                print(
                    f"(Worker_TP{rank} pid={900 + rank}) Memory access fault by GPU node-{rank + 2} "
                    "(Agent handle: 0x55d0) on address 0x7f00. Reason: Unknown."
                )
        if HOW in ("hang", "fault"):
            print("holding a request" if HOW == "hang" else "")
            time.sleep(3600)
        produced = body["max_tokens"] - (HOW == "short")
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": produced}
        chunks = [{"choices": [{"text": "a\u2028b"}]}, {"choices": [], "usage": usage}]
        return self.reply(
            200, "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks)
        )


def main():
    print("arguments:", json.dumps(ARGUMENTS), "token:", os.environ.get("HF_TOKEN"))
    print("INFO 01-02 03:04:05 [gpu_worker.py:1] Available KV cache memory: 12.50 GiB")
    print("INFO 01-02 03:04:05 [kv_cache_utils.py:1] GPU KV cache size: 1,000,000 tokens")
    # A worker that ignores SIGTERM and leaves the session, as the hardest ones to clean up do.
    code = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(3600)"
    if HOW in ("exit-0", "hang"):
        print("worker pid:", subprocess.Popen([sys.executable, "-c", code], start_new_session=True).pid)
    if HOW == "stuck-boot":
        wait_for_the_other_ranks()
    if HOW == "slow-build":
        subprocess.run([flag("--compiler"), "-c", "import time\nwhile time.process_time() < 5: pass"])
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    ThreadingHTTPServer(("127.0.0.1", int(flag("--port"))), Handler).serve_forever()


if __name__ == "__main__":
    main()
