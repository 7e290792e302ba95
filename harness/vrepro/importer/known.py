"""What the build that a paste speaks of knows: its vocabulary and its recipes."""

from dataclasses import dataclass, field
from pathlib import Path

from vrepro.builds.cache import Cache
from vrepro.builds.releases import release_tree
from vrepro.builds.repositories import open_repository, resolve_commit, unpack
from vrepro.builds.source_files import source_files
from vrepro.builds.sources import NoSourceArchiveError
from vrepro.builds.spec import PINNED_RELEASE, BuildSpec, Checkout, Commit, Release
from vrepro.importer.machine import Machine
from vrepro.importer.recipe_scenarios import Recipes, has_recipes, spec_of
from vrepro.importer.vocabulary import FILES, Vocabulary
from vrepro.paths import cache_root


@dataclass(frozen=True)
class Known:
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    recipes: Recipes = field(default_factory=Recipes)


def _tree(spec: BuildSpec, cache: Cache) -> Path:
    if isinstance(spec, Checkout):
        return spec.path
    if not isinstance(spec, Commit):
        return release_tree(str(spec), cache)
    repository = open_repository(spec.repo, cache, spec.rev)
    commit = resolve_commit(repository, spec.rev, spec.repo)

    def fill(folder: Path) -> None:
        unpack(repository, commit, folder, "vllm", keep=lambda name: any(map(Path(name).match, FILES)))

    return cache.entry("trees", f"vocabulary-{commit}", fill)


def known_of(build: str | None, cache: Cache) -> Known:
    """A build with no recipes of its own gets the pinned release's."""
    spec = spec_of(build)
    try:
        recipes = Recipes(source_files(spec, cache) if has_recipes(spec) else None)
    except NoSourceArchiveError:
        recipes = Recipes()
    if not recipes.paths:
        recipes = Recipes(source_files(Release(PINNED_RELEASE), cache))
    return Known(Vocabulary(_tree(spec, cache)), recipes)


def known_from_cache(machine: Machine) -> Known:
    """For `import`, which downloads nothing unasked."""
    trees = (cache_root() / "trees" / release for release in filter(None, (machine.release, PINNED_RELEASE)))
    return Known(Vocabulary(next(filter(Path.is_dir, trees), None)))
