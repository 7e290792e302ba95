"""A pasted command, script or bug report becomes a scenario. Nothing in it is executed.

The way through: discover (manifests, page ▸ repair ▸ shell, Python, a log) ▸ launchers ▸ programs ▸ assemble.
Sentences take another way to assemble: clauses ▸ mentions, in the build's vocabulary ▸ prose.
"""

from vrepro.importer.assemble import MAX_BYTES, Imported, import_paste
from vrepro.importer.choices import Choices, parse_variables

__all__ = ["MAX_BYTES", "Choices", "Imported", "import_paste", "parse_variables"]
