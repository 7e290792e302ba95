"""What torch.compile needs where a described GPU computes values."""

import dataclasses
from typing import Any

from vrepro_backends import events
from vrepro_backends.patching import change


def list_torch_functions() -> None:
    """Dynamo and Inductor make tables of torch's functions as they load, and must see the real ones."""
    import torch._dynamo.variables.torch
    import torch._inductor.compile_fx

    torch._dynamo.variables.torch.TorchInGraphFunctionVariable._get_handlers()
    torch._dynamo.trace_rules.get_torch_obj_rule_map()


def leave_out_fusions(passes: Any) -> None:
    events.unchecked("torch.compile ran without vLLM's fusion passes, and generated no code for an AMD GPU.")
    for field in dataclasses.fields(passes):
        if getattr(passes, field.name) is True and ("fuse" in field.name or "fusion" in field.name):
            change(passes, field.name, False, "the pass matches on native ops.")
