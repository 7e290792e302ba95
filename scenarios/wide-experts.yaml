# yaml-language-server: $schema=schema.json
version: 1
name: wide-experts
about: DeepSeek-R1 with data-parallel attention, and its experts spread over two nodes.
tags: [servers]
model: deepseek-ai/DeepSeek-R1
needs: {gpus: 8, nodes: 2, accelerator: [MI350X, MI355X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags: {data-parallel-size: 16, enable-expert-parallel: true}
steps:
  - {name: gsm8k, eval: {task: gsm8k, fewshot: 5, concurrency: 64}}
expect:
  accuracy: {min: 0.93}
profiles:
  mini: &mini  # both ranks on one machine
    model: mini/deepseek
    needs: {gpus: 0, nodes: 1}
    describe: MI355X
    flags: {data-parallel-size: 2, max-num-batched-tokens: 2048, max-num-seqs: 64}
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
    expect: {accuracy: {min: 0.90}}
  mini-nodes:  # one rank on each of two nodes, which need no GPU
    <<: *mini
    needs: {gpus: 0}
