"""The platform that vLLM loads in a dry run: ROCm's own, with its real defaults."""

from vrepro_backends.emulation.platform import WithoutGpu

Platform = WithoutGpu
