"""Runs the parts of the image path that do not train, and caches their output for images that recur."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from deixis_core.nn.layers.linear import cast_linear_layers
from deixis_core.quantization import quantize_int8
from deixis_core.training.feature_cache import FeatureCache
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_vlm.image_encoder import FINAL_LAYER, ImageFeatures


class FrozenOutputs(NamedTuple):
    """What a training step takes from the initial model. A field that the step does not need is None.

    Attributes:
        features: The whole backbone's output, where none of it trains.
        frozen_layers: The output of the frozen layers, where the layers above them train.
        teacher_BND: The Gram teacher's patch features.
    """

    features: ImageFeatures | None = None
    frozen_layers: list[Tensor] | None = None
    teacher_BND: Tensor | None = None


class FrozenBackbone:
    """A frozen view of one head set's image path, with its matrices in `dtype`.

    Args:
        model: The model, on its device, with `requires_grad` already set.
        head_set: The head set that trains.
        dtype: The compute dtype.
        cache: Keeps the outputs. Those of a wholly frozen backbone are quantized to int8.
        backbone_trains: Whether anything in the image path trains.
        with_teacher: Whether a loss needs the Gram teacher.
    """

    def __init__(
        self,
        model: GroundingModel,
        head_set: str,
        dtype: torch.dtype,
        cache: FeatureCache,
        *,
        backbone_trains: bool,
        with_teacher: bool,
    ) -> None:
        self._head_config, self._dtype, self._cache = model.config.head, dtype, cache
        self._backbone_trains, self._with_teacher = backbone_trains, with_teacher
        encoder = model.vlm.extract_image_encoder(model.head_sets[head_set].blocks)
        if backbone_trains and not with_teacher:
            del encoder.encoder.blocks[encoder.fusion.frozen_layers :]
        # The Gram teacher must not share the parameters that train.
        self.encoder = cast_linear_layers(copy.deepcopy(encoder) if with_teacher else encoder, dtype)
        self._structure: Any = None

    def __call__(self, pixel_values: Tensor, keys: Sequence[Hashable]) -> FrozenOutputs:
        """Return the outputs for a batch whose images are identified by `keys`."""
        if self._backbone_trains and not self._with_teacher and not self.encoder.fusion.frozen_layers:
            return FrozenOutputs()
        if not self._cache.is_enabled:
            return self._compute_outputs(pixel_values)
        stored = self._cache.get_or_compute(
            keys, lambda rows: self._compute_entries(pixel_values[rows]), pixel_values.device
        )
        if not self._backbone_trains:
            stored = tuple(values.to(self._dtype).mul_(scales) for values, scales in zip(stored[::2], stored[1::2]))
        leaves, specification = self._structure
        tensors = iter(stored)
        return tree_unflatten([next(tensors) if is_tensor else None for is_tensor in leaves], specification)

    @torch.no_grad()
    def _compute_outputs(self, pixel_values: Tensor) -> FrozenOutputs:
        encoder = self.encoder
        if not self._backbone_trains:
            features = encoder.encode_images(pixel_values)
            if self._head_config.kind == "regions":
                features = encoder.add_teacher_features(features, embed_patches=self._head_config.embeds_patches)
            return FrozenOutputs(features=features)
        frozen = encoder.run_frozen_layers(pixel_values)
        teacher = encoder.encode_images(pixel_values, frozen).patches[FINAL_LAYER] if self._with_teacher else None
        outputs = FrozenOutputs(
            frozen_layers=frozen if encoder.fusion.frozen_layers else None,
            teacher_BND=None if teacher is None else teacher.flatten(1, 2),
        )
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._dtype), outputs)

    def _compute_entries(self, pixel_values: Tensor) -> list[tuple[Tensor, ...]]:
        leaves, specification = tree_flatten(self._compute_outputs(pixel_values))
        self._structure = [leaf is not None for leaf in leaves], specification
        tensors = [leaf for leaf in leaves if leaf is not None]
        if not self._backbone_trains:
            # A few channels are far larger than the rest, so each channel has its own scales, over one spatial axis.
            tensors = [part for tensor in tensors for part in quantize_int8(tensor, axis=1)]
        return list(zip(*(tensor.chunk(len(pixel_values)) for tensor in tensors)))
