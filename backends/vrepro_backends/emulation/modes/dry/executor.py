"""Runs one rank in the engine's own process, whatever the flags ask for."""

import copy
from concurrent.futures import Future
from typing import Any

from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from vrepro_backends import events
from vrepro_backends.emulation.blame import reported_as_untestable
from vrepro_backends.emulation.config import config
from vrepro_backends.patching import change


class Executor(UniProcExecutor):
    supports_pp = True
    vllm_config: Any

    def _init_executor(self) -> None:
        parallel: Any = self.parallel_config
        ranks = parallel.world_size
        last_stage = ranks - ranks // parallel.pipeline_parallel_size
        replica, self._rank = divmod(last_stage if (asked := config().rank) is None else asked, ranks)
        self._has_sampler = self._rank >= last_stage
        self._prompt_lengths: dict[str, int] = {}
        self._unsampled: list[ModelRunnerOutput] = []
        replicas = getattr(parallel, "dry_data_parallel_size", 1)
        if ranks * replicas > 1:
            events.deviation(
                f"One process stood for rank {replica * ranks + self._rank} of {ranks * replicas}. "
                "The others were taken to agree with it, and the KV cache was sized for this one alone."
            )
        # The replicas of a dense model know nothing of each other.
        if replicas > 1 and self.model_config.is_moe:
            self.vllm_config = copy.copy(self.vllm_config)
            parallel = self.vllm_config.parallel_config = copy.copy(parallel)
            place = {
                "size": replicas,
                "size_local": replicas,
                "rank": replica,
                "rank_local": 0,
                "index": replica,
            }
            for name, value in place.items():
                change(parallel, f"data_parallel_{name}", value, "only the worker knows of other replicas.")
            change(parallel, "_coord_store_port", 0, "there is no coordinator.")
        super()._init_executor()

    def _distributed_args(self) -> tuple[str, int, int]:
        return "env://", self._rank, 0

    def collective_rpc(self, *args: Any, **kwargs: Any) -> Any:
        """vLLM plans the KV cache from one answer for each stage of the pipeline."""
        answers = super().collective_rpc(*args, **kwargs)
        is_of_all = isinstance(answers, list) and not kwargs.get("single_value")
        return answers * self.parallel_config.pipeline_parallel_size if is_of_all else answers

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        output = super().execute_model(scheduler_output, non_block)
        if not self._has_sampler and scheduler_output.total_num_scheduled_tokens:
            with reported_as_untestable():
                self._unsampled.append(self._last_stages_output(scheduler_output))
        return output

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        output = super().sample_tokens(grammar_output, non_block)
        if self._has_sampler:
            return output
        if not non_block:
            return self._unsampled.pop(0)
        output.result()
        future: Future[ModelRunnerOutput] = Future()
        future.set_result(self._unsampled.pop(0))
        return future

    def _last_stages_output(self, step: Any) -> ModelRunnerOutput:
        """The token 0 for each request that has come to the end of its prompt."""
        new, cached = step.scheduled_new_reqs, step.scheduled_cached_reqs
        self._prompt_lengths |= {request.req_id: len(request.prompt_token_ids) for request in new}
        computed = {request.req_id: request.num_computed_tokens for request in new}
        computed |= zip(cached.req_ids, cached.num_computed_tokens, strict=True)
        counts = step.num_scheduled_tokens
        output = copy.copy(EMPTY_MODEL_RUNNER_OUTPUT)
        output.req_ids = list(counts)
        output.sampled_token_ids = [
            [0] if computed[request] + count >= self._prompt_lengths[request] else []
            for request, count in counts.items()
        ]
        if "req_id_to_index" in output.__dataclass_fields__:  # newer releases work it out
            output.req_id_to_index = {request: index for index, request in enumerate(counts)}
        return output
