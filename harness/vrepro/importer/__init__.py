"""A pasted command, script or bug report becomes a scenario. Nothing in it is executed.

The way through: discover (manifests, page ▸ repair ▸ shell, Python, a log) ▸ launchers ▸ programs ▸ assemble.
"""

from vrepro.importer.assemble import MAX_BYTES, Choices, Imported, import_paste, parse_variables

__all__ = ["MAX_BYTES", "Choices", "Imported", "import_paste", "parse_variables"]
