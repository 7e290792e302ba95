"""The processes that a server cannot do without, known by the titles that vLLM gives them."""

import contextlib
import re
from dataclasses import dataclass

import psutil

_TITLE = re.compile(r"\w+::([A-Za-z]+)(\S*)")
_RANK = re.compile(r"_(?:TP|PP|DP|EP)(\d+)")


@dataclass(frozen=True)
class Member:
    process: psutil.Process
    role: str
    """Such as EngineCore or Worker."""
    title: str
    rank: int | None = None

    @property
    def state(self) -> str:
        try:
            return self.process.status() if self.process.is_running() else psutil.STATUS_DEAD
        except psutil.NoSuchProcess:
            return psutil.STATUS_DEAD

    @property
    def is_dead(self) -> bool:
        return self.state in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def find_members(processes: list[psutil.Process], main_pid: int) -> list[Member]:
    members = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.pid == main_pid:
                members.append(Member(process, "APIServer", "APIServer"))
            elif match := _TITLE.match("".join(process.cmdline()[:1])):
                rank = re.search(r"_TP(\d+)", match[2]) or _RANK.search(match[2])
                members.append(Member(process, match[1], match[1] + match[2], int(rank[1]) if rank else None))
    return members
