"""Whether torch.compile is tracing. Whatever a wrapper decides then is fixed in the compiled graph."""

import torch


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_tracing() -> bool:
    """Dynamo has a flag. The stages after it show only by their fake tensors."""
    return torch.compiler.is_compiling() or is_faking()
