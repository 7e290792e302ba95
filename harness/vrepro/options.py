"""The options that every command which runs scenarios takes, on the command line and in Python."""

from collections.abc import Sequence
from pathlib import Path

from typing_extensions import TypedDict  # pydantic cannot check typing's own before Python 3.12.


class Options(TypedDict, total=False):
    """Each may be left out, and then has the default of the command-line option."""

    build: str | None  # a release, `latest`, `current`, a checkout's path, REPO@REV or image:NAME
    profile: str | None
    backend: str | None
    patches: Sequence[Path | str]
    aiter: str | None
    aiter_repo: str | None
    settings: Sequence[str]  # each is KEY=VALUE, as for --set
    hf_config: str | Path | None
    address: str | None
    results: Path | str
