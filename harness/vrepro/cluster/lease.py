"""The client's side of a job's lease; node/job/lease.py is the other."""

import os
import time

from vrepro.cluster.api import RayApi
from vrepro.digests import digest
from vrepro.errors import InputError
from vrepro.node.job.lease import RENEWALS_IN_A_GRACE

GRACE_VARIABLE = "VREPRO_LEASE_SECONDS"
_USUAL_GRACE = 60


def lease_grace() -> float:
    text = os.environ.get(GRACE_VARIABLE) or str(_USUAL_GRACE)
    if not text.isdecimal() or not 5 <= int(text) <= 86400:
        raise InputError(f"{GRACE_VARIABLE} is '{text}'; give whole seconds, from 5 to 86400")
    return int(text)


class Lease:
    def __init__(self, api: RayApi, job_id: str, grace: float, *, is_new: bool = True) -> None:
        self._api, self.grace = api, grace
        self._package = f"_ray_pkg_{digest(['lease', job_id])}.zip"
        self._renewed = time.monotonic() if is_new else -grace

    def __str__(self) -> str:
        """As the node is told it."""
        return f"gcs://{self._package} {self.grace:g}"

    def renew_if_due(self) -> None:
        if (now := time.monotonic()) - self._renewed >= self.grace / RENEWALS_IN_A_GRACE:
            self._api.put_for_a_while(self._package, os.urandom(8))
            self._renewed = now
