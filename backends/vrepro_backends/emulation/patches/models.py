"""Patches of how vLLM makes a model, and of single models."""

from typing import Any

from vrepro_backends import events
from vrepro_backends.patching import Function, change

from .. import inventions

ABSENT = False
_SMALLEST_KERNEL_TOP_K = 512


def not_compiled(*args: Any, **kwargs: Any) -> bool:
    return False


def for_any_top_k(resolve: Function, selector: Any, logits: Any, top_k: int, *args: Any) -> str:
    return resolve(selector, logits, max(top_k, _SMALLEST_KERNEL_TOP_K), *args)


def as_from_a_checkpoint(load: Function, loader: Any, model: Any, model_config: Any) -> None:
    """A draft's table of another size than the target's cannot be the target's, so its checkpoint has one."""
    from vllm.config import get_current_vllm_config

    from ..modes.dry.checkpoint import load_without_values

    load_without_values(loader.load_config, model, model_config)
    load(loader, model, model_config)  # The tensors that were left out need values too.
    speculation = hasattr(model, "has_own_embed_tokens") and get_current_vllm_config().speculative_config
    if not speculation or model_config is speculation.target_model_config:
        return
    target = speculation.target_model_config
    for name, owner in (("embed_tokens", getattr(model, "model", None)), ("lm_head", model)):
        table = getattr(owner, name, None)
        size = getattr(table, "org_vocab_size", None), getattr(table, "embedding_dim", None)
        if all(size) and size != (target.get_vocab_size(), target.get_hidden_size()):
            change(model, f"has_own_{name}", True, "the draft's table differs in size from the target's.")


def no_warm_up(*args: Any, **kwargs: Any) -> None:
    events.deviation("The image processor was not warmed up.")


def unless_text_only(validate: Function, info: Any, modality: str, num_items: int) -> Any:
    if num_items and inventions.TEXT_ONLY in inventions.files():
        raise events.untestable(
            f"A request has an image, but the model's processor is not at hand; {inventions.FILES_FIX}."
        )
    return validate(info, modality, num_items)


def lacks_architecture(registry: Any, architectures: list[str]) -> None:
    raise events.untestable(
        f"This build cannot load the architecture {', '.join(architectures)}; use a newer one, "
        "or give the right config with --hf-config."
    )


def of_a_known_type(get_config: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return get_config(model, *args, **kwargs)
    except ValueError as error:
        if "does not recognize this architecture" not in str(error):
            raise
        from transformers import PretrainedConfig
        from vllm.model_executor.models.registry import ModelRegistry

        architectures = PretrainedConfig.get_config_dict(model)[0].get("architectures")
        if architectures and ModelRegistry.models.keys().isdisjoint(architectures):
            lacks_architecture(ModelRegistry, architectures)
        if inventions.REMOTE_CODE in inventions.files():
            raise events.untestable(
                f"Only its remote code reads this config; {inventions.FILES_FIX}."
            ) from None
        raise


def no_huge_pages(size: int) -> None:
    events.deviation("Engram's tables lay in ordinary pinned memory, not in huge pages.")


def of_the_expected_size(build: Function, tokenizer: Any) -> tuple[list[int], int]:
    from vllm.config import get_current_vllm_config

    if "tokenizer" not in inventions.files():
        return build(tokenizer)
    size = get_current_vllm_config().model_config.hf_text_config.engram_compressed_vocab_size
    return [token % size for token in range(len(tokenizer))], size
