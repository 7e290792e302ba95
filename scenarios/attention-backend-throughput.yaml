# yaml-language-server: $schema=schema.json
version: 1
name: attention-backend-throughput
about: >-
  The attention backend that ROCm chooses by default gives Qwen3-Next less than half the throughput of
  ROCM_ATTN: 4,158 against 9,228 tokens/s. For Qwen/Qwen3.5-35B-A3B it was 6,368 against 9,602. A sweep
  holds the default against its baseline; `matrix --vary flags.attention-backend=null,ROCM_ATTN` compares them.
tags: [throughput]
model: Qwen/Qwen3-Next-80B-A3B-Instruct
needs: {gpus: 8, accelerator: [MI350X, MI355X]}
backend: upstream  # the bundled backend takes over whichever is chosen
flags: {tensor-parallel-size: 8, load-format: dummy, dtype: float16}
steps:
  # The reported totals come to 128 output tokens a prompt.
  - {name: bench, bench: {count: 128, concurrency: 128, prompt_tokens: 1024, output_tokens: 128}}
profiles:
  mini:  # shows which backend is chosen; a CPU's speed says nothing of an AMD kernel's
    model: mini/llama
    needs: {gpus: 0}
    describe: MI355X
    flags: {tensor-parallel-size: 1, max-model-len: 1024, max-num-batched-tokens: 512, max-num-seqs: 8}
    steps:
      - {name: bench, bench: {count: 4, concurrency: 4, prompt_tokens: 64, output_tokens: 8}}
    gates: {timing: 50%}  # a CPU is shared with whatever else runs
