"""A pasted command, script or bug report becomes a scenario. Nothing in it is executed.

The way through: page ▸ repair ▸ shell (words) ▸ launchers ▸ options, traffic ▸ assemble.
"""

from vrepro.scenario.paste.assemble import MAX_BYTES, Imported, import_paste

__all__ = ["MAX_BYTES", "Imported", "import_paste"]
