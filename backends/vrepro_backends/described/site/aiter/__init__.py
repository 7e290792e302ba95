"""Stands in for AMD's AITER on a described GPU."""

from vrepro_backends.described.stand_ins.aiter_package import fill

fill()
