# yaml-language-server: $schema=schema.json
version: 1
name: moe-metadata-device
about: >-
  The table of top-k ids for a fused shared expert is made on "cuda", whatever the model's device: the part
  of device-placement's report that was never fixed. Fails on 0.35.0, in init_aiter_topK_meta_data.
links:
  - https://github.com/vllm-project/vllm/pull/31729
  - https://github.com/vllm-project/vllm/pull/31178
tags: [probe, open]
needs: {gpus: 1, accelerator: [MI300X, MI350X, MI355X]}
describe: MI355X
backend: upstream  # vLLM makes the table under the bundled backend too, which then ignores it
env: {VLLM_ROCM_USE_AITER: 1, VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: 1}
steps:
  - {name: probe, script: probes/moe_metadata_device.py}
profiles:
  mini: {needs: {gpus: 0}}
history:
  bad: {build: 0.35.0, backend: upstream}
