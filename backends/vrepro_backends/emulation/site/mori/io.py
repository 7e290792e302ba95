"""Stands in for MoRI-IO."""

import sys

from vrepro_backends.emulation.transfer import mori_io

sys.modules[__name__] = mori_io
