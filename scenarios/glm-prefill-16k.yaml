# yaml-language-server: $schema=schema.json
version: 1
name: glm-prefill-16k
about: >-
  A 20,000-token prompt in 16,384-token chunks gives a GPU memory fault on every rank. The indexer's tail
  cache keeps one block a request, yet the slot-mapping kernel indexes its block table by position, far past
  the end.
links:
  - https://github.com/vllm-project/vllm/issues/57227
  - https://github.com/vllm-project/vllm/pull/57317
tags: [headline, history]
model: zai-org/GLM-5.3-Flash
needs: {gpus: 8, accelerator: [MI350X, MI355X]}
backend: bundled
# The report's conditions: breakable graphs, empty caches and no warm-up. The stray load needs none of them.
env: {VLLM_ROCM_USE_AITER: 1, VLLM_USE_BREAKABLE_CUDAGRAPH: 1}
jit_cache: cold
flags:
  tensor-parallel-size: 8
  enable-expert-parallel: true
  distributed-executor-backend: mp
  attention-backend: ROCM_AITER_MLA_SPARSE
  max-num-batched-tokens: 16384
  max-model-len: 524288
  max-num-seqs: 512
  language-model-only: true  # from 0.35.0 on, only the Rust frontend may load the vision part
  kernel-config: {enable_jit_warmup: false}
  compilation-config: {cudagraph_mode: FULL_AND_PIECEWISE}
  enable-prefix-caching: true
  enable-logging-iteration-details: true  # shows the chunks
steps:
  - name: prefill-cold
    requests: {prompt_tokens: 20000, shared_prefix_tokens: 20000, output_tokens: 16}
    # A hybrid model ends a chunk on a cache block, which can be a little short of the budget.
    expect: {largest_chunk: {min: 15000, max: 16384}, cached_tokens: {max: 0}}
  - name: mixed
    requests: {count: 6, concurrency: 3, prompt_tokens: [301, 1201], output_tokens: [8, 32]}
    expect: {mixed_batches: {min: 1}}
  - name: cached-decode
    requests: {count: 2, concurrency: 2, prompt_tokens: 20032, shared_prefix_tokens: 20000, output_tokens: 16}
    expect: {cached_tokens: {min: 30000}}
expect:
  memory_faults: {max: 0}
  graphs_captured: {min: 1}
backends:
  bundled:
    expect: {ops: {sparse_mla: bundled/*, indexer: bundled/*}}
profiles:
  mini:
    model: mini/glm
    needs: {gpus: 0}
    describe: MI355X
    flags:
      tensor-parallel-size: 1
      distributed-executor-backend: null
      max-model-len: 32768
      max-num-seqs: 16
  mini-gpu:
    model: mini/glm
    needs: {gpus: 1, accelerator: []}
    describe: MI355X
    flags:
      tensor-parallel-size: 1
      distributed-executor-backend: null
      max-model-len: 32768
      max-num-seqs: 16
      gpu-memory-utilization: 0.25  # a size in bytes would turn the extensible KV cache off
      # Large enough that the short prompts replay piecewise graphs, as they do with 512 sequences.
      compilation-config: {cudagraph_capture_sizes: [1, 2, 4, 16, 128, 1024]}
history:  # 0.30.0 does not boot without the first patch
  bad: {build: 0.30.0, backend: upstream, patches: [patches/declare-topk-hook.patch]}
  good:
    build: 0.30.0
    backend: upstream
    patches: [patches/declare-topk-hook.patch, patches/skip-tail-slot-mapping.patch]
