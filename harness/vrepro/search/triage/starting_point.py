"""Where a report has no whole command, vLLM's recipe for the model is the set-up that is known to work."""

import re
from collections.abc import Iterable
from typing import Any

from vrepro.importer.mentions import AITER_SWITCH, EXPERTS, SPECULATION
from vrepro.importer.prose import SIZES
from vrepro.importer.recipe import DEP, TEP, TP
from vrepro.importer.recipe_scenarios import Recipes, recipe_document
from vrepro.importer.settings import Settings, rivals, settings_of

_PRECISION = re.compile(r"(?i)[-_.](?:MXFP4|FP8|BF16|FP4|INT[48]|AWQ|GPTQ|Quark|dynamic|KV|w\d+a\d+)\b.*")


def is_on(value: Any) -> bool:
    return str(value).lower() in ("1", "true")


def without_aiter(settings: Settings) -> Settings:
    """What chooses one of AITER's kernels is refused once AITER is off."""
    return {name: value for name, value in settings.items() if "aiter" not in f"{name}{value}".lower()}


def recipe_settings(recipes: Recipes, model: str, gpu: str, stated: Settings) -> Settings:
    """Empty if there is no recipe. That of a model also stands for its quantized copies."""
    found = recipes.find(model) or recipes.find(_PRECISION.sub("", model))
    if not found or gpu not in found[1].gpus:
        return {}
    name, recipe = found
    strategy = None
    if EXPERTS in stated:
        strategy = DEP if "--data-parallel-size" in stated else TEP
    elif any(size in stated for size in SIZES):
        strategy = TP
    chosen = [recipe.variant_of(name, gpu), strategy if strategy in recipe.strategies(gpu) else None]
    return settings_of(recipe_document(recipe, gpu, list(filter(None, chosen))))


def beneath(stated: Settings, recipe: Settings, absent: Iterable[str]) -> Settings:
    """Those of the recipe's settings on which the report is silent."""
    spoken_of = {rival for name in (*stated, *absent) for rival in rivals(name)}
    spoken_of.add(SPECULATION)  # A reporter who had it on would say so, and it may need another model.
    if spoken_of.intersection(SIZES):
        spoken_of.update(SIZES, [EXPERTS])
    if AITER_SWITCH in spoken_of and not is_on(stated.get(AITER_SWITCH)):
        recipe = without_aiter(recipe)
    return {name: value for name, value in recipe.items() if name not in spoken_of}
