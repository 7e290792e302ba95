# yaml-language-server: $schema=schema.json
version: 1
name: device-placement
about: >-
  The sparse indexer's logits functions make tensors on "cuda", whatever device their inputs are on.
  0.22.0 fixed the torch forms, and 0.23.0 the paged wrapper.
links:
  - https://github.com/vllm-project/vllm/pull/31729
tags: [history, probe]
needs: {gpus: 1, accelerator: [MI300X, MI350X, MI355X]}
describe: MI355X
backend: bundled
env: {VLLM_ROCM_USE_AITER: 1}
steps:
  - {name: probe, script: probes/device_placement.py}
backends:
  bundled:
    expect: {ops: {indexer: bundled/*}}
profiles:
  mini: {needs: {gpus: 0}}
history:
  bad: {build: 0.21.0, backend: upstream}
  good: {build: 0.23.0, backend: upstream}
