# yaml-language-server: $schema=../schema.json
version: 1
name: kimi-k2
about: Kimi K2 in block fp8, with eight heads a rank. Its tokenizer is remote code.
tags: [models]
model: moonshotai/Kimi-K2-Instruct
needs: {gpus: 8, accelerator: [MI355X, MI350X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  max-model-len: 32768
  trust-remote-code: true
steps:
  - {name: mixed, requests: {count: 3, concurrency: 2, prompt_tokens: [100, 2000], output_tokens: 4}}
