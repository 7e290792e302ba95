"""The worker that vLLM loads in a dry run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from vllm.distributed.parallel_state import get_pp_group

from vrepro_backends import events
from vrepro_backends.emulation import patches
from vrepro_backends.emulation.blame import reported_as_untestable
from vrepro_backends.emulation.config import config
from vrepro_backends.emulation.worker import WorkerWithoutGpu
from vrepro_backends.patching import change

from . import compilation, operations, tensors, triton_kernels
from .custom_ops import run_custom_op

if config().compile:
    compilation.configure()
patches.install(patches.Stage.WORKER)
tensors.allow_cuda()


class Worker(WorkerWithoutGpu):
    """Its GPU computes only indices."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._operations = operations.DryOperations(run_custom_op)
        with self._operations:
            super().__init__(*args, **kwargs)
        events.unchecked(
            "This was a dry run: no weight was loaded and no value was checked, only shapes and indices."
        )
        events.unchecked(
            "Graph pools and memory outside torch were not counted, so the KV cache is a little large."
        )

    def _guarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def on_the_dry_gpu(*args: Any, **kwargs: Any) -> Any:
            if self._operations in _get_current_dispatch_mode_stack():  # One method has called another.
                return method(*args, **kwargs)
            with reported_as_untestable(), self._operations:
                return method(*args, **kwargs)

        return on_the_dry_gpu

    def _settle_compilation(self, settings: Any) -> None:
        if not config().compile:
            super()._settle_compilation(settings)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """To be compiled, the model is cut to the fewest layers that hold every kind."""
        super().load_model(*args, **kwargs)
        self._operations.most_indices = operations.MOST_INDICES
        if config().compile:
            compilation.cut_layers(self.get_model(), self.model_config.get_total_num_hidden_layers())

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        """The pipeline's earlier stage sends zeros, and what goes to a later one is dropped."""
        self._stand_for_other_stages(scheduler_output.total_num_scheduled_tokens)
        with triton_kernels.serving_step():
            return super().execute_model(scheduler_output, *args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """A stage before the last is told that each request got one token."""
        with triton_kernels.serving_step():
            output = super().sample_tokens(*args, **kwargs)
        pending = getattr(getattr(self.model_runner, "pp_handler", None), "queue", None)
        if pending and pending[-1]:
            with torch.inference_mode():
                pending[-1].num_sampled.copy_(torch.from_numpy(pending[-1].need_sampled_mask))
        return output

    def _stand_for_other_stages(self, tokens: int) -> None:
        def receive(*args: Any, **kwargs: Any) -> tuple[dict[str, torch.Tensor], list[Any], list[Any]]:
            expected = self.model_runner.intermediate_tensors.tensors
            return {name: torch.zeros_like(buffer[:tokens]) for name, buffer in expected.items()}, [], []

        for name, call in (("irecv_tensor_dict", receive), ("isend_tensor_dict", lambda *args, **kwargs: [])):
            change(get_pp_group(), name, call, "the pipeline's other stages are not there.")
