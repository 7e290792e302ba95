"""What a forward pass costs the KV cache, by vLLM's own sizing."""

import contextlib
from collections.abc import Callable
from typing import Any

from .devices import device
from .outcome import setting_up
from .rank import one_rank, one_step


class _Runner:
    """In the place of the model runner: a model without weights or graphs, whose step is `forward`."""

    model_memory_usage = 0

    def __init__(self, config: Any, forward: Callable[[], Any]) -> None:
        self._config, self._forward = config, forward
        self.error: Exception | None = None

    def profile_run(self, **_: Any) -> None:
        try:
            with one_step(self._config):
                self._forward()
        except Exception as error:
            self.error = error  # a finding, unlike an error of the worker around it

    def profile_cudagraph_memory(self, **_: Any) -> int:
        return 0


def kv_cache_cost(config: Any, forward: Callable[[], Any]) -> int:
    """The bytes that `Worker.determine_available_memory` keeps from the KV cache for `forward()`."""
    runner = _Runner(config, forward)
    with setting_up("measure memory in vLLM's worker"):
        with one_rank(config):
            from vllm.utils.mem_utils import MemorySnapshot
            from vllm.v1.worker.gpu_worker import Worker

            worker = Worker(config, local_rank=0, rank=0, distributed_init_method="")
        worker.device, worker.model_runner = device(), runner
        worker.init_snapshot = MemorySnapshot(device=device())
        worker.requested_memory = worker.init_snapshot.free_memory
        # It tunes the GPU's allocator, against a fragmentation that one layer does not cause.
        worker._scoped_allocator_max_split = lambda *args, **kwargs: contextlib.nullcontext()
        # Outside `one_rank`: whether a config is current during the pass is the worker's affair.
        available = worker.determine_available_memory()
    if runner.error:
        raise runner.error
    return worker.requested_memory - available
