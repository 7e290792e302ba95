version: 1
name: sparse-mla-float16
about: vLLM 0.36.0 starts sparse MLA in float16, and AITER 0.1.20's decode kernel refuses the first queries.
model: deepseek-ai/DeepSeek-V3.2
needs: {gpus: 8, accelerator: [MI350X, MI355X]}
env: {VLLM_ROCM_USE_AITER: 1}
flags: {tensor-parallel-size: 8, max-model-len: 8192, dtype: float16}
steps:
  - requests: {count: 2, concurrency: 2, prompt_tokens: [100, 700], output_tokens: 3}
