# yaml-language-server: $schema=../schema.json
version: 1
name: llama-3.3-70b
about: Llama 3.3 70B on AITER's flash attention, with an fp8 KV cache.
tags: [models]
model: unsloth/Llama-3.3-70B-Instruct
needs: {gpus: 8, accelerator: [MI355X, MI350X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  max-model-len: 32768
  attention-backend: ROCM_AITER_FA
  kv-cache-dtype: fp8
steps:
  - {name: mixed, requests: {count: 3, concurrency: 2, prompt_tokens: [100, 2000], output_tokens: 4}}
