"""Validation during training. It never modifies the model: what it fits is applied when training ends."""

import copy
import hashlib
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from PIL import Image
from torch import Tensor

from deixis_core.data.images import load_preview
from deixis_core.reporting.console import log_info, print_tables
from deixis_grounding.config import BASE_HEAD_SET, GrounderConfig, GroundingRecipe
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.evaluation.validation import ValidationResult, run_validation
from deixis_grounding.expressions.sampler import sample_expressions
from deixis_grounding.inference.grounder import Grounder
from deixis_grounding.inference.head_routing import route_text
from deixis_grounding.inference.prompts import Query
from deixis_grounding.inference.results import draw_predictions
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_grounding.training.backbone_cache import FrozenBackbone
from deixis_grounding.training.drift import DriftMonitor
from deixis_grounding.training.freezing import TrainingScope
from deixis_grounding.training.head_sets import remove_classes, set_threshold
from deixis_grounding.training.text_inputs import TextInputs
from deixis_vlm.image_encoder import ImageFeatures

_SAMPLE_COUNT, _SAMPLE_SIDE = 6, 480
# A class has regressed if its AP fell by more than the minimum, and by more than chance on its few objects explains.
_MIN_AP_DROP, _AP_NOISE_PER_OBJECT = 1, 50


class Validator:
    """Scores a model on `records`, reusing the text table and the feature cache of training."""

    def __init__(
        self,
        model: GroundingModel,
        scope: TrainingScope,
        records: Sequence[ImageRecord],
        recipe: GroundingRecipe,
        backbone: FrozenBackbone,
        texts: TextInputs,
    ) -> None:
        self._scope, self._backbone, self._texts, self._records = scope, backbone, texts, records
        self._drift = DriftMonitor(model, scope.head_set, records) if scope.backbone_trains and records else None
        self._export_config, self._regressed_classes = model.config, list[str]()
        self.result: ValidationResult | None = None
        if scope.head_set == BASE_HEAD_SET:
            rng = random.Random(0)
            self._records = [
                each
                if each.expressions
                else replace(each, expressions=sample_expressions(each, recipe.expressions, rng))
                for each in records
            ]

    def validate_initial_model(self, model: GroundingModel) -> dict[str, float | None]:
        """Score the untrained model with the routing, resolution and threshold of the model that it was loaded from."""
        initial = self._scope.initial_config
        is_routable = initial is not None and initial.head_sets.keys() <= model.head_sets.keys()
        view = _make_view(model, initial if initial and is_routable else model.config)
        self.result = run_validation(self._make_grounder(view), self._records, fit=False)
        return self.result.scores

    def validate_model(self, model: GroundingModel, initial_scores: Mapping[str, float]) -> dict[str, float | None]:
        """Score the model as it would be exported: with a fitted threshold, and without classes that regressed."""
        view, head_set = _make_view(model, model.config), self._scope.head_set
        result = run_validation(self._make_grounder(view), self._records)
        if result.fitted_threshold is not None:
            set_threshold(view, head_set, result.fitted_threshold)
        self._regressed_classes = self._find_regressed_classes(result, initial_scores)
        if self._regressed_classes:
            remove_classes(view, head_set, self._regressed_classes)
            result = run_validation(self._make_grounder(view), self._records, fit=False)
        self.result, self._export_config = result, view.config
        if not result.scores:
            return {}
        drift = self._drift.measure_drift(model) if self._drift else {}
        return result.scores | {"threshold": view.config.threshold} | drift

    def render_samples(self, model: GroundingModel) -> list[tuple[str, Image.Image]]:
        grounder, samples = self._make_grounder(_make_view(model, self._export_config)), []
        for record in self._records[:_SAMPLE_COUNT]:
            for expression in record.expressions[:1]:
                prediction = grounder.predict(record.file, Query(expression.text, expression.style))
                image = draw_predictions([prediction], load_preview(record.file, _SAMPLE_SIDE))
                samples.append((expression.text, image))
        return samples

    def finalize_model(self, model: GroundingModel, initial_scores: Mapping[str, float]) -> None:
        """Give `model` the threshold and the classes of the last validation, and report each class's change."""
        model.config = self._export_config
        for name in model.head_sets.keys() - model.config.head_sets.keys():
            del model.head_sets[name]
        if self.result and self.result.class_scores and initial_scores:
            print_tables([self.result.build_class_table(initial_scores)])
        if self._regressed_classes:
            log_info(
                f"Fine-tuning lowered the AP of {self._regressed_classes}, so the base head set still answers them."
            )

    def _find_regressed_classes(self, result: ValidationResult, initial_scores: Mapping[str, float]) -> list[str]:
        initial = self._scope.initial_config
        if self._scope.head_set == BASE_HEAD_SET or initial is None:
            return []
        return [
            name
            for name, scores in result.class_scores.items()
            if initial_scores.get(f"class/{name}/ap", 0) - (scores["ap"] or 0)
            > max(_MIN_AP_DROP, _AP_NOISE_PER_OBJECT / scores["n_objects"])
            and route_text(name, initial) == BASE_HEAD_SET
        ]

    def _make_grounder(self, model: GroundingModel) -> Grounder:
        def encode_backbone(pixel_values: Tensor, head_set: str) -> ImageFeatures:
            if self._scope.backbone_trains or head_set != self._scope.head_set:
                return model.encode_backbone(pixel_values, head_set)
            keys = [hashlib.sha256(image.numpy().tobytes()).digest() for image in pixel_values.cpu()]
            return self._backbone(pixel_values, keys).features  # type: ignore[return-value]

        return Grounder(model, text_table=self._texts.table, dtype=self._texts.dtype, encode_backbone=encode_backbone)


def _make_view(model: GroundingModel, config: GrounderConfig) -> GroundingModel:
    """Return a model that shares all of `model`'s modules, but has its own config."""
    view = copy.copy(model)
    view.config = config
    return view
