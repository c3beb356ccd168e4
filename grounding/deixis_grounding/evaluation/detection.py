"""Detection metrics of the predictions for class names: AP, and precision and recall at the threshold.

Shapes: D detections, G ground-truth objects.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco

from deixis_grounding.box_ops import compute_area, compute_intersection, compute_pairwise_iou
from deixis_grounding.data.queries import group_by_class
from deixis_grounding.data.records import Annotation, Expression, ImageRecord, stack_boxes
from deixis_grounding.evaluation.average_precision import IGNORED, ClassRanking, match_detections
from deixis_grounding.evaluation.metrics import Scores
from deixis_grounding.evaluation.samples import MATCH_IOU, Detection, ImagePredictions, convert_masks
from deixis_grounding.matching import match_greedily, rank_pairs

COCO_MAX_DETECTIONS = 100
_AVERAGED_KEYS = ("ap", "ap50", "ap75", "precision", "recall", "mask_ap", "mask_ap50", "mask_ap75")
_KEPT_SAMPLE_COUNT = 6


class ImageMatches(NamedTuple):
    """An image's accepted detections, each with its class, and its unmatched objects, at IoU 0.5."""

    record: ImageRecord
    true_positives: list[tuple[str, Detection]]
    false_positives: list[tuple[str, Detection]]
    missed: list[Annotation]


def compute_detection_limit(records: Iterable[ImageRecord]) -> int:
    """Return how many detections count in AP: COCO's 100, unless an image has more objects than that.

    The limit is then 1.5 times the largest number of objects, rounded up to a multiple of 100.
    """
    count = max((sum(not each.is_crowd for each in record.objects or ()) for record in records), default=0)
    return COCO_MAX_DETECTIONS * (1 if count <= COCO_MAX_DETECTIONS else math.ceil(1.5 * count / COCO_MAX_DETECTIONS))


def is_fully_masked(record: ImageRecord) -> bool:
    """Return whether every object has a mask. Only such images count in mask AP."""
    return all(annotation.target.mask for annotation in record.objects or [])


