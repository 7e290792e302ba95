"""Stands in for MoRI: its all-to-all between experts here, and MoRI-IO in `io`."""

from vrepro_backends.emulation.device import all_to_all

ops = shmem = all_to_all
