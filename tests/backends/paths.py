"""The repository's folders that the backends' tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
MINIATURES = ROOT / "scenarios" / "mini"
