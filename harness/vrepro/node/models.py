"""Miniature models: served from the cache, and generated there if they have no weights."""

from pathlib import Path

from vrepro.builds import Build
from vrepro.builds.cache import Cache
from vrepro.builds.trees import copy_files
from vrepro.digests import digest, digest_files
from vrepro.node.launch import inherited_env
from vrepro.paths import BACKENDS_PACKAGE, files_under
from vrepro.process.tools import run_tool
from vrepro.scenario.files import miniature_folder


def model_path(model: str, build: Build, cache: Cache) -> str:
    """What to hand to `vllm serve`."""
    source = miniature_folder(model)
    if not source:
        return model
    generator = BACKENDS_PACKAGE / "miniature"

    def make(folder: Path) -> None:
        if any(source.glob("*.safetensors")):
            copy_files(source, files_under(source), folder)
            return
        cache.announce(f"generating {model}")
        link = folder / "path" / BACKENDS_PACKAGE.name
        link.parent.mkdir()
        link.symlink_to(BACKENDS_PACKAGE)
        command: list[str | Path] = [build.python, "-m", "vrepro_backends.miniature", source, folder]
        run_tool(
            command, f"generate {model}", env=inherited_env() | {"PYTHONPATH": str(link.parent)}, cwd=folder
        )
        link.unlink()
        link.parent.rmdir()

    content = digest(digest_files(root, files_under(root)) for root in (source, generator))
    return str(cache.entry("models", f"{source.name}-{content}", make))
