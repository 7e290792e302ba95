# yaml-language-server: $schema=../schema.json
version: 1
name: glm-5
about: GLM-5 in block fp8, with sparse attention.
tags: [models]
model: zai-org/GLM-5-FP8
needs: {gpus: 8, accelerator: [MI355X, MI350X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  max-model-len: 32768
steps:
  - {name: mixed, requests: {count: 3, concurrency: 2, prompt_tokens: [100, 2000], output_tokens: 4}}
