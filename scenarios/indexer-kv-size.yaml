# yaml-language-server: $schema=schema.json
version: 1
name: indexer-kv-size
about: >-
  32 GiB of KV cache vanish with no error, because the sparse indexer reserves decode logits for every
  batched token rather than for every sequence.
links:
  - https://github.com/vllm-project/vllm/issues/55132
  - https://github.com/vllm-project/vllm/pull/58014
tags: [history]
model: deepseek-ai/DeepSeek-V4.1-Flash
needs: {gpus: 8, accelerator: [MI355X]}
backend: upstream  # the bundled backend has neither this model's attention nor its indexer
env: {VLLM_ROCM_USE_AITER: 1}
flags:
  load-format: dummy
  tensor-parallel-size: 8
  max-model-len: 1048576
  max-num-seqs: 16
  max-num-batched-tokens: 8192
  gpu-memory-utilization: 0.92  # the default at the time of the report
  attention-config: {indexer_kv_dtype: mxfp4}
steps:
  - name: completions
    requests: {count: 16, concurrency: 16, prompt_tokens: [301, 4801], output_tokens: 32}
expect:
  kv_cache_gib: {min: 195}  # reported: 174.95 with the bug, 206.92 without
profiles:
  mini:
    model: mini/glm-dsa
    backend: bundled
    needs: {gpus: 0}
    describe: MI355X
    flags:
      load-format: null
      gpu-memory-utilization: null
      tensor-parallel-size: 1
      attention-config: null
      hf-overrides: {max_position_embeddings: 1048576}
    steps:
      - {name: completions, requests: {count: 2, concurrency: 2, prompt_tokens: [301, 601], output_tokens: 4}}
    expect: {kv_cache_gib: {min: 250}}
  probe:  # for releases too old to serve
    model: null
    needs: {gpus: 0}
    describe: MI355X
    flags: null
    steps: [{script: probes/indexer_kv_size.py}]
    expect: null
history:
  bad: {build: 0.31.0, backend: upstream}
  good: {build: 0.32.0, backend: upstream}
