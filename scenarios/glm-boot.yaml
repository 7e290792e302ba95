# yaml-language-server: $schema=schema.json
version: 1
name: glm-boot
about: >-
  GLM-5.3-Flash dies at boot, because its MLA layer calls a hook that the ROCm sparse attention lacks.
links:
  - https://github.com/vllm-project/vllm/issues/57248
  - https://github.com/vllm-project/vllm/pull/57252
tags: [headline, history]
model: zai-org/GLM-5.3-Flash
needs: {gpus: 8, accelerator: [MI350X, MI355X]}
backend: bundled
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  tensor-parallel-size: 8
  enable-expert-parallel: true
  distributed-executor-backend: mp
  attention-backend: ROCM_AITER_MLA_SPARSE
  max-num-batched-tokens: 16384
  max-model-len: 524288
  max-num-seqs: 512
  language-model-only: true  # from 0.35.0 on, only the Rust frontend may load the vision part
steps:
  - {name: answer, requests: {prompt_tokens: 300, output_tokens: 8}}
backends:
  bundled:
    expect: {ops: {sparse_mla: bundled/*, indexer: bundled/*, moe_routing: bundled/*}}
profiles:
  mini:
    model: mini/glm  # Glm5Next, the architecture of GLM-5.3-Flash
    needs: {gpus: 0}
    describe: MI355X
    flags:
      tensor-parallel-size: 1
      distributed-executor-backend: null
      max-num-batched-tokens: 1024
      max-model-len: 8192
      max-num-seqs: 16
  mini-tp8:  # eight real ranks, over gloo
    model: mini/glm-tp8
    needs: {gpus: 0}
    describe: MI355X
    flags: {max-num-batched-tokens: 1024, max-model-len: 8192, max-num-seqs: 16}
  mini-gpu:
    model: mini/glm
    needs: {gpus: 1, accelerator: []}
    describe: MI355X
    flags:
      tensor-parallel-size: 1
      distributed-executor-backend: null
      max-num-batched-tokens: 1024
      max-model-len: 8192
      max-num-seqs: 16
      gpu-memory-utilization: 0.25  # a size in bytes would turn the extensible KV cache off
      kernel-config: {enable_jit_warmup: false}  # spares minutes of compiling samplers
    expect: {graphs_captured: {min: 1}}
history:
  bad: {build: 0.30.0, backend: upstream}
  good: {build: 0.31.0, backend: upstream}
