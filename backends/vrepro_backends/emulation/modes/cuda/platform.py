"""The platform that vLLM loads on an NVIDIA GPU."""

from typing import Any

import torch

from vrepro_backends.emulation.config import described_gpu
from vrepro_backends.emulation.platform import WithStandIns
from vrepro_backends.events import untestable


class Platform(WithStandIns):
    """Tensors are on an NVIDIA GPU."""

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
