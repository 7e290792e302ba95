"""The files in which a vLLM describes itself, for one with a few settings and two recipes."""

RECIPE = """\
meta:
  hardware: {mi325x: unsupported, mi355x: verified}
model:
  model_id: "acme/Big-9"
  base_args: ["--trust-remote-code", "--block-size=16"]
  base_env:
features:
  reasoning: {args: ["--reasoning-parser", "big"]}
  spec_decoding:
    modes:
      mtp: {args: ["--speculative-config", '{"method": "mtp"}']}
      ngram: {args: ["--speculative-config.method", "ngram"], variants: [fp8]}
opt_in_features: [spec_decoding]
variants:
  default: {precision: bf16, vram_minimum_gb: 1800}
  nvfp4: {model_id: "other/Big-9-NVFP4", precision: nvfp4, vram_minimum_gb: 450}
  fp8:
    model_id: "acme/Big-9-FP8"
    precision: fp8
    vram_minimum_gb: 700
    tp: {mi300x: 4}
    hardware_overrides:
      mi300x: {extra_args: ["--block-size", "1"]}
compatible_strategies: [single_node_tp, single_node_dep, multi_node_tp]
hardware_overrides:
  hopper: {extra_args: ["--enforce-eager"]}
  amd:
    extra_args: ["--block-size", "64", "--moe-backend", "aiter"]
    extra_env: {VLLM_ROCM_USE_AITER: "1", HSA_NO_SCRATCH_RECLAIM: 1, NCCL_IB_HCA: $NCCL_IB_HCA}
strategy_overrides:
  single_node_dep:
    hardware_overrides:
      amd: {extra_env: {VLLM_ROCM_USE_AITER: "1"}}
"""
FILES = {
    "recipes/models/acme/Big-9.yaml": RECIPE,
    "recipes/models/acme/Small-1.yaml": "model:\n  model_id: acme/Small-1\n",
}


def small_build(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
