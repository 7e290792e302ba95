# yaml-language-server: $schema=../schema.json
version: 1
name: doctor
about: The stages of `vrepro doctor --full`, one a profile.
flags: {gpu-memory-utilization: 0.5}  # none needs an empty GPU
timeouts: {step: 10m}
steps: [{name: check, script: {path: gpu_checks.py, args: [torch]}}]
profiles:
  torch: {}
  sums:
    steps: [{name: check, script: {path: gpu_checks.py, args: [sums]}}]
  collective:
    steps: [{name: check, script: {path: gpu_checks.py, args: [collective]}}]
  aiter:
    jit_cache: cold
    timeouts: {step: 30m}
    steps: [{name: check, script: {path: gpu_checks.py, args: [aiter]}}]
  kernels:
    timeouts: {step: 60m}  # AITER may compile its modules first
    steps: [{name: check, script: {path: gpu_checks.py, args: [kernels]}}]
  miniature:
    model: mini/llama
    describe: MI355X  # no effect on an AMD GPU
    flags:
      attention-backend: TRITON_ATTN  # AITER has its own stage
      max-model-len: 1024
      max-num-seqs: 4
      max-num-batched-tokens: 1024
      kv-cache-memory-bytes: 256M
      gpu-memory-utilization: 0.05
      kernel-config: {enable_jit_warmup: false}  # spares minutes of compiling samplers
    steps: [{name: answer, requests: {count: 2, concurrency: 2, prompt_tokens: 100, output_tokens: 8}}]
