# yaml-language-server: $schema=schema.json
version: 1
name: block-size-validation
about: >-
  An explicit TRITON_MLA takes --block-size 1, which it cannot serve, because the ROCm platform drops the
  block size before it validates the backend. Start-up should refuse it.
links:
  - https://github.com/vllm-project/vllm/pull/36274
  - https://github.com/vllm-project/vllm/pull/36846
tags: [history, probe]
needs: {gpus: 1, accelerator: [MI300X, MI350X, MI355X]}
describe: MI355X
backend: bundled
steps:
  - {name: probe, script: probes/block_size_validation.py}
profiles:
  mini: {needs: {gpus: 0}}
history:
  bad: {build: 0.18.0, backend: upstream}
  good: {build: 0.19.0, backend: upstream}
