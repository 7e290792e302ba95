"""A build spec becomes a cached, runnable vLLM."""

from vrepro.builds.build import Build
from vrepro.builds.prepare import prepare_build
from vrepro.builds.spec import PINNED_RELEASE, parse_spec

__all__ = ["PINNED_RELEASE", "Build", "parse_spec", "prepare_build"]
