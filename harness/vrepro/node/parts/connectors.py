"""Whether a build and a node can serve a scenario's connector, and what a described GPU needs for it."""

import sys
from pathlib import Path

from vrepro.builds import Build
from vrepro.builds.cache import Cache
from vrepro.builds.installed import identify
from vrepro.builds.requirements import listed_in, name_of
from vrepro.builds.resolver import added_packages
from vrepro.digests import digest
from vrepro.errors import EmulationError, UntestableError
from vrepro.node.job.spec import OPEN_LABEL, OPEN_VARIABLE, TeamNode
from vrepro.paths import BACKENDS_PACKAGE
from vrepro.process.tools import uv
from vrepro.scenario import Scenario
from vrepro.scenario.servers import CONNECTOR_CLASSES
from vrepro.scenario.wiring import ROUTER_PACKAGE

_KV_TRANSFER = "distributed/kv_transfer/kv_connector"
NIXL_SITE = BACKENDS_PACKAGE / "emulation" / "transfer" / "site"


def require_connector(scenario: Scenario, build: Build, node: TeamNode, *, is_described: bool) -> None:
    if not (transfer := scenario.transfer):
        return
    factory, name = build.package / _KV_TRANSFER / "factory.py", CONNECTOR_CLASSES[transfer.connector]
    # An image's files are out of reach from here. vLLM itself refuses a connector that it lacks.
    if build.package.is_dir():
        known = factory.read_text(errors="replace") if factory.is_file() else ""
        if f'"{name}"' not in known:
            others = [key for key, other in CONNECTOR_CLASSES.items() if f'"{other}"' in known]
            fix = f", or 'connector: {others[0]}'" if others else ""
            raise UntestableError(f"vLLM {build.spec} has no {name}; use a newer build{fix}")
        moriio = sorted((build.package / _KV_TRANSFER).glob("v1/moriio/*.py"))
        can_register = any('"http_address"' in file.read_text(errors="replace") for file in moriio)
        if transfer.connector == "moriio" and not can_register and not scenario.dry:
            raise UntestableError(
                f"the {name} of vLLM {build.spec} cannot register with vllm-router; use a newer build"
            )
    if scenario.dry:
        return
    if is_described and transfer.connector == "mooncake":
        raise EmulationError("a described GPU cannot run Mooncake; use real GPUs, or nixl or moriio")
    if not is_described and transfer.connector != "nixl" and not node.is_open:
        raise UntestableError(
            f"{name} listens on every address of {node.name}, with no password; if its network is trusted, "
            f"give its Ray the label {OPEN_LABEL}=true, or set {OPEN_VARIABLE}=1 for the embedded Ray"
        )


def nixl_folder(build: Build, cache: Cache) -> Path:
    """NIXL's own wheel, at the version that the build asks for. Over TCP it needs no GPU."""
    file = build.requirements and build.requirements.folder / "requirements" / "kv_connectors.txt"
    asked = [str(one.specifier) for one in (listed_in(file) if file else ()) if name_of(one) == "nixl"]
    wheel = f"nixl-cu13{''.join(asked[:1])}"
    return added_packages([wheel], identify(build.python), {}, cache, with_dependencies=False)


def router_folder(cache: Cache) -> Path:
    """The router and its dependencies, for vrepro's own Python."""

    def install(folder: Path) -> None:
        cache.announce(f"installing {ROUTER_PACKAGE}")
        options = ("--python", sys.executable, "--compile-bytecode", "--target", folder)
        uv("pip", "install", *options, ROUTER_PACKAGE, purpose=f"install {ROUTER_PACKAGE}")

    key = digest([ROUTER_PACKAGE, sys.implementation.cache_tag])
    return cache.entry("environments", f"router-{key}", install)
