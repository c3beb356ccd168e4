"""Resolves the settings that a recipe leaves null, so that the run directory records what the run does."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from statistics import median, quantiles
from typing import Any

from deixis_core.data.config import Resolution
from deixis_core.device import get_default_device
from deixis_core.errors import UserError
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_grounding.config import GrounderConfig, GroundingRecipe
from deixis_grounding.data.records import ImageRecord

# Small objects (the first quartile, or the median of the smallest class) should span this many patches.
_MIN_OBJECT_PATCHES = 2.0
_SIDES = (320, 448, 512, 640)
# On a CPU, the largest side would take too long with more images.
_MAX_IMAGES_AT_LARGEST_SIDE = 800
_MAX_VARIANTS = 16
# Encoding this many patches, over all variants of all images, takes about as long as the default number of steps.
_MAX_CACHED_PATCHES = 900_000
# The horizontal flip is worth more time than further variants, so it is kept up to this many patches per epoch.
_MAX_PATCHES_WITH_FLIP = 675_000
# A variant's pass through the encoder costs as much as several steps of the head, so it should recur this often.
_EPOCHS_PER_VARIANT = 3.5


def resolve_auto_settings(recipe: GroundingRecipe, records: Sequence[ImageRecord]) -> GroundingRecipe:
    """Return `recipe` with `specialist` and `tune_encoder` decided, and with what `fit_to_data` chooses.

    Raises UserError for an explicit setting that cannot be honoured.
    """
    on_gpu, has_sentences = get_default_device().type == "cuda", any(record.expressions for record in records)
    if recipe.tune_encoder is None:
        recipe = recipe.model_copy(update={"tune_encoder": on_gpu and not recipe.lora})
    train = recipe.train.model_copy(update={"tokens": recipe.train.tokens * (recipe.gpu_batch_factor if on_gpu else 1)})
    recipe = recipe.model_copy(update={"train": train, "gpu_batch_factor": 1})
    if recipe.specialist and has_sentences:
        raise UserError(
            "specialist=true trains a head set for class labels, but the data has sentences. "
            "Remove the sentences, or set specialist=null."
        )
    if recipe.init is None:
        return recipe

    initial = ModelDirectory.open(recipe.init, "grounder").parse_config(GrounderConfig)
    for key, value in (("head", initial.head), ("vlm", initial.vlm.fusion)):
        if getattr(recipe, key) not in (None, value):
            raise UserError(f"{recipe.init} has its own `{key}`, which fine-tuning cannot change. Remove that key.")
    is_regions, changes = initial.head.kind == "regions", dict[str, Any]()
    if recipe.specialist is None:
        changes["specialist"] = is_regions and not has_sentences and not recipe.lora
    if recipe.fit_to_data and is_regions:
        resolution = recipe.resolution
        # Sentences stay at the model's own resolution, at which it answers all other texts.
        if resolution is None and not has_sentences:
            changes["resolution"] = resolution = _choose_resolution(records, initial, on_gpu)
        if recipe.variants is None and not recipe.tune_encoder and not recipe.mosaic:
            patches = (resolution or initial.resolution).max_pixels / initial.vlm.encoder.patch_size**2
            changes["variants"] = _choose_variant_count(recipe, len(records) * patches)
    return recipe.model_copy(update=changes)


def _choose_resolution(records: Sequence[ImageRecord], initial: GrounderConfig, on_gpu: bool) -> Resolution:
    sides_by_class = defaultdict(list)
    for record in records:
        for annotation in record.objects or ():
            x1, y1, x2, y2 = annotation.target.box
            sides_by_class[annotation.category].append(math.sqrt((x2 - x1) * (y2 - y1) / math.prod(record.image_size)))
    sides = list(chain.from_iterable(sides_by_class.values()))
    if len(sides) < 2:
        return initial.resolution
    small_side = min(quantiles(sides, n=4)[0], *map(median, sides_by_class.values()))
    required = _MIN_OBJECT_PATCHES * initial.vlm.encoder.patch_size / max(small_side, 1e-6)
    allowed = _SIDES if on_gpu or len(records) <= _MAX_IMAGES_AT_LARGEST_SIDE else _SIDES[:-1]
    side = next((side for side in allowed if side >= required), allowed[-1])
    return Resolution(max_pixels=max(side**2, initial.resolution.max_pixels), square=True)


def _choose_variant_count(recipe: GroundingRecipe, patches_per_epoch: float) -> int:
    train = recipe.train
    epochs_per_step = train.tokens * train.accumulation / patches_per_epoch
    epochs = min(train.steps * epochs_per_step, max(train.max_epochs or math.inf, train.min_steps * epochs_per_step))
    affordable = max(_MAX_CACHED_PATCHES / patches_per_epoch, 2 if patches_per_epoch <= _MAX_PATCHES_WITH_FLIP else 1)
    return max(1, int(min(_MAX_VARIANTS, epochs / _EPOCHS_PER_VARIANT, affordable)))
