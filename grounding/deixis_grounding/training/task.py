"""Grounding as a task of the training loop."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from deixis_core.device import make_autocast
from deixis_core.nn.layers.standardizer import Standardizer
from deixis_core.training.feature_cache import FeatureCache
from deixis_core.training.task import DeviceContext, Task
from deixis_grounding.config import GroundingRecipe
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.expressions.nouns import NOUNS
from deixis_grounding.losses.criterion import Criterion, count_loss_units
from deixis_grounding.losses.gram import compute_gram_losses
from deixis_grounding.losses.targets import PADDING, Targets
from deixis_grounding.modeling.class_prototypes import ClassPrototypes, describe_boxes
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_grounding.modeling.outputs import Candidates, EncodedImages
from deixis_grounding.training.backbone_cache import FrozenBackbone, FrozenOutputs
from deixis_grounding.training.collation import GroundingBatch
from deixis_grounding.training.dataset import GroundingDataset
from deixis_grounding.training.freezing import TrainingScope, add_adapters
from deixis_grounding.training.head_sets import update_head_set
from deixis_grounding.training.text_inputs import TextInputs
from deixis_grounding.training.validation import Validator
from deixis_vlm.image_encoder import FINAL_LAYER
from deixis_vlm.text_features import TextFeatures

# One validation image can move the selection metric by about this many points, divided by the number of images.
_METRIC_NOISE_PER_IMAGE = 50
_PROTOTYPE_IMAGES = 48


class GroundingInputs(NamedTuple):
    """The device tensors of one training step."""

    pixel_values: Tensor
    frozen: FrozenOutputs
    text: TextFeatures
    is_literal_BQ: Tensor
    targets: Targets


class GroundingTask(Task[GroundingBatch]):
    """Trains one head set of `model`, whose `requires_grad` flags `freeze_parameters` has set."""

    title = "Grounding"
    SHARED_ATTRIBUTES = ("_dataset", "_cache", "_backbone", "_texts", "_validator")

    def __init__(
        self,
        recipe: GroundingRecipe,
        model: GroundingModel,
        scope: TrainingScope,
        dataset: GroundingDataset,
        validation: Sequence[ImageRecord],
        device_context: DeviceContext,
    ) -> None:
        super().__init__()
        self.recipe, self.samples, self.device_context, self._scope = recipe, dataset, device_context, scope
        self._dataset = dataset
        self.grounder, self._criterion = model.to(device_context.device), Criterion(recipe.loss)
        self.has_static_shapes, self.starts_from_trained_model = dataset.has_static_shapes, recipe.init is not None
        self._is_initial_validation_due = self.starts_from_trained_model and recipe.train.keep_best
        self.validation_image_count = len(validation)
        self.metric_tolerance = max(Task.metric_tolerance, _METRIC_NOISE_PER_IMAGE / max(len(validation), 1))
        # A randomly augmented image never recurs, so caching it would only waste memory.
        recurs = not (recipe.scale_jitter or recipe.mosaic or (recipe.crop and not recipe.variants))
        self._cache = FeatureCache(recipe.train.cache_gb * recurs, recipe.train.disk_cache_gb * recurs)
        self._cache_entry_count = dataset.count_distinct_views() + len(validation)
        self._backbone = FrozenBackbone(
            model,
            scope.head_set,
            device_context.dtype,
            self._cache,
            backbone_trains=scope.backbone_trains,
            with_teacher=scope.backbone_trains and recipe.loss.gram + recipe.loss.feature > 0,
        )
        self._texts = TextInputs(model.vlm.text, device_context)
        self._validator = Validator(model, scope, validation, recipe, self._backbone, self._texts)
        self._merge_adapters = add_adapters(model, recipe, scope.head_set)

    def count_loss_units(self, samples: list[GroundingBatch]) -> dict[str, int]:
        return {unit: int(count) for unit, count in count_loss_units(samples[0].tensors.targets).items()}

    def prepare_inputs(self, samples: list[GroundingBatch]) -> GroundingInputs:
        """Copy the batch to the device, and run the frozen text encoder and image layers on it."""
        (batch,) = samples
        tensors = tree_map_only(Tensor, lambda x: x.to(self.device_context.device, non_blocking=True), batch.tensors)
        text, class_embeddings_BVE = self._texts.prepare_batch(batch, tensors)
        pixel_values = tensors.pixels_BYX3.permute(0, 3, 1, 2)
        frozen = self._backbone(pixel_values, batch.cache_keys)
        targets = tensors.targets._replace(class_embeddings_BVE=class_embeddings_BVE)
        return GroundingInputs(pixel_values, frozen, text, tensors.is_literal_BQ, targets)

    def compute_losses(self, inputs: GroundingInputs, loss_scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        encoded, candidates = self._run_model(inputs)
        terms = self.grounder.compute_loss_terms(encoded, candidates, inputs.targets, self._scope.head_set)
        if inputs.frozen.teacher_BND is not None:
            terms |= compute_gram_losses(encoded.features.patches[FINAL_LAYER].flatten(1, 2), inputs.frozen.teacher_BND)
        return self._criterion(terms, inputs.targets, loss_scales)

    def _run_model(self, batch: GroundingInputs) -> tuple[EncodedImages, Candidates]:
        model, head_set, text = self.grounder, self._scope.head_set, batch.text
        features = batch.frozen.features or model.encode_backbone(
            batch.pixel_values, head_set, batch.frozen.frozen_layers
        )
        encoded = model.encode_images(batch.pixel_values, head_set, features)
        if not model.vlm.text.IS_FROZEN:
            text = text._replace(states_BTC=model.vlm.text(text.states_BTC)[0])
        return encoded, model.decode_queries(encoded, text, batch.is_literal_BQ, head_set)

    def calibrate(self) -> None:
        """Fit a new model's standardizers on one batch, and embed its background vocabulary."""
        standardizers = [module for module in self.grounder.modules() if isinstance(module, Standardizer)]
        if self.recipe.init is not None or not standardizers:
            return
        if self.grounder.config.vocabulary_size:
            head: Any = self.grounder.head_sets[self._scope.head_set].head
            head.classifier.vocabulary.copy_(self._texts.embed_texts(NOUNS[: self.grounder.config.vocabulary_size]))
        for module in standardizers:
            module.fits_next_input = True
        self._run_model(self.prepare_inputs([self._dataset.load_calibration_batch()]))

    def prepare_step(self, progress: float) -> None:
        self._is_initial_validation_due = False

    def estimate_cache_seconds(self) -> tuple[float, float]:
        return self._cache.estimate_fill_seconds(self._cache_entry_count)

    def get_parameter_depths(self) -> dict[nn.Parameter, int]:
        blocks = self.grounder.head_sets[self._scope.head_set].blocks or self.grounder.vlm.fusion_blocks
        pairs = ((parameter, depth) for depth, block in enumerate(reversed(blocks)) for parameter in block.parameters())
        return {parameter: depth for parameter, depth in pairs if parameter in self._scope.pretrained}

    def get_frozen_helpers(self) -> list[nn.Module]:
        return [self._backbone.encoder]

    def get_pretrained_parameters(self) -> set[nn.Parameter]:
        return self._scope.pretrained

    def validate(self) -> dict[str, float | None]:
        if self._is_initial_validation_due and not self.initial_scores:
            self._is_initial_validation_due = False
            return self._validator.validate_initial_model(self.grounder)
        return self._validator.validate_model(self.grounder, self.initial_scores)

    def render_summary(self) -> list[str]:
        return self._validator.result.render_sections(self.initial_scores) if self._validator.result else []

    def render_samples(self) -> list[tuple[str, Image.Image]]:
        return self._validator.render_samples(self.grounder)

    def finalize_model(self) -> GroundingModel:
        """Merge any LoRA adapters, and apply what the last validation fitted."""
        if self._merge_adapters:
            self._merge_adapters()
        self._validator.finalize_model(self.grounder, self.initial_scores)
        if (
            self._scope.head_set in self.grounder.config.finetuned_head_sets
            and self.grounder.config.head.kind == "regions"
        ):
            self._store_class_prototypes()
        return self.grounder

    @torch.no_grad()
    def _store_class_prototypes(self) -> None:
        model, head_set, descriptors = self.grounder.eval(), self._scope.head_set, defaultdict(list)
        for position in range(min(len(self._dataset), math.ceil(_PROTOTYPE_IMAGES / self._dataset.batch_size))):
            batch = self._dataset.load(position, np.random.default_rng(position))
            with make_autocast(self.device_context.device, self.device_context.dtype):
                pixel_values, frozen, _, _, targets = self.prepare_inputs([batch])
                features = frozen.features or model.encode_backbone(pixel_values, head_set, frozen.frozen_layers)
                standardized = model.head_sets[head_set].head.neck.standardize_features(features.patches)
                assert targets.classes is not None
                descriptors_BMD = describe_boxes(standardized, targets.classes.boxes_BM4)
            for image, slots in enumerate(targets.classes.query_BM.tolist()):
                for descriptor, slot in zip(descriptors_BMD[image], slots):
                    if slot != PADDING:
                        descriptors[batch.texts[batch.tensors.class_text_BV[image, slot]]].append(descriptor)
        if descriptors:
            means = torch.stack([torch.stack(each).mean(0) for each in descriptors.values()])
            model.head_sets[head_set].prototypes = ClassPrototypes(means)
            update_head_set(model, head_set, prototype_shape=tuple(means.shape))
