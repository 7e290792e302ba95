"""torch.compile up to where it would generate code: Dynamo, the piecewise split and vLLM's passes all run."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.patching import change

_FEWEST_LAYERS = 2  # some fusions span the boundary between two
_matches: collections.Counter[str] = collections.Counter()


def run_passes(
    graph: torch.fx.GraphModule, example_inputs: Any, **options: Any
) -> Callable[[list[Any]], Any]:
    from torch._guards import detect_fake_mode
    from torch._inductor import compile_fx
    from torch._inductor.virtualized import V

    compile_fx.view_to_reshape(graph)  # vLLM's patterns are written for what Inductor hands them.
    with (
        torch.no_grad(),
        V.set_fake_mode(compile_fx.fake_tensor_prop(graph, example_inputs) or detect_fake_mode()),
    ):
        compile_fx._recursive_post_grad_passes(graph, is_inference=True)
    graph.recompile()

    def run(inputs: list[Any]) -> Any:
        return graph(*inputs)

    # What AOTAutograd and vLLM read from a compiled graph.
    vars(run).update(_boxed_call=True, current_callable=run_passes, _fx_graph_cache_key=None)
    return run


def counting(run: Callable[..., None], manager: Any, graph: torch.fx.Graph) -> None:
    fusions = [one for one in manager.passes if hasattr(one, "matched_count")]
    for fusion in fusions:
        fusion.matched_count = 0  # a pass that does not apply to this range keeps its last count
    run(manager, graph)
    for fusion in fusions:
        _matches[fusion.pass_name] += fusion.matched_count
    events.fusions_matched(_matches)


def with_fake_tensors(configure: Callable[..., None]) -> Callable[..., None]:
    from vllm.compilation.passes.inductor_pass import enable_fake_mode

    return enable_fake_mode(configure)


def configure() -> None:
    for cache in ("fx_graph_cache", "autotune_local_cache"):
        change(torch._inductor.config, cache, False, "no code is generated.")
    change(torch._inductor.config, "joint_graph_constant_folding", False, "it computes on the GPU.")
    change(torch._functorch.config, "enable_autograd_cache", False, "no code is generated.")


def _kind(layer: torch.nn.Module) -> tuple[Any, ...]:
    return tuple(
        (
            name,
            type(part),
            getattr(part, "sliding_window", None),
            *(one.shape for one in part.parameters(recurse=False)),
        )
        for name, part in layer.named_modules()
    )


def cut_layers(model: torch.nn.Module, depth: int) -> None:
    """Run only the first layers, as a pipeline's first stage would. Weights and KV cache stay whole."""
    for stack in list(model.modules()):
        whole = getattr(stack, "layers", None)
        # A draft model reads the outputs of layers at fixed depths.
        if not isinstance(whole, torch.nn.ModuleList) or getattr(stack, "aux_hidden_state_layers", None):
            continue
        start = getattr(stack, "start_layer", 0)
        kinds = [_kind(layer) for layer in whole[start : getattr(stack, "end_layer", None)]]
        kept = max([_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
        if len(whole) != depth or kept >= len(kinds):
            continue
        if "end_layer" in vars(stack):
            change(stack, "end_layer", start + kept, "only the first layers are compiled.")
        else:  # a model from transformers runs all the layers that it has
            stack.idle_layers = whole[kept:]
            change(stack, "layers", whole[:kept], "only the first layers are compiled.")
        events.deviation(
            f"The first {kept} of {len(kinds)} layers hold every kind, and only those were compiled and run."
        )
