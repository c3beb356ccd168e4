"""Measures how far training has moved the patch features of validation images, which Gram anchoring limits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deixis_core.data.config import Resolution
from deixis_core.data.images import load_for_resolution
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.losses.gram import compute_gram_losses
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_vlm.image_encoder import FINAL_LAYER

_IMAGE_COUNT = 8


class DriftMonitor:
    """Records the features that the untrained `model` gives the first of `records`, which must not be empty."""

    def __init__(self, model: GroundingModel, head_set: str, records: Sequence[ImageRecord]) -> None:
        patch_size, max_pixels = (
            model.config.vlm.encoder.patch_size,
            model.config.head_sets[head_set].resolution.max_pixels,
        )
        square = Resolution(max_pixels=max_pixels, square=True)
        images = [
            load_for_resolution(each.file, patch_size, square).to_pixels(patch_size) for each in records[:_IMAGE_COUNT]
        ]
        self._head_set, self._pixel_values = head_set, torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        self._initial_BND = self._encode_patches(model.eval())

    def measure_drift(self, model: GroundingModel) -> dict[str, float]:
        losses = compute_gram_losses(self._encode_patches(model), self._initial_BND)
        return {
            "drift/cosine_with_start": 1 - float(losses["feature"].mean()),
            "drift/gram": float(losses["gram"].mean()),
        }

    @torch.no_grad()
    def _encode_patches(self, model: GroundingModel) -> Tensor:
        blocks = model.head_sets[self._head_set].blocks
        return (
            model.vlm.encode_images(self._pixel_values.to(model.device), blocks=blocks)
            .patches[FINAL_LAYER]
            .flatten(1, 2)
        )
