"""Which attention layers we serve: every one that we can, whatever backend was named."""

from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill import get_mla_prefill_backend

from vrepro_backends.bundled.backend import BundledBackend
from vrepro_backends.bundled.dense import DenseBackend
from vrepro_backends.bundled.dispatch import hand_back, logger
from vrepro_backends.bundled.mla import MLABackend
from vrepro_backends.bundled.sparse_mla import SparseMLABackend
from vrepro_backends.events import replaced

# GlmMoeDsa and DeepSeek-V3.2 never ask which backend to use: they name one of these classes.
_REPLACEABLE = ("ROCMAiterMLASparseBackend", "DeepseekV32MLASparseBackend")


def choose_backend(
    vllms_choice: Callable[..., str], selected_backend: Any, attn_selector_config: Any, **kwargs: Any
) -> str:
    """Stands in for the platform's `get_attn_backend_cls`, and gives the path of a backend class."""
    layer = attn_selector_config
    ours = SparseMLABackend if layer.use_sparse else MLABackend if layer.use_mla else DenseBackend
    replaced(f"the platform's choice and validation of the {ours.op} backend")
    ours.require_block_size(layer.block_size)
    capability = current_platform.get_device_capability()
    if reasons := ours.validate_configuration(device_capability=capability, **layer._asdict()):
        hand_back(ours.op, ", ".join(reasons))
        return vllms_choice(selected_backend, attn_selector_config=layer, **kwargs)
    replaced(selected_backend.name if selected_backend else f"the default {ours.op} backend")
    instead = f" in place of {selected_backend.name}" if selected_backend else ""
    logger.info("Using %s backend, bundled with vrepro%s.", ours.get_name(), instead)
    return ".".join(ours.full_cls_name())


def build_mla_layer(build: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    """Stands in for `MLAAttention.__init__`."""
    if named := kwargs.get("attn_backend"):
        if named.__name__ in _REPLACEABLE and kwargs.get("sinks") is None:
            replaced(named.__name__)
            kwargs["attn_backend"] = None  # so that the layer asks, and is checked, like any other
        else:
            op = SparseMLABackend.op if named.is_sparse() else MLABackend.op
            hand_back(op, f"the model needs its own {named.__name__}")
    named_prefill = kwargs.get("prefill_backend_cls")

    def prefill_backend(**settings: Any) -> Any:
        if issubclass(layer.attn_backend, BundledBackend):
            replaced("the MLA prefill backend")
            return None  # we prefill in the latent space, so none has to be installed
        return (named_prefill or get_mla_prefill_backend(get_current_vllm_config()))(**settings)

    if not kwargs.get("use_sparse"):  # a sparse layer does without one by itself
        kwargs["prefill_backend_cls"] = prefill_backend
    build(layer, *args, **kwargs)
