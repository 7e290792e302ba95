"""Stands in for AMD's AITER on a described GPU."""

import sys

from vrepro_backends.emulation.aiter.package import fill as _fill

_fill(sys.modules[__name__])