class DetectionEvaluator:
    """Accumulates each class's box and mask rankings, and the confusion matrix."""

    def __init__(self, with_masks: bool, max_detections: int) -> None:
        self._with_masks, self.max_detections = with_masks, max_detections
        self.box_rankings: dict[str, ClassRanking] = defaultdict(ClassRanking)
        self._mask_rankings: dict[str, ClassRanking] = defaultdict(ClassRanking)
        self.confusion: Counter[tuple[str | None, str | None]] = Counter()
        """Counts by true and predicted class. None is the background."""
        self.samples: list[ImageMatches] = []
        """A few images, chosen by name so that every model and step shows the same ones."""

    def add_image(self, image: ImagePredictions, ious: Mapping[int, np.ndarray]) -> None:
        """Add the class queries of `image`. `ious` is the result of `compute_query_ious`."""
        record, objects_by_class = image.record, group_by_class(image.record)
        with_masks = self._with_masks and is_fully_masked(record)
        result = ImageMatches(record, [], [], [])
        for index in range(len(record.expressions), len(image.queries)):
            query, prediction = image.queries[index], image.predictions[index]
            name, detections = query.text, prediction.detections[: self.max_detections]
            scores = [detection.score for detection in detections]
            flags = mask_flags = [0] * len(scores)
            matches, object_count = dict[int, int](), 0
            if objects := objects_by_class.get(name):
                is_crowd = [annotation.is_crowd for annotation in objects]
                ious_DG = _apply_crowd_overlap(ious[index][: len(scores)], detections, query, is_crowd)
                flags, matches = match_detections(ious_DG, is_crowd, query.is_exhaustive)
                if with_masks:
                    ious_DG = _compute_mask_ious(record, detections, query, is_crowd, prediction.origin)
                    mask_flags, _ = match_detections(ious_DG, is_crowd, query.is_exhaustive)
                found = {column for row, column in matches.items() if scores[row] >= prediction.threshold}
                result.missed.extend(each for i, each in enumerate(objects) if i not in found and not each.is_crowd)
                object_count = is_crowd.count(False)
            self.box_rankings[name].add_image(object_count, scores, flags)
            if with_masks:
                self._mask_rankings[name].add_image(object_count, scores, mask_flags)
            for row, score in enumerate(scores):
                if score < prediction.threshold:
                    break
                if not flags[row] & IGNORED:
                    (result.true_positives if row in matches else result.false_positives).append(
                        (name, detections[row])
                    )
        if record.objects is not None:
            self._update_confusion(result)
            self._add_samples([result] if record.objects else [])

    def merge_from(self, other: "DetectionEvaluator") -> None:
        for own, others in ((self.box_rankings, other.box_rankings), (self._mask_rankings, other._mask_rankings)):
            for name, ranking in others.items():
                own[name].merge_from(ranking)
        self.confusion += other.confusion
        self.max_detections = max(self.max_detections, other.max_detections)
        self._add_samples(other.samples)

    def compute_scores(self) -> Scores:
        """Return the scores of each class that has objects under `by_class`, and their means and totals."""
        predicted_counts: Counter[str | None] = Counter()
        for (_, name), count in self.confusion.items():
            predicted_counts[name] += count
        by_class: dict[str, Scores] = {}
        for name, boxes in self.box_rankings.items():
            if boxes.object_count:
                masks, true_positive_count = self._mask_rankings[name], self.confusion[name, name]
                by_class[name] = {
                    **boxes.compute_average_precisions(),
                    "precision": 100 * true_positive_count / predicted_counts[name] if predicted_counts[name] else None,
                    "recall": 100 * true_positive_count / boxes.object_count,
                    **{f"mask_{key}": value for key, value in masks.compute_average_precisions().items()},
                    "n_objects": boxes.object_count,
                    "n_mask_objects": masks.object_count,
                }
        means = {key: _compute_mean(row[key] for row in by_class.values()) for key in _AVERAGED_KEYS}
        totals = {key: sum(row[key] for row in by_class.values()) for key in ("n_objects", "n_mask_objects")}
        return means | totals | {"max_detections": self.max_detections, "by_class": by_class}

    def _update_confusion(self, result: ImageMatches) -> None:
        """Count a false positive that overlaps a missed object of another class as a confusion of the two."""
        _, true_positives, false_positives, missed = result
        matches: dict[int, int] = {}
        if false_positives and missed:
            boxes_D4 = stack_boxes(detection for _, detection in false_positives)
            pairs = rank_pairs(compute_pairwise_iou(boxes_D4, stack_boxes(each.target for each in missed)), MATCH_IOU)
            matches = match_greedily((i, j) for i, j in pairs if false_positives[i][0] != missed[j].category)
        true_classes = {row: missed[column].category for row, column in matches.items()}
        confused = set(matches.values())
        self.confusion.update((name, name) for name, _ in true_positives)
        self.confusion.update((true_classes.get(row), name) for row, (name, _) in enumerate(false_positives))
        self.confusion.update((each.category, None) for column, each in enumerate(missed) if column not in confused)

    def _add_samples(self, samples: list[ImageMatches]) -> None:
        ordered = sorted(self.samples + samples, key=lambda each: zlib.crc32(ascii(each.record.name).encode()))
        self.samples = ordered[:_KEPT_SAMPLE_COUNT]


def _apply_crowd_overlap(
    ious_DG: np.ndarray, detections: Sequence[Detection], query: Expression, is_crowd: list[bool]
) -> np.ndarray:
    """Replace the IoU with a crowd by the fraction of the detection that lies inside it, as COCO does."""
    if not any(is_crowd):
        return ious_DG
    boxes_D14 = stack_boxes(detections)[:, None]
    inside_DG = compute_intersection(boxes_D14, stack_boxes(query.targets)) / compute_area(boxes_D14).clip(min=1e-12)
    return np.where(is_crowd, inside_DG, ious_DG)


def _compute_mask_ious(
    record: ImageRecord, detections: Sequence[Detection], query: Expression, is_crowd: list[bool], origin: str
) -> np.ndarray:
    """Return the mask IoUs, which are 0 for a detection without a mask."""
    ious_DG = np.zeros((len(detections), len(is_crowd)))
    if rows := [row for row, detection in enumerate(detections) if detection.mask]:
        ious_DG[rows] = coco.iou(*convert_masks(record, detections, query.targets, origin), is_crowd)
    return ious_DG


def _compute_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
