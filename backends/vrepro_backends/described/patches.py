"""Every change that the described GPU makes to vLLM, torch and Triton, and why.

A row applies when its module is imported, so a tree without that module is left alone. A module that
lacks the row's name makes the run untestable, unless the row is optional.
"""

from .patching import Patch

_SPARSE_OPS = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"

# For servers and scripts alike. Nothing here redirects an allocation.
EVERYWHERE = (
    *(
        Patch(
            module,
            "",
            "stand_ins.flash_attn_package:importable",
            "without AITER, MLA prefills with flash-attn, and up to 0.14 nothing loads without it.",
            during_import=True,
        )
        for module in ("vllm.attention.utils.fa_utils", "vllm.v1.attention.backends.fa_utils")
    ),
    Patch(
        "vllm._custom_ops",
        "",
        "stand_ins.compiled:register",
        "the build's compiled ops are for a GPU.",
    ),
    Patch(
        "torch.distributed.rendezvous",
        "_create_c10d_store",
        "adjustments:in_a_file",
        "torch's TCP store listens on every address with no password, and asks DNS about loopback.",
    ),
    Patch(
        "vllm.model_executor.models.registry",
        "_run_in_subprocess",
        "adjustments:in_this_process",
        "a child process only keeps the GPU uninitialized, at the price of importing everything again.",
    ),
    Patch(
        "vllm.v1.worker.worker_base",
        "WorkerWrapperBase.init_worker",
        "shortfalls:reporting",
        "loading a worker, its plugins and its extension can need what has no stand-in.",
        optional=True,
    ),
)

# Beside those, where the tensors are on a CPU.
ON_CPU = (
    Patch(
        "vllm.platforms.interface",
        "",
        "device:describe_properties",
        "vLLM asks torch for the GPU's architecture and compute units.",
    ),
    Patch(
        "vllm.distributed.parallel_state",
        "GroupCoordinator.__init__",
        "adjustments:group_on_cpu",
        "a process group on ROCm puts its tensors on `cuda`.",
    ),
    Patch(
        "vllm.v1.core.sched.scheduler",
        "Scheduler.__init__",
        "adjustments:with_fewer_blocks",
        "it makes an object for each of millions of blocks, and in time touches them all.",
    ),
    Patch(
        "triton.runtime.interpreter",
        "InterpretedFunction.run",
        "adjustments:in_lockstep",
        "Triton's interpreter is slow, wrong in bfloat16, and checks no address.",
    ),
    Patch(
        "triton.runtime.autotuner",
        "Autotuner._bench",
        "adjustments:first_config",
        "timing a kernel needs a GPU.",
    ),
)

# Beside those, unless the scenario turns the check off.
MEMORY_CHECK = (
    *(
        Patch(
            "torch",
            f"{owner}.data_ptr",
            "memory_check.allocations:remembering",
            "a kernel may read this address from a table of pointers.",
        )
        for owner in ("Tensor", "UntypedStorage")
    ),
    Patch(
        "vllm.v1.worker.utils",
        "AttentionGroup.create_metadata_builders",
        "memory_check.overwrites:watching_builders",
        "attention metadata says which slot each token is written to.",
        optional=True,
    ),
)

_MHC_IN_TORCH = (
    Patch(
        "vllm.model_executor.layers.mhc",
        "HAS_TILELANG_MHC",
        "adjustments:off",
        "TileLang would compile for the described GPU, and vLLM has these kernels in torch too.",
        optional=True,
    ),
    Patch(
        "vllm.model_executor.layers.mhc",
        "_aiter_mhc_supported",
        "adjustments:never",
        "AITER's hyper-connection kernels have no stand-in, and vLLM has its own in torch.",
    ),
)
_ANY_TOP_K = Patch(
    "vllm.model_executor.layers.indexer_topk",
    "SparseIndexerTopk.resolve_backend",
    "adjustments:for_any_top_k",
    "it refuses a miniature's small top-k, for which AITER has no kernel.",
)

# Or where they are on an NVIDIA GPU. torch then tells the truth about it, as Triton and Inductor need.
ON_NVIDIA = (
    Patch(
        "vllm._custom_ops",
        "",
        "stand_ins.views:register",
        "graphs and pinned buffers need two more compiled ops.",
    ),
    Patch(
        "vllm.v1.worker.gpu_worker",
        "",
        "adjustments:watch_compiles",
        "the result lists the kernels that were compiled late.",
    ),
    Patch(
        "vllm.model_executor.warmup.jit_warmup_tilelang_helper",
        "VllmTileLangJitKernel.compile",
        "adjustments:never",
        "warm-up compiles TileLang's kernels even where torch takes their place.",
    ),
    *_MHC_IN_TORCH,
    _ANY_TOP_K,
)

# Only where a CPU's worker is loaded.
IN_WORKER = (
    Patch("torch", "", "device:describe_runtime", "the worker uses streams and reads the GPU's memory."),
    Patch("torch", "empty", "memory:counted", "KV sizing must see workspaces that no host could hold."),
    Patch("torch", "zeros", "memory:counted", "the KV cache is larger than the host's memory."),
    Patch(
        "torch",
        "Tensor.is_cuda",
        "adjustments:true_for_vllm",
        "vLLM's kernel wrappers refuse, or take another path for, a tensor that is not on the GPU.",
    ),
    Patch("torch", "mm", "matmul:batched", "16-bit products are slow on a CPU."),
    Patch("torch", "bmm", "matmul:batched", "16-bit products are slow on a CPU."),
    Patch("torch.nn.functional", "linear", "matmul:linear", "16-bit products are slow on a CPU."),
    Patch(
        "vllm.v1.worker.gpu_worker",
        "Worker._scoped_allocator_max_split",
        "adjustments:no_context",
        "it configures the GPU's allocator.",
        optional=True,
    ),
    Patch(
        "vllm.v1.worker.gpu.buffer_utils",
        "UvaBuffer.__init__",
        "adjustments:shared_buffer",
        "it maps pinned memory into the GPU.",
    ),
    Patch(
        "vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe",
        "init_aiter_topK_meta_data",
        "adjustments:allocating_on_cpu",
        "it allocates on `cuda` whatever the model's device.",
    ),
    *_MHC_IN_TORCH,
    Patch(
        "vllm.v1.attention.ops.chunked_prefill_paged_decode",
        "chunked_prefill_paged_decode",
        "stand_ins.triton_ops:paged_attention",
        "it decodes with a HIP kernel.",
    ),
    Patch(
        _SPARSE_OPS,
        "rocm_sparse_attn_prefill",
        "stand_ins.triton_ops:sparse_attention",
        "it is too slow to interpret.",
    ),
    Patch(
        _SPARSE_OPS,
        "rocm_sparse_attn_decode_bf16",
        "stand_ins.triton_ops:sparse_attention",
        "it is too slow to interpret.",
        optional=True,
    ),
    Patch(
        "vllm.models.deepseek_v32.common.kernels",
        "fused_q",
        "stand_ins.query_ops:fused_q",
        "it is too slow to interpret on a long prompt.",
    ),
    _ANY_TOP_K,
    Patch(
        "vllm.models.glm5next.nvidia.ops.kpool_compress",
        "fwht128_quant_fp8",
        "stand_ins.query_ops:hadamard_q",
        "it is too slow to interpret on a long prompt.",
    ),
    Patch(
        "vllm.v1.attention.ops.triton_decode_attention",
        "decode_attention_fwd",
        "stand_ins.triton_ops:mla_decode",
        "it is too slow to interpret.",
    ),
)
