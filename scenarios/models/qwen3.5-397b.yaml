# yaml-language-server: $schema=../schema.json
version: 1
name: qwen3.5-397b
about: Qwen3.5, with linear attention and a vision tower.
tags: [models]
model: Qwen/Qwen3.5-397B-A17B
needs: {gpus: 8, accelerator: [MI355X, MI350X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  max-model-len: 32768
steps:
  - {name: mixed, requests: {count: 3, concurrency: 2, prompt_tokens: [100, 2000], output_tokens: 4}}
  - {name: image, requests: {images: 1, output_tokens: 2}}
