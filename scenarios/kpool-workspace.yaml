# yaml-language-server: $schema=schema.json
version: 1
name: kpool-workspace
about: >-
  Glm5Next's pooled indexer reserves no workspace for its decode logits while vLLM profiles, so a large
  decode step finds the workspace locked and too small. Fixed in 0.34.0; passes on 0.35.0.
links:
  - https://github.com/vllm-project/vllm/issues/55132
  - https://github.com/vllm-project/vllm/pull/58014
tags: [probe, open]
needs: {gpus: 1, accelerator: [MI300X, MI350X, MI355X]}
describe: MI355X
backend: bundled
env: {VLLM_ROCM_USE_AITER: 1}
steps:
  - {name: probe, script: probes/kpool_workspace.py}
profiles:
  mini: {needs: {gpus: 0}}
history:
  bad: {build: 0.33.0, backend: upstream}
  good: {build: 0.34.0, backend: upstream}
