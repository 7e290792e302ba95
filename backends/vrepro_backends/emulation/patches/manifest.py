"""Every patch of the emulation: its target, its code and its reason, by mode and by the time it is made.

A target is `module:name`, or `module:name name ...` for several. Code is `module:name` within this package;
without the name, each target gets its namesake. Code is imported only once its target is, so this table can
be read without torch.
"""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from vrepro_backends import late_compiles
from vrepro_backends.patching import Patch, calling

from ..config import Config, Mode


class Stage(enum.IntEnum):
    TORCH = 1
    """In every process, as torch is imported. These must hide nothing that a probe might look for."""
    VLLM = 2
    """Once vLLM loads its platform. torch's own modules should find no GPU while they load."""
    DEVICE = 3
    """Once a worker, a probe's rank or a script's tensor is on the device."""
    WORKER = 4


@dataclass(frozen=True)
class Section:
    modes: tuple[Mode, ...]
    stage: Stage
    patches: tuple[Patch, ...]
    only_with: str | None = None
    """A field of `Config` that must be set."""

    def applies_to(self, config: Config) -> bool:
        return config.mode in self.modes and (not self.only_with or bool(getattr(config, self.only_with)))


def _section(
    modes: tuple[Mode, ...], stage: Stage, *rows: list[Patch], only_with: str | None = None
) -> Section:
    return Section(modes, stage, tuple(patch for row in rows for patch in row), only_with)


def load(code: str) -> Any:
    return resolve_name(f"vrepro_backends.emulation.{code}")


def _make(how: Callable[..., Any], code: str, *original: Any) -> Any:
    return how(load(code), *original)


def _rows(how: Callable[..., Any], target: str, code: str, reason: str, versions: str = "") -> list[Patch]:
    module, _, names = target.partition(":")
    codes = {name: code if ":" in code else f"{code}:{name.rpartition('.')[2]}" for name in names.split(" ")}
    return [
        Patch(module, name, functools.partial(_make, how, codes[name]), reason, versions) for name in codes
    ]


# The code takes the target's place.
replace = functools.partial(_rows, lambda code, original: code)
# The code is called in the target's place, with the original as its first argument.
around = functools.partial(_rows, calling)
# The code is given the original, and returns what takes its place. A bare module is added to.
wrap = functools.partial(_rows, lambda code, original: code(original))


def during_import(module: str, code: str, reason: str) -> list[Patch]:
    return [Patch(module, "", lambda: load(code)(), reason, during_import=True)]


CPU: tuple[Mode, ...] = ("cpu",)
CUDA: tuple[Mode, ...] = ("cuda",)
DRY: tuple[Mode, ...] = ("dry",)
_COMMUNICATORS = "vllm.distributed.device_communicators"
_ENGRAM = "vllm.models.deepseek_v41.common.engram"
_SPARSE_MLA = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
_PASSES = "vllm.compilation.passes.pass_manager:PostGradPassManager"
_MEMORY = "memory_allocated memory_reserved max_memory_allocated memory_stats reset_peak_memory_stats"
_FACTORIES = (
    "empty zeros ones full rand randn randint randperm arange linspace eye tensor as_tensor empty_strided "
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal "
    "Tensor.new_empty Tensor.new_zeros Tensor.new_ones Tensor.new_full Tensor.new_tensor"
)
_ALONE = "one process stands for a rank, and the others are not there."
_FLASH_ATTN = "without AITER, MLA prefills with flash-attn, and up to 0.14 nothing loads without it."
_ON_GPU = "a tensor on the described GPU must say so, although it lies in the host's memory."
_NATIVE = "AITER's kernels are built for a GPU when they are first called."
_NO_DRIVER = "it needs a GPU's driver."
_NOT_IN_CAPTURE = "a capture must refuse a read of the GPU's values."
_NO_RUST = "the Rust frontend is compiled code, so the Python one serves in its place."
_SHRUNK = "an error that the real model's config does not give is the miniature's, not the build's."
_SOMETIMES = "it is slow to interpret, so after the first batch of each kind torch computes it."
_TOO_SLOW = "it is too slow to interpret."

