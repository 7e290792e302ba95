# yaml-language-server: $schema=../schema.json
version: 1
name: deepseek-r1
about: DeepSeek-R1 in block fp8, with an fp8 KV cache and its MTP layer.
tags: [models]
model: deepseek-ai/DeepSeek-R1
needs: {gpus: 8, accelerator: [MI355X, MI350X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  max-model-len: 32768
  kv-cache-dtype: fp8
  speculative-config: {method: mtp, num_speculative_tokens: 1}
steps:
  - {name: mixed, requests: {count: 3, concurrency: 2, prompt_tokens: [100, 2000], output_tokens: 4}}
