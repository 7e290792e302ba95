"""A block size that the chosen attention backend cannot serve must be refused at start-up."""

import inspect

import torch

from vrepro_backends import probe

BLOCK_SIZE = 1


def main() -> None:
    config = probe.config("deepseek", attention_backend="TRITON_MLA", block_size=BLOCK_SIZE)
    try:
        from vllm.v1.attention.selector import get_attn_backend
    except ModuleNotFoundError:  # before 0.14
        from vllm.attention.selector import get_attn_backend

    layer = {"head_size": 576, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "use_mla": True}
    if "block_size" in inspect.signature(get_attn_backend).parameters:  # later it comes from the config
        layer["block_size"] = BLOCK_SIZE
    with probe.one_rank(config):
        try:
            backend = get_attn_backend(**layer)
        except ValueError as refusal:
            reason = str(refusal).rpartition("Reason")[2]  # what comes before it may quote the whole config
            if "block size" not in reason.replace("_", " "):
                probe.untestable(f"The backend was refused, but not for its block size: {refusal}")
            print(f"Refused, as it should be: {refusal}")
            return
    assert backend.supports_block_size(BLOCK_SIZE), (
        f"{backend.get_name()} takes block size {BLOCK_SIZE}, which it does not support"
    )


if __name__ == "__main__":
    main()
