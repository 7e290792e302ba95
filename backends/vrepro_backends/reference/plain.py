"""The second reference: the same build and weights on vLLM's plain paths, in a process of its own.

It has one rank and no graph, and takes each sequence alone, as one chunk of a prompt.
"""

import functools
import os
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import torch

from vrepro_backends import events

from . import compare
from .follow import Follower
from .protocol import Block, PlainJob
from .trace import read_trace
from .tracer import bits_of, blocks_of, chosen_keys, watch_routing

_AITER = "VLLM_ROCM_USE_AITER"


class PlainPaths:
    size_slack = 0.0

    def __init__(self, job: PlainJob, *, needs_aiter: bool) -> None:
        import vllm

        self.name = (
            f"vLLM's plain paths{', with the AITER kernels that this model cannot do without' * needs_aiter}"
        )
        longest = max(len(sequence.inputs) for sequence in job.sequences) + 1
        self._engine = vllm.LLM(
            str(job.folder),
            max_model_len=longest,
            max_num_batched_tokens=longest,
            max_num_seqs=1,
            enable_prefix_caching=False,
            async_scheduling=False,
            compilation_config={"cudagraph_mode": "NONE"},
            # The other backends for 4-bit experts ask a GPU's driver.
            kernel_config={"moe_backend": "emulation" if job.has_fp4_experts else "auto"},
            **{name.replace("-", "_"): value for name, value in job.flags.items()},
        )
        [self.model] = self._engine.apply_model(lambda model: model)
        self._blocks, self._sparse_from = blocks_of(self.model), job.sparse_from
        self._follower: Follower | None = None
        self.model.forward = functools.partial(self._forward, self.model.forward)
        for block in self._blocks.values():
            watch_routing(block, self._routed)
            for name, module in block.named_modules():
                if re.search(r"(^|\.)indexer(_op)?$", name) and (keys := chosen_keys(block)) is not None:
                    module.register_forward_hook(functools.partial(self._indexed, keys))

    def _forward(self, usual: Any, *args: Any, **kwargs: Any) -> Any:
        self._hidden = usual(*args, **kwargs)
        return self._hidden

    def _routed(self, ids: torch.Tensor) -> None:
        """The scores are not at hand, so any choice counts as close."""
        if self._follower and len(ids) == self._follower.length:
            self._follower.note_ties(torch.ones(len(ids), dtype=torch.bool))
            self._follower.note_experts(ids)

    def _indexed(self, keys: torch.Tensor, module: Any, *args: Any) -> None:
        # Of nested modules, only the innermost has the reference's own choice.
        if self._follower and not hasattr(module, "indexer_op"):
            self._follower.take_keys(keys, self._sparse_from)

    def bits(self, block: Block) -> int:
        return bits_of(self._blocks[block])

    def other_outputs(self, module: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        return []

    def logits(self, tokens: list[int], follower: Follower | None) -> torch.Tensor:
        from vllm import SamplingParams

        # Unless the prompt's logprobs are asked for, some models run their last layers on its end alone.
        self._follower, once = follower, SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
        self._engine.generate({"prompt_token_ids": tokens}, once, use_tqdm=False)
        with torch.inference_mode():
            return self.model.compute_logits(self._hidden[: len(tokens)]).float()


def main() -> None:
    """Takes the file of a `PlainJob`, and puts the comparison in its place."""
    file, needs_aiter = Path(sys.argv[1]), os.environ[_AITER] == "1"
    job: PlainJob = pickle.loads(file.read_bytes())
    from vllm import envs

    # Each of AITER's parts has a switch. The model's own code decides what it takes regardless.
    parts = (name for name in envs.environment_variables if name.startswith(f"{_AITER}_"))
    os.environ.update({name: "0" for name in parts if getattr(envs, name) is True})
    try:
        reference = PlainPaths(job, needs_aiter=needs_aiter)
        trace = read_trace(job.trace) if job.trace else None
        comparison = compare.compare(reference, job.sequences, trace, job.sparse_from, job.bits)
    except events.UntestableError as error:
        sys.exit(str(error))
    file.write_bytes(pickle.dumps(comparison))
    os._exit(0)  # vLLM takes seconds to shut down.


if __name__ == "__main__":
    main()
