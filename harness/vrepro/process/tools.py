"""Running the helper programs: git, uv and the like."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from vrepro.errors import UntestableError


class ToolError(UntestableError):
    def __init__(self, purpose: str, output: str) -> None:
        super().__init__(f"cannot {purpose}\n" + "\n".join(output.strip().splitlines()[-20:]))
        self.output = output


def run_tool(
    command: Sequence[str | Path],
    purpose: str,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
) -> str:
    """The program's standard output. `purpose` completes the sentence "cannot ..."."""
    try:
        done = subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, check=False)
    except OSError as error:
        raise ToolError(f"{purpose}: {command[0]}: {error.strerror}", "") from error
    if done.returncode:
        raise ToolError(purpose, done.stderr.decode(errors="replace"))
    return os.fsdecode(done.stdout)


def git(
    folder: Path, *arguments: str | Path, purpose: str = "run git", stdin: bytes = b"", exact: bool = False
) -> str:
    """Its output; without the last line ends unless `exact`."""
    # Under `git bisect run` or a hook, these would point every command at the caller's repository.
    env = {name: value for name, value in os.environ.items() if name not in _GIT_LOCATION_VARIABLES}
    env |= {
        "GIT_TERMINAL_PROMPT": "0",
        "GIT_OPTIONAL_LOCKS": "0",
        "GIT_CEILING_DIRECTORIES": str(folder.parent),
    }
    output = run_tool(["git", "-C", folder, *arguments], purpose, env=env, stdin=stdin)
    return output if exact else output.rstrip("\n")


_GIT_LOCATION_VARIABLES = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"}


def uv(*arguments: str | Path, purpose: str) -> str:
    from uv import find_uv_bin

    # The folder is `/` so that no project of the user's lends its settings.
    return run_tool([find_uv_bin(), "--quiet", *arguments], purpose, cwd=Path("/"))
