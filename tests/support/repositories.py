"""Tiny git repositories laid out as vLLM's is."""

from pathlib import Path

from vrepro.process.tools import git

STAND_IN_SERVER = {
    "vllm/__init__.py": "",
    "vllm/entrypoints/cli/main.py": Path(__file__).with_name("stand_in_server.py").read_text(),
}


def commit(repository, files, message="Change"):
    """Write the files, making the repository if need be; returns the new commit's hash."""
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    git(repository, "init", "--quiet")
    git(repository, "add", "--all")
    author = ("-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "-c", "commit.gpgsign=false")
    git(repository, *author, "commit", "--quiet", "--allow-empty", "--message", message)
    return git(repository, "rev-parse", "HEAD")
