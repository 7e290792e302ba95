# yaml-language-server: $schema=schema.json
version: 1
name: deepseek-gsm8k
about: >-
  With shared-expert fusion on, DeepSeek-R1 falls from 0.95 to 0.01 on gsm8k and logs no error, because
  routing leaves the shared expert out.
links:
  - https://github.com/vllm-project/vllm/pull/31221
  - https://github.com/vllm-project/vllm/pull/31523
tags: [headline]
model: deepseek-ai/DeepSeek-R1
needs: {gpus: 8, accelerator: [MI350X, MI355X]}
backend: bundled
env: {VLLM_ROCM_USE_AITER: 1, VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: 1}
flags:  # never enforce-eager: it turns all custom ops on, which hides the bug
  tensor-parallel-size: 8
steps:
  - {name: gsm8k, eval: {task: gsm8k, fewshot: 5, concurrency: 64}}
  - {name: drift, logprobs: {}}
expect:
  accuracy: {min: 0.93}  # reported: 0.9477 ± 0.0061
backends:
  bundled:
    expect: {ops: {mla: bundled/*, moe_routing: bundled/*, shared_expert: bundled/fused}}
profiles:
  mini:
    model: mini/deepseek
    needs: {gpus: 0}
    describe: MI355X
    flags: {tensor-parallel-size: 1, max-num-batched-tokens: 2048, max-num-seqs: 64}
    steps:
      - name: word-problems
        eval:
          task: gsm8k
          fewshot: 5
          limit: 100
          concurrency: 50
          data: word_problems/generate.py
          label: generated word problems, not GSM8K
          gen_kwargs: {max_gen_toks: 64}  # an answer takes about 40; a broken model would never stop
      - {name: drift, logprobs: {}}
    expect: {accuracy: {min: 0.90}}
  mini-gpu:
    model: mini/deepseek
    needs: {gpus: 1, accelerator: []}
    describe: MI355X
    flags:
      tensor-parallel-size: 1
      max-num-batched-tokens: 2048
      max-num-seqs: 64
      gpu-memory-utilization: 0.25  # a size in bytes would turn the extensible KV cache off
      kernel-config: {enable_jit_warmup: false}  # spares minutes of compiling samplers
    steps:
      - name: word-problems
        eval:
          task: gsm8k
          fewshot: 5
          concurrency: 64
          data: word_problems/generate.py
          label: generated word problems, not GSM8K
          gen_kwargs: {max_gen_toks: 64}
    expect: {accuracy: {min: 0.90}, graphs_captured: {min: 1}}
