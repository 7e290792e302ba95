# yaml-language-server: $schema=../schema.json
version: 1
name: qwen3-235b
about: Qwen3-235B in block fp8, with expert parallelism.
tags: [models]
model: Qwen/Qwen3-235B-A22B-FP8
needs: {gpus: 8, accelerator: [MI355X, MI350X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  max-model-len: 32768
  enable-expert-parallel: true
steps:
  - {name: mixed, requests: {count: 3, concurrency: 2, prompt_tokens: [100, 2000], output_tokens: 4}}
