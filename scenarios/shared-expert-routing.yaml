# yaml-language-server: $schema=schema.json
version: 1
name: shared-expert-routing
about: >-
  With shared-expert fusion on and without --enforce-eager, routing skips AITER and gives top-k ids that
  lack the shared expert. This is the cause of deepseek-gsm8k's collapse, shown on one MoE layer.
  No release has it.
links:
  - https://github.com/vllm-project/vllm/pull/31221
  - https://github.com/vllm-project/vllm/pull/31523
tags: [probe]
model: deepseek-ai/DeepSeek-R1
needs: {gpus: 8, accelerator: [MI350X, MI355X]}
describe: MI355X
backend: bundled
env: {VLLM_ROCM_USE_AITER: 1, VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: 1}
flags: {tensor-parallel-size: 8}
steps:
  - {name: probe, script: probes/shared_expert_routing.py}
  # Reported: 0.01 broken and 0.95 fixed, so a few questions tell them apart.
  - {name: gsm8k, eval: {task: gsm8k, fewshot: 5, limit: 100, concurrency: 64}}
expect:
  accuracy: {min: 0.8}
backends:
  bundled:
    expect: {ops: {moe_routing: bundled/*, shared_expert: bundled/fused}}
profiles:
  mini:
    model: null
    needs: {gpus: 0}
    flags: null
    steps:
      - {name: probe, script: probes/shared_expert_routing.py}
    expect: {accuracy: null}
history:
  bad:
    build: https://github.com/vllm-project/vllm@87f1b8ca2c94d173ac8b2f149ffbdd55b9adc800
    backend: upstream
  good:
    build: https://github.com/vllm-project/vllm@1a834df2d40d3279712e5c8d4b8c326d52b1f523
    backend: upstream
