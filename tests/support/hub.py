"""A loopback server that answers as Hugging Face's hub does, for the one model `a/b`."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "opensesame1"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
FILES = {
    "config.json": "{}",
    "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}),
    **{name: name * 100 for name in (*SHARDS, "pytorch_model.bin", "original/all.safetensors", "README.md")},
}
_COMMIT = "c0" * 20


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        listing = {"id": "a/b", "sha": _COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        body = (FILES[name] if name else json.dumps(listing)).encode()
        status = 200 if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401
        self.send_response(next(self.server.first_answers, status))
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", _COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.end_headers()
        if self.command == "GET":
            if name:
                self.server.on_download(name)
            self.wfile.write(body)

    do_HEAD = do_GET


@contextlib.contextmanager
def serve_hub(on_download=lambda name: None, first_answers=()):
    """Gives the variables that point a client at it. The first requests get the `first_answers`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.on_download, server.first_answers = on_download, iter(first_answers)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_TOKEN": TOKEN,
            "no_proxy": "127.0.0.1",
        }
        server.shutdown()
