"""A scenario that runs as posted: it names no folder of the machine that made it."""

import json
from pathlib import Path
from typing import Any

from vrepro.builds.spec import UPSTREAM, is_url
from vrepro.records import BuildRecord
from vrepro.search.triage.model_config import config_in

_LONGEST_CONFIG = 30_000  # A comment on GitHub holds 65,536 characters.


def portable(document: dict[str, Any], ran: BuildRecord | None) -> tuple[dict[str, Any], list[str]]:
    """With the options that it needs besides. `ran` is the build that the document's `build` became."""
    document, options = dict(document), []
    if (model := Path(document.get("model", ""))).is_absolute() and config_in(model):
        document |= {"model": model.name, "hf_config": document.get("hf_config", str(model))}
    if (config := Path(document.get("hf_config", ""))).is_absolute():
        kept = {key: value for key, value in config_in(config).items() if key != "_name_or_path"}
        document["hf_config"] = json.dumps(kept)
        if len(document["hf_config"]) > _LONGEST_CONFIG:
            document["hf_config"], options = config.name.replace("--", "/"), ["--hf-config", "CONFIG_FOLDER"]
    if document.get("build", "").startswith("/"):
        commit = document["build"].partition("@")[2] or (ran and ran.commit)
        document["build"] = f"{UPSTREAM}@{commit}" if commit else ran and ran.version
    if not is_url(aiter := document.get("aiter", "")):
        document["aiter"] = aiter.rpartition("@")[2]
    return {key: value for key, value in document.items() if value not in (None, "")}, options
