"""vLLM's configuration for a model that is nothing but a small config.json."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from .outcome import setting_up

# The file is a link to `mini/deepseek`'s config, so that it travels with this package.
_SHIPPED = json.loads(Path(__file__).with_name("deepseek.json").read_bytes())
# With no weights to fit, a probe can have the published head sizes, and one layer that holds experts.
_DEEPSEEK = _SHIPPED | {"qk_nope_head_dim": 128, "v_head_dim": 128, "vocab_size": 256}
_DEEPSEEK |= {"num_hidden_layers": 1, "first_k_dense_replace": 0}
MINIATURES: dict[str, dict[str, Any]] = {
    "deepseek": _DEEPSEEK,
    "deepseek-sparse": {**_DEEPSEEK, "index_n_heads": 16, "index_head_dim": 128, "index_topk": 128},
}


def _model_folder(settings: dict[str, Any]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="vrepro-probe-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


@setting_up("make its config")
def config(model: str = "deepseek", changes: dict[str, Any] | None = None, **flags: Any) -> Any:
    """The `VllmConfig` that `vllm serve` would make of `flags`, with `changes` to the model's config.json."""
    if model not in MINIATURES:
        raise ValueError(f"there is no miniature {model!r}; take one of {', '.join(MINIATURES)}")
    from vllm.engine.arg_utils import EngineArgs

    if "attention_backend" in flags and not hasattr(EngineArgs, "attention_backend"):  # before 0.13
        os.environ["VLLM_ATTENTION_BACKEND"] = flags.pop("attention_backend")
    folder = _model_folder(MINIATURES[model] | (changes or {}))
    return EngineArgs(model=str(folder), **{"skip_tokenizer_init": True, **flags}).create_engine_config()
