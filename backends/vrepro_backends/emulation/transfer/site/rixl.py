"""One of the names by which a ROCm build of vLLM imports NIXL."""

from vrepro_backends.emulation.transfer import nixl_as

nixl_as(__name__)
