# yaml-language-server: $schema=schema.json
version: 1
name: prefill-decode
about: >-
  DeepSeek-R1 on a prefill and a decode server behind vllm-router. Its answers must stay right, and its
  prompts must really come over from the prefill server.
tags: [servers]
model: deepseek-ai/DeepSeek-R1
needs: {gpus: 8, accelerator: [MI350X, MI355X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags: {tensor-parallel-size: 8}
servers:
  prefill: {role: prefill, flags: {enforce-eager: true}}
  decode: {role: decode}
transfer: {connector: moriio}
steps:
  - {name: gsm8k, eval: {task: gsm8k, fewshot: 5, concurrency: 64}}
expect:
  accuracy: {min: 0.93}
  transferred_share: {min: 0.99}
profiles:
  mini: &mini
    model: mini/deepseek
    needs: {gpus: 0}
    describe: MI355X
    flags: {tensor-parallel-size: 1, max-num-batched-tokens: 2048, max-num-seqs: 64}
    steps:
      - name: word-problems
        eval:
          task: gsm8k
          fewshot: 5
          limit: 20
          concurrency: 20
          data: word_problems/generate.py
          label: generated word problems, not GSM8K
          gen_kwargs: {max_gen_toks: 64}
      - {name: reference, logprobs: {reference: transformers}}
    expect: {accuracy: {min: 0.90}}
  mini-nixl:
    <<: *mini
    transfer: {connector: nixl}
  mini-read:
    <<: *mini
    transfer: {connector: moriio, options: {read_mode: true}}
