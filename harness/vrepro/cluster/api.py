"""Ray's Jobs REST API. Ray's own client lets RAY_ADDRESS override its address, and is slow to import."""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import httpx
from packaging.version import Version

from vrepro.errors import ClusterError, InputError
from vrepro.process.tools import run_tool
from vrepro.redaction import redact
from vrepro.text import read_text

_FIND_DASHBOARD = (
    "import sys, ray.dashboard.utils as u; print(u.get_address_for_submission_client(sys.argv[1]))"
)
_DASHBOARD_PORT = "8265"
_FIRST_WITH_LABEL_SELECTORS = "2.54"


class RayError(ClusterError):
    pass


class UnknownToRayError(RayError):
    pass


def dashboard_url(address: str) -> str:
    """The Jobs API's URL for any address that Ray takes: http://, ray://, HOST:PORT or auto."""
    if "://" not in address and address.endswith(f":{_DASHBOARD_PORT}"):
        address = f"http://{address}"
    if address.startswith(("http://", "https://")):
        try:
            if httpx.URL(address).host:
                return address.rstrip("/")
        except httpx.InvalidURL:
            pass
    elif address == "auto" or address.rpartition(":")[2].isdecimal():
        env = {name: value for name, value in os.environ.items() if not name.endswith("_ADDRESS")}
        purpose = f"find Ray's dashboard from '{address}'; give its URL, as in http://head:{_DASHBOARD_PORT}"
        return run_tool([sys.executable, "-c", _FIND_DASHBOARD, address], purpose, env=env).split()[-1]
    raise InputError(f"'{redact(address)}' is no Ray address; write it as http://head:{_DASHBOARD_PORT}")


def users_token() -> str | None:
    """From where Ray's own clients take it."""
    source, token = "RAY_AUTH_TOKEN", os.environ.get("RAY_AUTH_TOKEN")
    if not token:
        named = os.environ.get("RAY_AUTH_TOKEN_PATH")
        source = named or str(Path.home() / ".ray" / "auth_token")
        if not named and not os.access(source, os.R_OK):
            return None
        try:
            token = read_text(Path(source), limit_mb=1)
        except InputError as error:
            raise InputError(f"{error}; RAY_AUTH_TOKEN_PATH must name the file with Ray's token") from error
    if not re.fullmatch(r"[ -~]*", token := token.strip()):
        raise InputError(f"{source} holds characters that no token of Ray's has; copy the token again")
    return token


class RayApi:
    def __init__(self, url: str, token: str | None) -> None:
        self.url = url
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.is_loopback = httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")
        timeout = httpx.Timeout(30, connect=10, pool=None)
        self._client = httpx.Client(
            base_url=url, headers=self.headers, timeout=timeout, trust_env=not self.is_loopback
        )

    def _call(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        where = f"Ray at {redact(self.url)}"
        try:
            response = self._client.request(method, path, **arguments)
        except httpx.HTTPError as error:
            raise RayError(
                f"cannot reach {where} ({error}); check the address, and that Ray is up"
            ) from error
        if response.status_code in (401, 403):
            raise RayError(f"{where} refused us; put its token in RAY_AUTH_TOKEN or ~/.ray/auth_token")
        if not response.is_success:
            raise (UnknownToRayError if response.status_code == 404 else RayError)(
                f"{where} answered {path} with status {response.status_code}\n{response.text[-2000:]}"
            )
        return response

    def _get(self, path: str, **parameters: Any) -> Any:
        try:
            return self._call("GET", path, params=parameters).json()
        except ValueError as error:
            raise RayError(
                f"what answers at {redact(self.url)} is not Ray's dashboard; check the port"
            ) from error

    def require_label_selectors(self) -> None:
        """An older Ray answers a job that names its node with a bare status 400."""
        version = self._get("/api/version")["ray_version"]
        if Version(version) < Version(_FIRST_WITH_LABEL_SELECTORS):
            raise RayError(
                f"the cluster has Ray {version}, which cannot place a job on a given node; "
                f"upgrade it to {_FIRST_WITH_LABEL_SELECTORS} or later"
            )

    def live_nodes(self) -> list[dict[str, Any]]:
        nodes = self._get("/api/v0/nodes", detail=1, limit=10_000)["data"]["result"]["result"]
        return [node for node in nodes if node["state"] == "ALIVE"]

    def live_actors(self) -> list[dict[str, Any]]:
        alive = {"filter_keys": "state", "filter_predicates": "=", "filter_values": "ALIVE"}
        return self._get("/api/v0/actors", detail=1, limit=10_000, **alive)["data"]["result"]["result"]

    def put_for_a_while(self, name: str, content: bytes) -> None:
        self._call("PUT", f"/api/packages/gcs/{name}", content=content, timeout=10)
        # Asking for a package makes Ray drop it ten minutes later, unless it is asked for again.
        self._call("GET", f"/api/packages/gcs/{name}", timeout=10)

    def upload(self, archive: bytes) -> str:
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:32]}.zip"
        self._call("PUT", f"/api/packages/gcs/{name}", content=archive)
        return f"gcs://{name}"

    def submit(self, request: dict[str, Any]) -> None:
        self._call("POST", "/api/jobs/", json=request)

    def job(self, job_id: str) -> dict[str, Any]:
        return self._get(f"/api/jobs/{job_id}")

    def output(self, job_id: str) -> str:
        return self._get(f"/api/jobs/{job_id}/logs")["logs"]

    def stop(self, job_id: str) -> None:
        self._call("POST", f"/api/jobs/{job_id}/stop")
