"""Building an MoE layer with a fused shared expert must make every tensor on the model's device."""

import os

from vrepro_backends import probe


def main() -> None:
    os.environ.setdefault("VLLM_ROCM_USE_AITER", "1")
    os.environ.setdefault("VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS", "1")
    config = probe.config("deepseek")
    model = config.model_config.hf_config
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE

    with probe.stray_tensors() as strays:
        probe.layer(config, DeepseekV2MoE, model, config.parallel_config, prefix="model.layers.0.mlp")
    # All are named, so that the known one hides no other.
    makers = ", ".join(sorted({stray.function for stray in strays}))
    assert not strays, f"{makers} makes a tensor on {strays[0].device} for a model on {probe.device()}"


if __name__ == "__main__":
    main()
