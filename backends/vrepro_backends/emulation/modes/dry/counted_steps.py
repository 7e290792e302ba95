"""The steps whose work is counted: those of the lone requests that the harness sends for this."""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vrepro_backends import events
from vrepro_backends.emulation.device import work


class CountedSteps:
    def __init__(self) -> None:
        self._tallies: dict[str, dict[str, work.Tally]] = {"prefill": {}, "decode": {}}
        self._prompt_left = 0
        self._tally: work.Tally | None = None

    def begin(self, step: Any) -> None:
        """A prompt may come in several chunks. Of the decode steps, the first counts."""
        self._tally = None
        request, tokens = next(iter(step.num_scheduled_tokens.items()), ("", 0))
        if events.COUNTED_REQUEST not in request:
            return
        for new in step.scheduled_new_reqs:
            self._prompt_left = len(new.prompt_token_ids)
        phase = "prefill" if self._prompt_left > 0 else "decode"
        self._prompt_left -= tokens
        if phase == "prefill" or request not in self._tallies[phase]:
            self._tally = self._tallies[phase].setdefault(request, work.Tally())

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with work.counted_in(self._tally):
            yield
        if self._tally is not None:
            events.work_counted({phase: _sites(one) for phase, one in self._tallies.items() if one})


def _sites(by_request: dict[str, work.Tally]) -> list[dict[str, object]]:
    """What all requests did. That leaves out a first call's set-up, and clearing up after a request."""
    sites: dict[work.Site, dict[str, object]] = defaultdict(dict)
    for (site, quantity), amount in functools.reduce(operator.and_, by_request.values()).items():
        sites[site][quantity] = amount
    return [site.as_fields() | {"amounts": amounts} for site, amounts in sites.items()]