# fmt: off
MANIFEST = (
    _section(
        CPU + CUDA + DRY, Stage.TORCH,
        around("vllm.v1.worker.worker_base:WorkerWrapperBase.init_worker", "blame:reporting",
               "loading a worker, its plugins and its extension can need what has no stand-in.",
               "vllm>=0.26"),
        around("vllm.multimodal.registry:MultiModalRegistry._create_processing_info", "blame:reporting",
               "some models load their processor even to serve only text.", "vllm>=0.26"),
        around("torch.distributed.rendezvous:_create_c10d_store", "patches.servers:store_in_a_file",
               "torch's TCP store listens on every address with no password, and asks DNS about loopback."),
        replace("vllm.distributed.utils:TCPStore", "patches.servers:open_store",
                "the ranks of data parallelism must meet in the store that the others use."),
        around("vllm.utils.network_utils:make_zmq_socket", "transfer:on_own_address",
               "MoRI-IO's connector listens on every address, with no password.", "vllm>=0.12"),
        replace("vllm.model_executor.models.registry:_run_in_subprocess", "patches.servers:in_this_process",
                "a child process only keeps the GPU uninitialized, at the price of importing everything "
                "again."),
        replace("quark.common.torch_cpp_ext:load_or_jit_stable_abi", "quark",
                "Quark compiles its kernels for a GPU when it is imported."),
        wrap("vllm.envs", "patches.frontend:without_binary", _NO_RUST),
        around("vllm.entrypoints.launchers.frontend_selection:resolve_frontend",
               "patches.frontend:as_if_installed", _NO_RUST),
        during_import("vllm.attention.utils.fa_utils", "aiter.package:with_flash_attn", _FLASH_ATTN),
        during_import("vllm.v1.attention.backends.fa_utils", "aiter.package:with_flash_attn", _FLASH_ATTN),
    ),
    _section(
        CPU + CUDA, Stage.TORCH,
        wrap("vllm._custom_ops", "vllm_ops.library:register", "the build's compiled ops are for a GPU."),
        replace("vllm.model_executor.layers.mhc:HAS_AITER_MHC_FUSED_POST_PRE_DELAYED_RMS_NORM",
                "patches.models:ABSENT", "that kernel has no stand-in, and models read this as they load.",
                "vllm>=0.35"),
        around("vllm.engine.arg_utils:EngineArgs.create_engine_config", "miniatures:configuring", _SHRUNK,
               "vllm>=0.26"),
        around("vllm.model_executor.model_loader.utils:initialize_model", "miniatures:constructing", _SHRUNK,
               "vllm>=0.26"),
        around("vllm.model_executor.model_loader.default_loader:DefaultModelLoader.load_weights",
               "miniatures:loading", "an error about a tensor that we derived is not the build's.",
               "vllm>=0.26"),
    ),
    _section(
        CPU + DRY, Stage.TORCH,
        replace("triton.runtime.autotuner:Autotuner._bench", "patches.servers:prefer_first_config",
                "timing a kernel needs a GPU."),
        around("vllm.v1.core.sched.scheduler:Scheduler.__init__", "patches.servers:with_fewer_blocks",
               "it makes an object for each of millions of blocks, and in time touches them all."),
        replace(f"{_COMMUNICATORS}.cuda_wrapper:CudaRTLibrary", "device.runtime:Runtime",
                "it loads HIP's library."),
        wrap(f"{_COMMUNICATORS}.pynccl:PyNcclCommunicator", "device.collectives:without_rccl",
             "it loads RCCL."),
    ),
    _section(
        CPU + DRY, Stage.TORCH,
        around("torch:Tensor.data_ptr UntypedStorage.data_ptr", "memory_check.allocations:remembering",
               "a kernel may read this address from a table of pointers."),
        around("vllm.v1.worker.utils:AttentionGroup.create_metadata_builders",
               "memory_check.overwrites:watching",
               "attention metadata says which slot each token is written to.", "vllm>=0.26"),
        only_with="memory_check",
    ),
    _section(
        CPU + DRY, Stage.VLLM,
        replace("torch.cuda:get_device_properties get_device_capability get_device_name", "device.properties",
                "vLLM asks for the GPU's architecture and compute units."),
        replace("torch.cuda:Stream Event current_stream default_stream stream _set_stream_by_id "
                "is_current_stream_capturing", "device.streams", _NO_DRIVER),
        replace("torch:Stream Event accelerator.current_stream accelerator.set_stream", "device.streams",
                _NO_DRIVER),
        replace("torch.cuda:synchronize set_device current_device device _lazy_init cudart nvtx.range_push "
                "nvtx.range_pop", "device.runtime", _NO_DRIVER),
        replace("torch.accelerator:synchronize set_device_index current_device_index device_index "
                "device_count is_available", "device.runtime", _NO_DRIVER, "torch>=2.8"),
        replace(f"torch.cuda:{_MEMORY} empty_cache mem_get_info MemPool use_mem_pool memory.MemPool "
                "memory.use_mem_pool memory.CUDAPluggableAllocator memory._snapshot", "device.memory",
                _NO_DRIVER),
        replace(f"torch.accelerator:{_MEMORY} empty_cache empty_host_cache get_memory_info", "device.memory",
                _NO_DRIVER, "torch>=2.11"),
        replace("torch:Tensor.record_stream", "device.streams", _NO_DRIVER),
        replace("torch:Tensor.pin_memory Tensor.is_pinned", "device.placement", _NO_DRIVER),
    ),
    _section(
        CPU + DRY, Stage.WORKER,
        replace("vllm.v1.worker.gpu_worker:Worker._scoped_allocator_max_split", "patches.servers:no_context",
                "it tunes the GPU's allocator.", "vllm>=0.26"),
        replace(f"{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce.__init__",
                "device.collectives:switch_off", "it shares memory between GPUs."),
        replace(f"{_COMMUNICATORS}.quick_all_reduce:QuickAllReduce.__init__", "device.collectives:switch_off",
                "it shares memory between GPUs."),
    ),
    _section(
        CPU, Stage.TORCH,
        around(f"torch:{_FACTORIES}", "device.placement:allocate", "the GPU's memory is the host's."),
        around("torch:Tensor.to Tensor.cuda", "device.placement", "the GPU's memory is the host's."),
        around("torch.utils._device:DeviceContext.__init__", "device.placement:by_default",
               "the GPU's memory is the host's."),
        wrap("torch:Generator", "device.placement:on_the_host", "random numbers come from the CPU."),
        around("vllm.distributed.parallel_state:GroupCoordinator.__init__", "patches.servers:group_on_cpu",
               "on ROCm it says that its tensors are on `cuda`."),
        around("vllm.v1.core.sched.scheduler:Scheduler.schedule", "patches.servers:in_short_chunks",
               "during a comparison with transformers, a short prompt is to come in several chunks.",
               "vllm>=0.26"),
        replace("triton.runtime.interpreter:InterpretedFunction.run", "patches.servers:in_lockstep",
                "Triton's interpreter is slow, wrong in bfloat16, and checks no address."),
        wrap("triton.runtime.interpreter", "patches.servers:with_constexprs",
             "vLLM asks a kernel for its constant arguments, which only a compiled one lists."),
    ),
    _section(
        CPU, Stage.DEVICE,
        around("torch:empty zeros", "modes.cpu.memory:counted",
               "KV sizing must see workspaces and a cache that no host could hold."),
        around("torch:Tensor.resize_", "modes.cpu.memory", "a large tensor lies in pages that cannot grow."),
        around("torch.nn.functional:linear", "modes.cpu.matmul", "16-bit products are slow on a CPU."),
        around("torch:einsum", "modes.cpu.matmul", "16-bit products are slow on a CPU."),
        around("torch:mm bmm", "modes.cpu.matmul:batched", "16-bit products are slow on a CPU."),
        replace("torch:_scaled_mm", "vllm_ops.gemm",
                "it is hipBLASLt's on ROCm, and a CPU's takes fewer kinds of scales."),
        around("torch:compile", "patches.servers:note_compile",
               "it is turned off, which a test must be told."),
        wrap("torch:Tensor.is_cuda Tensor.is_cpu", "device.placement",
             "vLLM's kernel wrappers refuse, or take another path for, a tensor that is not on the GPU."),
    ),
    _section(
        CPU + DRY, Stage.TORCH,
        around("vllm.compilation.decorators:_support_torch_compile", "patches.graphs:with_pieces",
               "without torch.compile, nothing would make piecewise graphs.", "vllm>=0.26"),
    ),
    _section(
        CPU + DRY, Stage.WORKER,
        replace("torch.cuda:CUDAGraph graph graph_pool_handle", "device.graphs", _NO_DRIVER),
        around("torch:Tensor.tolist Tensor.numpy", "device.graphs:read_by_host", _NOT_IN_CAPTURE),
        around("vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper.__init__",
               "patches.graphs:unless_left_out", "torch.compile takes minutes.", "vllm>=0.26"),
        around("vllm.model_executor.warmup.kernel_warmup:kernel_warmup", "patches.graphs:then_warm_up",
               "no kernel is compiled ahead, but the rest of the warm-up runs.", "vllm>=0.26"),
        replace("vllm.utils.jit_monitor:activate", "patches.models:not_compiled",
                "nothing is compiled, so it would vouch for kernels that a GPU compiles late.", "vllm>=0.26"),
        around("vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager._init_candidates",
               "patches.graphs:with_fewer_own_sizes", "a capture takes a CPU seconds.", "vllm>=0.36"),
        around("vllm.v1.worker.gpu.warmup:warmup_kernels", "patches.graphs:with_few_requests",
               "sampling for a full batch, with every option, takes the interpreter minutes.", "vllm>=0.26"),
    ),
    _section(
        CPU, Stage.WORKER,
        around("torch:Tensor.cpu", "device.graphs:read_by_host", _NOT_IN_CAPTURE),
        replace("vrepro_backends.ops.tiling:is_captured", "device.graphs", "a CPU has graphs too."),
        wrap("vrepro_backends.bundled.dispatch:_run", "device.graphs:as_kernel",
             "on a CPU, torch computes what is one kernel on a GPU."),
    ),
    _section(
        CPU, Stage.WORKER,
        wrap("vllm.v1.attention.ops.chunked_prefill_paged_decode:chunked_prefill_paged_decode",
             "vllm_ops.interpreted", _SOMETIMES),
        wrap(f"{_SPARSE_MLA}:rocm_sparse_attn_prefill", "vllm_ops.interpreted:rocm_sparse_attn", _SOMETIMES),
        wrap(f"{_SPARSE_MLA}:rocm_sparse_attn_decode_bf16", "vllm_ops.interpreted:rocm_sparse_attn",
             _SOMETIMES, "vllm>=0.35"),
        wrap("vllm.v1.attention.ops.triton_decode_attention:decode_attention_fwd", "vllm_ops.interpreted",
             _SOMETIMES),
        around("vllm.models.deepseek_v32.common.kernels:fused_q", "vllm_ops.queries", _TOO_SLOW),
        replace("vllm.models.glm5next.nvidia.ops.kpool_compress:fwht128_quant_fp8", "vllm_ops.queries",
                _TOO_SLOW),
    ),
    _section(
        CPU + CUDA, Stage.WORKER,
        replace("vllm.model_executor.layers.mhc:HAS_TILELANG_MHC", "patches.models:ABSENT",
                "TileLang would compile for the described GPU, and vLLM has these kernels in torch too.",
                "vllm>=0.26"),
        replace("vllm.model_executor.layers.mhc:HAS_AITER_MHC", "patches.models:ABSENT",
                "AITER's hyper-connection kernels have no stand-in, and vLLM has its own."),
        around("vllm.model_executor.layers.indexer_topk:SparseIndexerTopk.resolve_backend",
               "patches.models:for_any_top_k",
               "it refuses a miniature's small top-k, for which AITER has no kernel."),
    ),
    _section(
        CPU + CUDA, Stage.WORKER,
        wrap("vllm._aiter_ops", "miniatures:tuned_as_the_real_layer",
             "a miniature's layer is to take the kernel that the real model's would."),
        only_with="aiter_tables",
    ),
    _section(
        CUDA, Stage.TORCH,
        replace("vllm.model_executor.warmup.jit_warmup_tilelang_helper:VllmTileLangJitKernel.compile",
                "patches.models:not_compiled",
                "warm-up compiles TileLang's kernels even where torch takes their place."),
        around("triton.runtime.jit:JITFunction.run", "patches.servers:without_amd_options",
               "vLLM passes launch options that only the AMD compiler knows."),
        [late_compiles.PATCH],
    ),
    _section(
        DRY, Stage.TORCH,
        wrap("vllm.platforms.interface", "vllm_ops.library:register",
             "the build's compiled ops are for a GPU."),
        replace("vllm.v1.executor.abstract:Executor.get_class", "patches.servers:one_rank", _ALONE),
        around("vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.create_connector",
               "transfer:unless_alone", "a server of several runs alone, and has no peer to transfer to."),
        around("vllm.entrypoints.cli.serve:ServeSubcommand.cmd", "modes.dry.model.serve_arguments:serve",
               "a dry run has no weights and one process."),
        around("vllm.entrypoints.launchers.frontend_selection:lookup_model_facts",
               "modes.dry.model.serve_arguments:serve", "it reads the model before the server starts."),
        around("vllm.engine.arg_utils:EngineArgs.create_engine_config",
               "modes.dry.model.serve_arguments:one_engine", "only the worker knows of other replicas."),
        around("vllm.multimodal.processing.processor:BaseMultiModalProcessor.apply", "blame:reporting",
               "its stand-ins may not fit a request."),
        replace("vllm.renderers.base:BaseRenderer._warmup_mm_processor", "patches.models:no_warm_up",
                "it takes gigabytes, and vLLM ignores its errors.", "vllm>=0.26"),
        around("vllm.multimodal.processing.context:BaseProcessingInfo.validate_num_items",
               "patches.models:unless_text_only", "a model that ran as text only takes no image."),
        replace("vllm.model_executor.models.registry:_ModelRegistry._raise_for_unsupported",
                "patches.models:lacks_architecture", "a build cannot fail a model that it lacks."),
        around("vllm.transformers_utils.config:get_config", "patches.models:of_a_known_type",
               "the transformers of an old build refuses such a model before vLLM does."),
        around("vllm.transformers_utils.config:get_safetensors_params_metadata",
               "modes.dry.model.folder:params_metadata", "only the checkpoint's headers are at hand.",
               "vllm>=0.26"),
        around("vllm.model_executor.model_loader.dummy_loader:DummyModelLoader.load_weights",
               "patches.models:as_from_a_checkpoint", "the real loader is given tensors without values."),
        replace(f"{_ENGRAM}:_allocate_huge_page_storage", "patches.models:no_huge_pages",
                "it touches every page of a table of 100 GB.", "vllm>=0.35"),
        around(f"{_ENGRAM}:build_compressed_token_map", "patches.models:of_the_expected_size",
               "a stand-in tokenizer has another number of distinct tokens."),
        replace("triton.runtime.driver:_create_driver", "modes.dry.triton_kernels:described_driver",
                "Triton asks its driver which GPU to compile for."),
        replace("triton.compiler.compiler:CompiledKernel.__getitem__",
                "modes.dry.triton_kernels:compiled_by_hand", "a compiled kernel could not be loaded or run."),
        around("triton.runtime.jit:JITFunction._do_compile", "modes.dry.triton_kernels:without_loading",
               "a compiled kernel could not be loaded or run."),
    ),
    _section(
        DRY, Stage.TORCH,
        replace("aiter.jit.core:get_module compile_ops", "aiter.real", _NATIVE),
        replace("csrc.cpp_itfs.utils:compile_template_op", "aiter.real", _NATIVE),
        replace("csrc.cpp_itfs.sampling.util:get_seed_and_offset", "aiter.real", _NO_DRIVER, "aiter>=0.1.20"),
        replace("flydsl.compiler.jit_function:JitFunction.__call__", "aiter.real:flydsl_kernel", _NATIVE),
        replace("flydsl.compiler.jit_function:_compile_impl", "aiter.real:compiled_flydsl_kernel", _NATIVE,
                "aiter>=0.1.20"),
        wrap("aiter.jit.core:AITER_CONFIG.update_config_files", "aiter.real:in_this_runs_folder",
             "it merges its tuning tables in a folder that every revision and user shares.", "aiter>=0.1.20"),
        around("aiter.ops.shuffle:shuffle_weight", "modes.dry.tensors:shuffling_once",
               "with no values, only a mark shows a weight that is shuffled twice."),
        replace("aiter.dist.device_communicators.custom_all_reduce:CustomAllreduce", "aiter.communication",
                "it shares memory between GPUs."),
        only_with="aiter",
    ),
    _section(
        DRY, Stage.WORKER,
        wrap("torch:Tensor.device Tensor.is_cuda Tensor.is_cpu", "modes.dry.tensors:on_the_gpu", _ON_GPU),
        around("torch:Tensor.to", "modes.dry.tensors", _ON_GPU),
        around("vllm.v1.worker.utils:KVBlockZeroer.zero_block_ids", "patches.servers:only_outer_blocks",
               "zeroing a long prompt's blocks takes the interpreter a minute.", "vllm>=0.26"),
        replace("torch:Tensor.cpu Tensor.cuda", "modes.dry.tensors", _ON_GPU),
        around("torch:tensor", "device.placement:allocate", "pinning memory needs a driver."),
        wrap("torch:Generator", "device.placement:on_the_host", "random numbers come from the CPU."),
        around("torch.distributed:init_process_group new_group", "modes.dry.collectives", _ALONE),
        replace("torch.distributed:all_reduce all_gather all_gather_into_tensor all_gather_object "
                "all_to_all_single gather gather_object reduce_scatter_tensor batch_isend_irecv",
                "modes.dry.collectives", _ALONE),
        replace("torch.distributed:barrier monitored_barrier broadcast broadcast_object_list reduce send "
                "recv isend irecv", "modes.dry.collectives:unchanged", _ALONE),
        around("vllm.distributed.parallel_state:GroupCoordinator.broadcast_object", "modes.dry.collectives",
               _ALONE),
        replace("vllm.distributed.pp_transport:check_intermediate_tensors", "modes.dry.collectives", _ALONE,
                "vllm>=0.35"),
        replace("vllm.distributed.parallel_state:in_the_same_node_as", "modes.dry.collectives", _ALONE),
        replace(f"{_COMMUNICATORS}.shm_broadcast:MessageQueue.create_from_process_group",
                "modes.dry.collectives", _ALONE),
    ),
    _section(
        DRY, Stage.WORKER,
        replace("torch._inductor.compile_fx:_compile_fx_inner", "modes.dry.compilation:run_passes",
                "generated code could not be run."),
        around(f"{_PASSES}.__call__", "modes.dry.compilation:counting",
               "the result counts each pass's matches."),
        wrap(f"{_PASSES}.configure", "modes.dry.compilation:with_fake_tensors",
             "some passes trace their patterns on real tensors."),
        only_with="compile",
    ),
)
# fmt: on
