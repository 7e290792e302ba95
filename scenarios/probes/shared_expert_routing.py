"""With its shared expert fused, DeepSeek's MoE layer must route every token to that expert too."""

import os

import torch

from vrepro_backends import probe

TOKENS = 4


def main() -> None:
    os.environ.setdefault("VLLM_ROCM_USE_AITER", "1")
    os.environ.setdefault("VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS", "1")
    config = probe.config("deepseek")  # not eager: that turns every custom op on, and hides the fault
    model = config.model_config.hf_config
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE

    moe = probe.layer(config, DeepseekV2MoE, model, config.parallel_config, prefix="model.layers.0.mlp")
    if moe.shared_experts is not None:
        print("The shared expert is not fused: it runs as an MLP of its own.")
        return
    tokens = torch.randn(TOKENS, model.hidden_size, dtype=torch.bfloat16, device=probe.device())
    with probe.one_step(config), probe.aiter_calls("aiter.fused_moe") as calls:
        moe(tokens)

    print("AITER calls:", ", ".join(call.name for call in calls) or "none")
    routed = [call.arguments["topk_ids"] for call in calls if call.name == "fused_moe"]
    if not routed:
        probe.untestable("The experts did not run in AITER's fused_moe, so their ids were not seen.")
    print("Experts of each token:", routed[0].tolist())
    shared_expert = model.n_routed_experts  # its weights follow those of the routed ones
    assert (routed[0] == shared_expert).any(dim=1).all(), "the shared expert is missing from the routed ids"


if __name__ == "__main__":
    main()
