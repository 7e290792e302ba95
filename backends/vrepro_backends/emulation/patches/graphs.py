"""What vLLM warms up and captures without a GPU, and piecewise graphs without torch.compile."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from vrepro_backends import events
from vrepro_backends.patching import Function, calling, change

from .. import steps
from ..config import config
from ..device import graphs, streams
from ..modes.dry import layers

_WARM_UP_REQUESTS = 3
_is_compiler_left_out = _wants_warm_up = False


def _tokens_a_request(vllm_config: Any) -> int:
    speculation = vllm_config.speculative_config
    return 1 + (speculation.num_speculative_tokens if speculation else 0)


def _padded(needed: int, sizes: list[int]) -> int:
    return min((size for size in sizes if size >= needed), default=max(sizes, default=0))


def size_for_one_request(vllm_config: Any) -> int:
    """The most tokens that its decode step is padded to. Some releases round a size up to whole requests."""
    tokens = _tokens_a_request(vllm_config)
    size = _padded(tokens, vllm_config.compilation_config.cudagraph_capture_sizes or [])
    return size + -size % tokens


def _needed_sizes(name: str, tokens: int) -> list[int]:
    """Where values are computed padding costs time, so a few sizes between are worth their capture."""
    batches, prompts = [*config().batches], []
    if config().mode == "cpu":
        batches += [batch for batch in (4, 16, 64) if batch < max(batches, default=1)]
        prompts = [16, 128]
    if "request" in name:
        return [1, *batches]
    return [tokens, *prompts, *(batch * tokens for batch in batches if "prefill" not in name)]


@contextlib.contextmanager
def fewer_sizes(vllm_config: Any) -> Iterator[None]:
    """Each capture takes a CPU seconds. The largest stays, since buffers and workspaces are sized by it."""
    compilation, tokens = vllm_config.compilation_config, _tokens_a_request(vllm_config)
    lists = {}
    for name, sizes in vars(compilation).items():
        if re.fullmatch(r"\w*cudagraph_capture\w*_sizes", name) and sizes:
            kept = {max(sizes), *(_padded(one, sizes) for one in _needed_sizes(name, tokens))}
            if name == "cudagraph_capture_sizes":  # Rounding up to whole requests may drop the largest.
                kept |= set([size for size in sizes if size + -size % tokens <= max(sizes)][-1:])
            if (fewer := [size for size in sizes if size in kept]) != sizes:
                lists[name] = sizes, fewer
                change(compilation, name, fewer, "a capture takes a CPU seconds.")
                events.deviation(f"Of the {len(sizes)} {name}, only {fewer} were captured.")
    yield
    # The engine validates the lists again, and would refuse ours. One that vLLM has rounded is its own.
    for name, (sizes, fewer) in lists.items():
        if getattr(compilation, name) is fewer:
            setattr(compilation, name, sizes)


def with_fewer_own_sizes(list_graphs: Function, manager: Any) -> None:
    """A manager that the model makes for a part of itself has chosen sizes of its own."""
    with fewer_sizes(manager.vllm_config) if steps.is_loading else contextlib.nullcontext():
        list_graphs(manager)


def with_few_requests(warm_up: Function, runner: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.sampling_params import SamplingParams

    events.deviation(f"The warm-up's own requests were greedy, and at most {_WARM_UP_REQUESTS}.")
    scheduler = runner.scheduler_config
    with (
        mock.patch.object(scheduler, "max_num_seqs", min(scheduler.max_num_seqs, _WARM_UP_REQUESTS)),
        mock.patch.object(SamplingParams, "for_sampler_warmup", lambda: SamplingParams(temperature=0)),
        layers.abridged(),
    ):
        warm_up(runner, *args, **kwargs)


def compile_nothing_ahead(kernels: Any) -> None:
    global _wants_warm_up
    _wants_warm_up = getattr(kernels, "enable_jit_warmup", False)
    change(kernels, "enable_jit_warmup", False, "no kernel is compiled ahead.")


def then_warm_up(compile_ahead: Function, worker: Any, *args: Any, **kwargs: Any) -> None:
    """The setting that compiles kernels ahead also decides on the warm-up's requests, which come next."""
    compile_ahead(worker, *args, **kwargs)
    if _wants_warm_up:
        worker.vllm_config.kernel_config.enable_jit_warmup = True


def leave_out_compiler() -> None:
    global _is_compiler_left_out
    _is_compiler_left_out = True


def unless_left_out(make_compiler: Function, *args: Any, **kwargs: Any) -> None:
    if not _is_compiler_left_out:
        make_compiler(*args, **kwargs)


class _Pieces:
    """One graph stands for all the pieces of a module, and calls the splitting ops anew at each replay.

    Dynamo repeats at every call what the module's hooks add to lists, such as a draft model's hidden states.
    """

    def __init__(self, module: Any) -> None:
        from vllm.compilation.cuda_graph import CUDAGraphMode, CUDAGraphOptions, CUDAGraphWrapper

        self._module = module
        tables = (
            table for part in module.modules() for table in (part._forward_pre_hooks, part._forward_hooks)
        )
        self._hooked = {
            hook.__self__ for table in tables for hook in table.values() if inspect.ismethod(hook)
        }
        options = CUDAGraphOptions(gc_disable=True, weak_ref_output=False)
        self._graph = CUDAGraphWrapper(self._run, module.vllm_config, CUDAGraphMode.PIECEWISE, options)

    def _lists(self) -> list[list[Any]]:
        return [one for owner in self._hooked for one in vars(owner).values() if isinstance(one, list)]

    def _run(self, *args: Any, **kwargs: Any) -> tuple[Any, list[list[Any]]]:
        lengths = [(one, len(one)) for one in self._lists()]
        graphs.splitting_ops = set(self._module.vllm_config.compilation_config.splitting_ops or ())
        try:
            output = self._module.forward(*args, **kwargs)
        finally:
            graphs.splitting_ops = ()
        added = [one[length:] for one, length in lengths]
        for one, length in lengths:
            del one[length:]
        return output, added

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output, added = self._graph(*args, **kwargs)
        for one, more in zip(self._lists(), added, strict=False):
            one.extend(more)
        return output


def _uncompiled(usual: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_compiler_left_out or vars(module).get("do_not_compile", True):
        return usual(module, *args, **kwargs)
    if streams.is_current_stream_capturing():
        return module.forward(*args, **kwargs)
    if "pieces" not in vars(module):
        vars(module)["pieces"] = _Pieces(module)
    return module.pieces(*args, **kwargs)


def with_pieces(decorate: Function, *args: Any, **kwargs: Any) -> Any:
    cls = decorate(*args, **kwargs)
    if not config().compile:
        cls.__call__ = calling(_uncompiled, cls.__call__)
        events.patched("support_torch_compile.__call__", "a compiled module runs as Python, in one graph.")
    return cls
