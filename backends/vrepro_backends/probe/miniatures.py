"""vLLM's configuration for a model that is nothing but a small config.json."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from .outcome import setting_up

# Unlike the served miniatures, these have no weights or tokenizer and must load in old releases too.
_DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 256,
    "max_position_embeddings": 4096,
    "num_hidden_layers": 1,
    "num_nextn_predict_layers": 0,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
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
