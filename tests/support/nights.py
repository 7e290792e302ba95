"""Sweeps of made-up results."""

import json
from pathlib import Path

from vrepro.nights.known import load_known_bugs
from vrepro.records import Metrics
from vrepro.search.sweep.cells import SweepSelection
from vrepro.search.sweep.night import SweepPolicy, run_sweep

PATCH = "--- a/vllm/x.py\n+++ b/vllm/x.py\n@@ -1 +1 @@\n-a\n+b\n"


class Nights:
    def __init__(self, bench, folder):
        self.bench, self.folder = bench, folder
        self.text = "model: m, steps: [{name: s, eval: t}]"

    def __call__(
        self,
        *outcomes,
        builds=("0.1.0",),
        names=("toy",),
        against=None,
        settings=(),
        patched=False,
        profile=None,
        known=(),
        files=(),
        **policy,
    ):
        """Each outcome is that of one try; the last repeats. `known` is a file, or its entries."""
        files = [*files, *(self.folder / f"{name}.yaml" for name in names)]
        for name in names:
            (self.folder / f"{name}.yaml").write_text(f"{{name: {name}, {self.text}}}")
        (self.folder / "pr.patch").write_text(PATCH)
        left, self.bench.plans = list(outcomes), []

        def behave(plan, cancel):
            self.cancel = cancel
            outcome = left.pop(0) if left[1:] else left[0]
            return outcome(plan) if callable(outcome) else outcome

        self.bench.behaviour = behave
        options = {"settings": settings, "profile": profile, "patches": [self.folder / "pr.patch"] * patched}
        if not isinstance(known, Path):
            (self.folder / "known.yaml").write_text(json.dumps({"bugs": known}))
        listed = load_known_bugs([known if isinstance(known, Path) else self.folder / "known.yaml"])
        choice = SweepSelection(list(map(str, files)), builds=builds, options=options, against=against)
        return run_sweep(choice, SweepPolicy(listed, **policy), self.bench)[0]


def kinds(sweep):
    return [change.change for change in sweep.changes]


def kv(gib, **more):
    return {"metrics": Metrics(kv_cache_gib=gib), **more}


def killed(_):
    raise KeyboardInterrupt
