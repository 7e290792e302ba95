"""Which line of the build added work to a step."""

from collections import Counter
from typing import Any

Site = dict[str, Any]
"""A line of `work.jsonl`."""


def _amounts(sites: list[Site], quantity: str, keys: tuple[str, ...]) -> Counter[tuple[str, ...]]:
    amounts: Counter[tuple[str, ...]] = Counter()
    for site in sites:
        amounts[tuple(site[key] for key in keys)] += site["amounts"].get(quantity, 0)
    return amounts


def most_added(before: list[Site], after: list[Site], quantity: str) -> str:
    """Lines move and are reworded between builds, so the op is chosen first, and its line last."""
    for keys in (("op",), ("op", "file"), ("op", "file", "source")):
        added = _amounts(after, quantity, keys) - _amounts(before, quantity, keys)
        for place, _ in added.most_common(1):
            after = [site for site in after if tuple(site[key] for key in keys) == place]
    site = max(after, key=lambda site: site["amounts"].get(quantity, 0))
    return f"{site['op']} at {site['file']}:{site['line']}"
