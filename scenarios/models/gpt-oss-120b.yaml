# yaml-language-server: $schema=../schema.json
version: 1
name: gpt-oss-120b
about: gpt-oss-120b in MXFP4, on AITER's unified attention.
tags: [models]
model: openai/gpt-oss-120b
needs: {gpus: 8, accelerator: [MI355X, MI350X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  max-model-len: 32768
  attention-backend: ROCM_AITER_UNIFIED_ATTN
steps:
  - {name: mixed, requests: {count: 3, concurrency: 2, prompt_tokens: [100, 2000], output_tokens: 4}}
