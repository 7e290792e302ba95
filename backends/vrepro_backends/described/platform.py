"""vLLM's ROCm platform on a CPU or an NVIDIA GPU. Every choice of backend and kernel stays vLLM's."""

import os
from typing import Any

import torch
from vllm.platforms.rocm import RocmPlatform

from vrepro_backends.events import untestable
from vrepro_backends.gpus import GPUS_IN_NODE, described_gpu

from .memory import ledger
from .startup import set_environment

if (_device := os.environ.get("VREPRO_DEVICE", "cpu")) not in ("cpu", "cuda"):
    raise untestable(f"VREPRO_DEVICE is {_device!r}; set it to cpu or cuda.")


class _WithoutNativeCode(RocmPlatform):
    worker: str

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        model = vllm_config.model_config
        has_indexer = model is not None and getattr(model.hf_text_config, "index_topk", None)
        if has_indexer and "VLLM_ROCM_USE_AITER" not in os.environ:
            from vllm._aiter_ops import rocm_aiter_ops

            # On ROCm such a model refuses to start without AITER, so there is nothing to choose.
            set_environment({"VLLM_ROCM_USE_AITER": "1"})
            rocm_aiter_ops.refresh_env_variables()
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.{cls.worker}"
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def use_custom_allreduce(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """Whatever native code the build has is for another device."""


class NvidiaPlatform(_WithoutNativeCode):
    worker = "nvidia_worker.NvidiaWorker"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if cls.is_fp8_fnuz():
            raise untestable(
                f"An NVIDIA GPU lacks the fp8 format of the {described_gpu().name}; "
                "describe an MI355X, or use a profile that needs no GPU."
            )
        super().check_and_update_config(vllm_config)

    @classmethod
    def device_count(cls) -> int:
        return torch.cuda.device_count()


class DescribedPlatform(_WithoutNativeCode):
    """With its tensors on the CPU."""

    worker = "worker.DescribedWorker"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return False

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Every rank is on the one CPU."""

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def device_count(cls) -> int:
        return GPUS_IN_NODE

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return described_gpu().memory_bytes

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return ledger.allocated

    @classmethod
    def mem_get_info(cls, device: Any = None) -> tuple[int, int]:
        return ledger.free_and_total()

    @classmethod
    def free_device_memory(cls, device: Any = None) -> int:
        return ledger.free_and_total()[0]
