"""Runs prompts over a directory's images, and selects the instances that become labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deixis_core.errors import UserError
from deixis_core.reporting.console import show_progress
from deixis_grounding.auto_label.progress_log import Label, LabeledImage, ProgressLog
from deixis_grounding.box_ops import apply_nms
from deixis_grounding.data.records import Style, stack_boxes
from deixis_grounding.inference.prompts import Exemplar, Query

if TYPE_CHECKING:
    from deixis_grounding.inference.predictor import Predictor
    from deixis_grounding.inference.results import Instance, Prediction

_SAME_OBJECT_IOU = 0.7


@dataclass(frozen=True)
class LabelSettings:
    texts: list[str]
    top: int | None = None
    threshold: float | None = None
    compete: bool = True
    """Whether cross-class NMS gives an object only to the class that scores highest on it."""
    resolution: int | None = None
    tiles: int = 1
    class_names: dict[str, str] = field(default_factory=dict)
    """The class of each text that is not its own class name. Several texts may have one class."""
    class_thresholds: dict[str, float] = field(default_factory=dict)
    """Overrides `threshold` for these classes."""
    style: Style | None = None
    """The style of every text. With None, each text's wording decides."""
    exemplars: dict[str, list[Exemplar]] = field(default_factory=dict)
    """The example boxes of each text that has some."""

    def __post_init__(self) -> None:
        if not self.texts:
            raise UserError("Nothing to look for. Give at least one TEXT, --class or --exemplar.")
        for name, threshold in self.class_thresholds.items():
            if name not in self.classes:
                raise UserError(f"--class-threshold names {name!r}, but the classes are: {', '.join(self.classes)}.")
            if not 0 <= threshold <= 1:
                raise UserError(f"The threshold of {name!r} must be between 0 and 1, not {threshold}.")

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(self.class_names.get(text, text) for text in self.texts))


def label_images(predictor: "Predictor", log: ProgressLog, settings: LabelSettings) -> None:
    """Label the images that `log` does not hold yet. Unreadable images are reported and skipped."""
    if settings.threshold is None:
        settings = replace(settings, threshold=predictor.config.threshold)
    lowest = min(settings.class_thresholds.get(name, settings.threshold or 0) for name in settings.classes)
    names = log.list_pending_names()
    prompts = [Query(text, settings.style, exemplars=settings.exemplars.get(text, ())) for text in settings.texts]
    inputs = ((log.root / name, prompts) for name in names)
    outputs = predictor.predict_each(
        inputs, threshold=lowest, skip_unreadable=True, resolution=settings.resolution, tiles=settings.tiles
    )
    with show_progress("Labeling", log.image_count, log.image_count - len(names)) as advance:
        for predictions in outputs:
            name = Path(str(predictions[0].image)).relative_to(log.root).as_posix()
            log.append_image(build_labeled_image(name, predictions, settings))
            advance()


def build_labeled_image(name: str, predictions: Sequence["Prediction"], settings: LabelSettings) -> LabeledImage:
    """Select the labels of one image from its `predictions`, one for each text."""
    classes, at_limit = settings.classes, False
    by_class: dict[str, list[list[Instance]]] = {class_name: [] for class_name in classes}
    for text, prediction in zip(settings.texts, predictions, strict=True):
        class_name = settings.class_names.get(text, text)
        threshold = settings.class_thresholds.get(class_name, settings.threshold or 0)
        by_class[class_name].append(accepted := [each for each in prediction.instances if each.score >= threshold])
        at_limit |= prediction.at_limit and len(prediction.instances) == len(accepted) < (settings.top or math.inf)
    # An object that two texts of one class find is labeled once.
    groups = [sorted(chain(*_apply_nms_across(each)), key=lambda i: -i.score) for each in by_class.values()]
    kept = _apply_nms_across(groups) if settings.compete else groups
    labels = [
        # A model without a mask head returns filled boxes, which are not masks to train on.
        Label(category, each.box, round(each.score, 4), None if each.mask_batch is None else each.rle())
        for category, instances in enumerate(kept)
        for each in instances[: settings.top]
    ]
    outscored = sum(map(len, groups)) - sum(map(len, kept))
    return LabeledImage(name, predictions[0].image_size, labels, outscored, at_limit)


def _apply_nms_across(groups: list[list["Instance"]]) -> list[list["Instance"]]:
    """Remove from each group the instances that a higher-scoring instance of another group overlaps."""
    if sum(map(bool, groups)) < 2:
        return groups
    instances, owners = list(chain(*groups)), np.repeat(range(len(groups)), [len(group) for group in groups])
    kept: list[list[Instance]] = [[] for _ in groups]
    for index in apply_nms(stack_boxes(instances), np.array([i.score for i in instances]), _SAME_OBJECT_IOU, owners):
        kept[owners[index]].append(instances[index])
    return kept
