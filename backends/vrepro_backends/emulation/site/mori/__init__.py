"""Stands in for MoRI's all-to-all between experts. MoRI-IO has no stand-in."""

from vrepro_backends.emulation.device import all_to_all

ops = shmem = all_to_all
