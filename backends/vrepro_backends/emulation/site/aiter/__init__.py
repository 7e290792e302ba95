"""Stands in for AMD's AITER on a described GPU."""

from importlib import import_module

from vrepro_backends.emulation.startup import WAY

import_module(WAY.AITER).fill()
