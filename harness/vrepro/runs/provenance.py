"""What decides a run's outcome besides its plan: the user's exported variables, and our own checks."""

from functools import cache

from vrepro import __version__
from vrepro.digests import canonical_json, digest, digest_files
from vrepro.node.server.launch import exported_env
from vrepro.paths import BACKENDS_PACKAGE, HARNESS_PACKAGE, files_under
from vrepro.records import Provenance, Result

_JUDGING = ("node", "steps", "judge", "diagnose")


@cache
def _checks() -> str:
    folders = [BACKENDS_PACKAGE, *(HARNESS_PACKAGE / name for name in _JUDGING)]
    return digest(digest_files(folder, files_under(folder)) for folder in folders)


def provenance() -> Provenance:
    return Provenance(exported=digest([canonical_json(exported_env())]), checks=_checks())


def still_counts(result: Result) -> bool:
    """Whether the same plan would end the same way today. Newer checks can undo a pass."""
    then, now = result.provenance, provenance()
    if not then:  # The first release did not record it.
        return result.verdict == "fail" and exported_env().items() <= result.env.items()
    has_same_checks = then.checks == now.checks or (result.verdict == "fail" and result.vrepro == __version__)
    return has_same_checks and then.exported == now.exported
