"""Each layer's attention and MLP output, as the worker writes them and as the check reads them."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from .protocol import block_of, is_tracing, trace_folder

Block = tuple[int, str]


def _bits(block: torch.nn.Module) -> int:
    """The narrowest floats that the block holds weights or keys in."""
    bits = 16
    for module in block.modules():
        if str(getattr(module, "kv_cache_dtype", "")).startswith("fp8"):
            bits = min(bits, 8)
        for name, value in (*vars(module).items(), *module.named_parameters(recurse=False)):
            is_matrix = isinstance(value, torch.Tensor) and value.dim() > 1 and "cache" not in name
            if is_matrix and value.element_size() == 1 and value.dtype != torch.bool:
                bits = min(bits, 8 if "e4m3" in str(value.dtype) or value.dtype == torch.int8 else 4)
    return bits


class Tracer:
    """For a worker whose steps run eagerly."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._steps = model, itertools.count()

    def _hook(self, hooks: contextlib.ExitStack, step: dict[str, Any]) -> None:
        def forward(*args: Any, usual: Any = self._model.forward, **kwargs: Any) -> Any:
            for name in ("input_ids", "positions"):
                if kwargs.get(name) is not None:
                    step[name] = kwargs[name].clone()
            return usual(*args, **kwargs)

        def note_tokens(module: Any, args: Any) -> None:
            step.setdefault("input_ids", args[0].clone())

        def note_output(block: Block, module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            output = output[0] if isinstance(output, tuple) else output
            if isinstance(output := kwargs.get("output") if output is None else output, torch.Tensor):
                step["outputs"].setdefault(block, output.reshape(-1, output.shape[-1]).clone())
                step["bits"][block] = _bits(module)

        # A model that vLLM may compile is called without its hooks.
        hooks.enter_context(mock.patch.object(self._model, "forward", forward))
        for name, module in self._model.named_modules():
            if block := block_of(name):
                hook = functools.partial(note_output, block)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            elif name.endswith("embed_tokens"):  # A multimodal model is given embeddings, not tokens.
                hooks.enter_context(module.register_forward_pre_hook(note_tokens))

    @contextlib.contextmanager
    def step(self, replica: int, rank: int) -> Iterator[None]:
        if not is_tracing():
            yield
            return
        step: dict[str, Any] = {"outputs": {}, "bits": {}}
        with contextlib.ExitStack() as hooks:
            self._hook(hooks, step)
            yield
        path = Path(trace_folder() or "", f"{replica}-{next(self._steps)}.{rank}.partial")
        if step.keys() >= {"input_ids", "positions"}:
            # The check removes the folder when it has its answers, which can be before a last step ends.
            with contextlib.suppress(OSError), path.open("wb") as file:
                torch.save(step, file)
                file.flush()
                path.rename(path.with_suffix(".pt"))


@dataclass
class Trace:
    rows: dict[tuple[int, int], list[int]]
    """By position and token. Other requests and rejected drafts can share both, so there may be several."""
    outputs: dict[Block, torch.Tensor]
    bits: dict[Block, int]
    largest_step: int


def _joined(ranks: list[torch.Tensor]) -> torch.Tensor:
    """Some models leave the sum over ranks to the next norm."""
    is_summed = all(torch.equal(ranks[0].nan_to_num(), other.nan_to_num()) for other in ranks)
    return ranks[0].float() if is_summed else torch.stack(ranks).float().sum(dim=0)


def read_trace(folder: Path) -> Trace | None:
    """None unless every step has each block's output for each token."""
    by_step = defaultdict(list)
    for file in sorted(folder.glob("*.pt")):
        by_step[file.name.partition(".")[0]].append(torch.load(file))
    most = max(map(len, by_step.values()), default=0)
    steps = [ranks for ranks in by_step.values() if len(ranks) == most]
    if not (steps and (blocks := steps[0][0]["bits"])):
        return None
    keys: list[tuple[int, int]] = []
    outputs = defaultdict(list)
    for ranks in steps:
        tokens = ranks[0]["input_ids"].tolist()
        keys += zip(torch.atleast_2d(ranks[0]["positions"])[0].tolist(), tokens, strict=False)
        for block in blocks:
            parts = [rank["outputs"].get(block) for rank in ranks]
            if any(part is None or len(part) != len(tokens) for part in parts):
                return None
            outputs[block].append(_joined(parts))
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    largest = max(len(ranks[0]["input_ids"]) for ranks in steps)
    return Trace(dict(rows), {block: torch.cat(outputs[block]) for block in blocks}, blocks, largest)
