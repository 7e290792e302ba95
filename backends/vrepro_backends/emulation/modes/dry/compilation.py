"""torch.compile up to where it would generate code: Dynamo, the piecewise split and vLLM's passes all run."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.patching import change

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
