"""Trees from source: a commit of a repository, or a checkout as it stands."""

import os
import re
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vrepro.builds.cache import Cache, writing
from vrepro.builds.spec import Checkout, Commit, is_url
from vrepro.builds.trees import ENVIRONMENT_INPUTS, copy_files, is_python_side, write_metadata
from vrepro.digests import digest, digest_named
from vrepro.errors import UntestableError
from vrepro.paths import names_under
from vrepro.process.tools import ToolError, git
from vrepro.redaction import redact

_NEVER_MOVES = re.compile(r"[0-9a-f]{7,40}|v\d+\.\d+\.\d+[\w.]*")


@dataclass(frozen=True)
class Source:
    tree: Path
    repository: Path | None = None
    commit: str | None = None
    modified: bool = False
    is_checkout: bool = False

    @property
    def version(self) -> str | None:
        metadata = next(self.tree.glob("vllm-*.dist-info"), None)
        return metadata.stem.removeprefix("vllm-") if metadata else None


def find_commit(repository: Path, rev: str) -> str | None:
    try:
        return git(repository, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{rev}^{{commit}}")
    except ToolError as error:
        if error.output.strip().startswith("fatal"):
            raise ToolError(
                f"read {repository} as a git repository; give its top folder", error.output
            ) from error
        return None


def open_repository(repo: str, cache: Cache, *revs: str) -> Path:
    """A local repository as it is; for a URL, a cached clone that is fetched unless it has those commits."""
    if not is_url(repo):
        return Path(repo)
    purpose = f"fetch {redact(repo)}; check the URL and the network, or give the path of a clone"
    path = cache.entry(
        "repositories", digest([repo]), lambda folder: git(folder, "init", "--bare", "--quiet")
    )
    with writing(path):
        if not revs or not all(_NEVER_MOVES.fullmatch(rev) and find_commit(path, rev) for rev in revs):
            cache.announce(f"fetching {redact(repo)}")
            refs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD:refs/remote-head")
            git(path, "fetch", "--quiet", "--no-write-fetch-head", "--", repo, *refs, purpose=purpose)
            git(path, "symbolic-ref", "HEAD", "refs/remote-head")
        for rev in revs:
            if re.fullmatch(r"[0-9a-f]{40}|(refs/)?pull/\d+/head", rev) and (
                "/" in rev or not find_commit(path, rev)
            ):
                # A pull request's commits are on no branch, and come only when asked for.
                kept_as = "refs/" + (rev.removeprefix("refs/") if "/" in rev else f"asked/{rev}")
                purpose = f"fetch the revision {rev}"
                git(path, "fetch", "--quiet", "--", repo, f"+{rev}:{kept_as}", purpose=purpose)
    return path


def resolve_commit(repository: Path, rev: str, shown_as: str | None = None) -> str:
    commit = find_commit(repository, rev)
    if not commit:
        name = redact(shown_as or str(repository))
        raise UntestableError(f"{name} has no revision '{rev}'; check the spelling, or fetch it first")
    return commit


def is_ancestor(repository: Path, ancestor: str, commit: str) -> bool:
    return not git(repository, "rev-list", "--max-count=1", ancestor, f"^{commit}", "--")


def file_at(repository: Path, commit: str, path: str) -> str:
    """Empty if the commit has no such file."""
    is_there = git(repository, "ls-tree", commit, "--", path)
    return git(repository, "cat-file", "blob", f"{commit}:{path}", exact=True) if is_there else ""


def unpack(
    repository: Path, commit: str, folder: Path, *paths: str, keep: Callable[[str], bool] = bool
) -> None:
    """The commit's files under `paths`, or all of them.

    A symbolic link becomes a copy of what it names, which may lie outside `paths`.
    """

    def place(name: str) -> Path:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    def extract(tree: str, prefix: str, only: Sequence[str], entered: frozenset[str]) -> None:
        archive, links = folder / "source.tar", []
        options = ("--output", archive, f"--prefix={prefix}")
        git(repository, "archive", *options, tree, *only, purpose=f"read commit {commit[:9]}")
        with tarfile.open(archive) as files:
            for member in (member for member in files if ".." not in member.name.split("/")):
                if member.issym():
                    links.append(member)
                elif member.isfile() and keep(member.name):
                    content = files.extractfile(member)
                    place(member.name).write_bytes(content.read() if content else b"")
                    if member.mode & 0o100:
                        place(member.name).chmod(0o755)
        archive.unlink()
        for link in links:
            ask = ("cat-file", "--batch", "--follow-symlinks")
            answer = git(repository, *ask, stdin=os.fsencode(f"{commit}:{link.name}\n"), exact=True)
            header, _, body = answer.partition("\n")
            match header.split():
                case [_, "blob", _] if keep(link.name):
                    place(link.name).write_bytes(os.fsencode(body[:-1]))
                case [inner, "tree", _] if inner not in entered:
                    extract(inner, f"{link.name}/", (), entered | {inner})
                case _ if keep(link.name):  # It leaves the repository, dangles or loops, as in a checkout.
                    place(link.name).symlink_to(link.linkname)

    extract(commit, "", paths, frozenset())


def is_branch(spec: Commit) -> bool:
    """False for a tag, a hash, `HEAD` and `main~1`, which each name one commit."""
    if re.fullmatch("HEAD|[0-9a-f]{7,40}", spec.rev):
        return False
    if not (is_url(spec.repo) or Path(spec.repo).is_dir()):
        return True  # Only the cluster's nodes have the repository.
    listed = git(Path("/"), "ls-remote", "--refs", "--", spec.repo, spec.rev, purpose="list the branches")
    return any("\trefs/tags/" not in line for line in listed.splitlines())


def version_at(repository: Path, commit: str) -> str:
    """As vLLM's own build names it: the next release, the distance from the last, and the commit."""
    described = git(repository, "describe", "--tags", "--long", "--always", "--match", "v[0-9]*", commit)
    match = re.match(r"v(\d+)\.(\d+)\.(\d+).*-(\d+)-g[0-9a-f]+$", described)
    if not match:
        return f"0.0.0.dev0+g{commit[:9]}"
    major, minor, patch, distance = map(int, match.groups())
    return f"{major}.{minor}.{patch + bool(distance)}.dev{distance}+g{commit[:9]}"


def commit_source(spec: Commit, cache: Cache) -> Source:
    repository = open_repository(spec.repo, cache, spec.rev)
    commit = resolve_commit(repository, spec.rev, spec.repo)
    version = version_at(repository, commit)  # Part of the key, since a shallow clone has no tags.

    def fill(folder: Path) -> None:
        cache.announce(f"unpacking commit {commit[:9]}")
        if not git(repository, "ls-tree", commit, "vllm"):
            raise UntestableError(f"commit {commit[:9]} has no 'vllm' folder; is {redact(spec.repo)} vLLM?")
        unpack(repository, commit, folder, "vllm", keep=is_python_side)
        pyproject = file_at(repository, commit, "pyproject.toml")
        write_metadata(folder, version, commit, pyproject)

    return Source(
        cache.entry("trees", f"commit-{commit}-{version.partition('+')[0]}", fill), repository, commit
    )


def checkout_source(spec: Checkout, cache: Cache) -> Source:
    """A copy, so that editing or switching branches cannot change a run half way."""
    root = spec.path
    if not (root / "vllm" / "__init__.py").is_file():
        raise UntestableError(f"{root} is no vLLM checkout on this node: it has no vllm/__init__.py")
    names = list(filter(is_python_side, (f"vllm/{name}" for name in names_under(root / "vllm"))))
    commit = find_commit(root, "HEAD") if (root / ".git").exists() else None
    modified = bool(commit and git(root, "status", "--porcelain", "--", "vllm", *ENVIRONMENT_INPUTS))
    needs, content = digest_named(root, ENVIRONMENT_INPUTS), digest_named(root, names)
    version = version_at(root, commit) if commit else "0.0.0.dev0"

    def copy(folder: Path) -> None:
        cache.announce(f"copying {root}")
        copy_files(root, map(root.joinpath, names), folder)
        if digest_named(folder, names) != content:
            raise UntestableError(f"{root} changed while it was being copied; run again")
        pyproject = (root / "pyproject.toml").read_text() if (root / "pyproject.toml").is_file() else ""
        write_metadata(folder, version, commit, pyproject)

    tree = cache.entry("trees", f"checkout-{digest([content, needs, commit or '', version])}", copy)
    return Source(tree, root if commit else None, commit, modified, is_checkout=True)
