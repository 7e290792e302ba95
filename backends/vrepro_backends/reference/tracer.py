"""Records what each attention and MLP of vLLM's model takes, chooses and gives."""

import contextlib
import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from vrepro_backends.emulation.device import graphs

from .protocol import SERVER_VARIABLE, Block, block_of, is_tracing, trace_folder
from .trace import block_input, block_output


def bits_of(block: torch.nn.Module) -> int:
    """The narrowest floats that the block holds weights or keys in."""
    bits = 16
    for module in block.modules():
        if str(getattr(module, "kv_cache_dtype", "")).startswith("fp8"):
            bits = min(bits, 8)
        for name, value in (*vars(module).items(), *module.named_parameters(recurse=False)):
            is_matrix = isinstance(value, torch.Tensor) and value.dim() > 1 and value.dtype != torch.bool
            if is_matrix and value.element_size() == 1 and not re.search("cache|scale", name):
                bits = min(bits, 8 if "e4m3" in str(value.dtype) or value.dtype == torch.int8 else 4)
    return bits


def blocks_of(model: torch.nn.Module) -> dict[Block, torch.nn.Module]:
    return {block: module for name, module in model.named_modules() if (block := block_of(name))}


def chosen_keys(block: torch.nn.Module) -> torch.Tensor | None:
    """The buffer into which an indexer writes each token's keys."""
    buffers = (getattr(module, "topk_indices_buffer", None) for module in block.modules())
    return next((one for one in buffers if isinstance(one, torch.Tensor) and one.dim() == 2), None)


def watch_routing(block: torch.nn.Module, listener: Callable[[torch.Tensor], object]) -> None:
    """Tell of each token's experts, by the checkpoint's numbers."""

    def route(usual: Any, *args: Any, **kwargs: Any) -> Any:
        weights, ids = usual(*args, **kwargs)
        listener(ids)
        return weights, ids

    for router in {getattr(module, "router", None) for module in block.modules()}:
        if router and (usual := getattr(router, "_compute_routing", None)):
            router._compute_routing = functools.partial(route, usual)


_SERVER = os.environ.get(SERVER_VARIABLE, "server")


class Tracer:
    """Each note is launched as a kernel is, so that the replay of a graph takes it too."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._step: dict[str, Any] | None = None
        self._numbers, self._blocks = itertools.count(), blocks_of(model)
        # A model that vLLM may compile is called without its hooks.
        model.forward = functools.wraps(model.forward)(functools.partial(self._forward, model.forward))
        for block, module in self._blocks.items():
            module.register_forward_pre_hook(functools.partial(self._before, block), with_kwargs=True)
            after = functools.partial(self._after, block, chosen_keys(module))
            module.register_forward_hook(after, with_kwargs=True)
            watch_routing(module, functools.partial(self._note, "experts", block))
        for name, module in model.named_modules():
            if name.endswith("embed_tokens"):  # A multimodal model is given embeddings, not tokens.
                module.register_forward_pre_hook(lambda _, args: self._note("batch", "input_ids", args[0]))

    def _note(self, kind: str, key: object, tensor: torch.Tensor | None) -> None:
        def keep(tensor: torch.Tensor) -> None:
            if self._step is not None:
                self._step[kind].setdefault(key, tensor.clone())

        if tensor is not None:
            graphs.launch(keep, tensor)

    def _forward(self, usual: Any, *args: Any, **kwargs: Any) -> Any:
        if self._step is not None:
            self._step["is_eager"] = True
        for name in ("input_ids", "positions"):
            self._note("batch", name, kwargs.get(name))
        return usual(*args, **kwargs)

    def _before(self, block: Block, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._note("inputs", block, block_input(args, kwargs))

    def _after(self, block: Block, keys: Any, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        if (output := block_output(result, kwargs)) is not None:
            self._note("outputs", block, output)
            self._note("keys", block, None if keys is None else keys[: len(output)])

    @contextlib.contextmanager
    def step(self, replica: int, rank: int, tokens: int) -> Iterator[None]:
        """`tokens` leaves out the padding."""
        if not is_tracing():
            yield
            return
        step = self._step = defaultdict(dict)
        try:
            yield
        finally:
            self._step = None
        bits = {block: bits_of(self._blocks[block]) for block in step["outputs"]}
        path = Path(trace_folder() or "", f"{_SERVER}-{replica}-{next(self._numbers)}.{rank}.partial")
        if len(step["batch"]) == 2:
            # The check removes the folder when it has its answers, which can be before a last step ends.
            with contextlib.suppress(OSError), path.open("wb") as file:
                torch.save({**step, "tokens": tokens, "bits": bits}, file)
                file.flush()
                path.rename(path.with_suffix(".pt"))
