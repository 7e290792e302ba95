# yaml-language-server: $schema=../schema.json
version: 1
name: deepseek-v3.2
about: DeepSeek-V3.2, with sparse attention.
tags: [models]
model: deepseek-ai/DeepSeek-V3.2
needs: {gpus: 8, accelerator: [MI355X, MI350X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  max-model-len: 32768
steps:
  - {name: mixed, requests: {count: 3, concurrency: 2, prompt_tokens: [100, 2000], output_tokens: 4}}
