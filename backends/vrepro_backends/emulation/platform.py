"""vLLM's ROCm platform without its native code. Every choice of backend and kernel stays vLLM's."""

import os
from typing import Any

import torch
from vllm.platforms.rocm import RocmPlatform

from vrepro_backends import events
from vrepro_backends.gpus import GPUS_IN_NODE, GPUS_VARIABLE
from vrepro_backends.ops.quantization import MX_GROUP

from .config import config, described_gpu
from .device import memory
from .environment import set_environment


class DescribedPlatform(RocmPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """The worker is ours."""
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.modes.{config().mode}.worker.Worker"
        super().check_and_update_config(vllm_config)

    @classmethod
    def import_kernels(cls) -> None:
        """Whatever native code the build has is for another device."""


class WithStandIns(DescribedPlatform):
    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        """An indexer needs AITER, and AITER cannot quantize the narrowest miniatures' heads."""
        model = getattr(vllm_config.model_config, "hf_text_config", None)
        forced = {"VLLM_ROCM_USE_AITER": "1"} if getattr(model, "index_topk", None) else {}
        if (getattr(model, "qk_nope_head_dim", None) or 0) % MX_GROUP:
            forced |= {"VLLM_ROCM_USE_AITER_FP4BMM": "0", "VLLM_ROCM_USE_AITER_FP8BMM": "0"}
        if unset := {name: value for name, value in forced.items() if name not in os.environ}:
            from vllm._aiter_ops import rocm_aiter_ops

            set_environment(unset)
            rocm_aiter_ops.refresh_env_variables()
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        """AITER's norms have stand-ins, but few of the other kernels behind vLLM's IR ops."""
        from vllm.config.kernel import IrOpPriorityConfig

        events.deviation(
            "Custom all-reduce was off, and vLLM's IR ops ran in their native form, AITER's norms aside."
        )
        usual = super().get_default_ir_op_priority(vllm_config)
        norms = [name for name in ("rms_norm", "fused_add_rms_norm") if "aiter" in getattr(usual, name, ())]
        return IrOpPriorityConfig.with_default(["native"], **{name: ["aiter", "native"] for name in norms})

    @classmethod
    def use_custom_allreduce(cls) -> bool:
        """It has no stand-in."""
        return False


class WithoutGpu(DescribedPlatform):
    """The GPUs and their memory are described."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Every rank is on the one CPU."""

    @classmethod
    def device_count(cls) -> int:
        return int(os.environ.get(GPUS_VARIABLE, GPUS_IN_NODE))

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return described_gpu().memory_bytes

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return memory.memory_allocated()

    @classmethod
    def mem_get_info(cls, device: Any = None) -> tuple[int, int]:
        return memory.mem_get_info()

    @classmethod
    def free_device_memory(cls, device: Any = None) -> int:
        return memory.mem_get_info()[0]
