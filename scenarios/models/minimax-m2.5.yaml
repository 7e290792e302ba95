# yaml-language-server: $schema=../schema.json
version: 1
name: minimax-m2.5
about: MiniMax-M2.5 in block fp8, with expert parallelism.
tags: [models]
model: MiniMaxAI/MiniMax-M2.5
needs: {gpus: 8, accelerator: [MI355X, MI350X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  max-model-len: 32768
  enable-expert-parallel: true
  trust-remote-code: true
steps:
  - {name: mixed, requests: {count: 3, concurrency: 2, prompt_tokens: [100, 2000], output_tokens: 4}}
