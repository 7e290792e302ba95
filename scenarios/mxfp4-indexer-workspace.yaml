# yaml-language-server: $schema=schema.json
version: 1
name: mxfp4-indexer-workspace
about: >-
  The MXFP4 indexer sizes its own decode logits, and takes 32 GiB at a 1M context if no config is current
  while vLLM profiles. Passes on 0.35.0, where it takes 0.56 GiB: the worker's fix for indexer-kv-size
  covers it, though the fall-back is still there. Releases before 0.32.0 lack this layer.
links:
  - https://github.com/vllm-project/vllm/issues/55132
  - https://github.com/vllm-project/vllm/pull/58014
tags: [probe, open]
needs: {gpus: 1, accelerator: [MI350X, MI355X]}
describe: MI355X
backend: upstream  # the bundled backend leaves MXFP4 keys to vLLM
env: {VLLM_ROCM_USE_AITER: 1}
steps:
  - {name: probe, script: probes/mxfp4_indexer_workspace.py}
profiles:
  mini: {needs: {gpus: 0}}
history:
  good: {build: 0.35.0, backend: upstream}
