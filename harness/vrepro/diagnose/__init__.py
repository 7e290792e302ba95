"""Log text becomes facts and a first cause. Pure, and standard library only: it also runs on the node.

The way through: stream ▸ lines ▸ skim ▸ prefixes ▸ evidence (tracebacks, facts, pulse) ▸ verdict.
"""

from vrepro.diagnose.model import Cause, Diagnosis, Facts, Kind
from vrepro.diagnose.reader import LogReader
from vrepro.diagnose.signature import make_cause
from vrepro.diagnose.stream import UnreadableLog, diagnose_bytes, diagnose_stream

__all__ = [
    "Cause",
    "Diagnosis",
    "Facts",
    "Kind",
    "LogReader",
    "UnreadableLog",
    "diagnose_bytes",
    "diagnose_stream",
    "make_cause",
]
