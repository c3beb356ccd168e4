"""Compares the prediction for one query with its targets.

Shapes: D detections, G ground-truth targets, P detection-target pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deixis_core.errors import UserError
from deixis_grounding.box_ops import compute_iou
from deixis_grounding.data import masks
from deixis_grounding.data.records import Box, Expression, ImageRecord, Segmentation, Target, stack_boxes
from deixis_grounding.matching import match_greedily, rank_pairs

MATCH_IOU = 0.5


class Detection(NamedTuple):
    box: Box
    score: float
    mask: Segmentation | None


class QueryPrediction(NamedTuple):
    detections: Sequence[Detection]
    """Sorted by descending score."""
    threshold: float
    """Detections below it count only in AP and in the metrics that take the top detection."""
    origin: str
    at_limit: bool = False
    """Whether the model reached its limit on instances."""

    @property
    def accepted(self) -> list[Detection]:
        return [detection for detection in self.detections if detection.score >= self.threshold]

    @property
    def top_score(self) -> float:
        return self.detections[0].score if self.detections else 0


class ImagePredictions(NamedTuple):
    record: ImageRecord
    queries: Sequence[Expression]
    """The result of `build_queries(record)`."""
    predictions: Sequence[QueryPrediction]


MISSING = QueryPrediction((), 0, "")
"""Stands for a query that a predictions file lacks, which is a miss in every metric."""


class SampleResult(NamedTuple):
    record: ImageRecord
    expression: Expression
    prediction: QueryPrediction
    has_accepted: bool
    matches: dict[int, int]
    """The target of each accepted detection that has one."""
    all_boxes_match: bool
    box_iou: float | None
    """The IoU of the top detection, if there is one target."""
    best_mask: tuple[int, int] | None
    """The intersection and union of the top detection's mask, if there is one target and it has a mask."""
    all_masks: tuple[int, int] | None
    """The same for all accepted masks and all targets, unless a target lacks its mask."""

    @property
    def is_failure(self) -> bool:
        """By Acc@0.5 if there is one target, and otherwise by exact match."""
        return not self.all_boxes_match if self.box_iou is None else self.box_iou < MATCH_IOU


def compute_query_ious(queries: Sequence[Expression], predictions: Sequence[QueryPrediction]) -> dict[int, np.ndarray]:
    """Return the (D, G) box IoUs of each query that has targets, by its index, from one vectorized call."""
    indices = [index for index, query in enumerate(queries) if query.targets]
    shapes = [(len(predictions[index].detections), len(queries[index].targets)) for index in indices]
    detection_counts, target_counts = np.array(shapes, dtype=int).reshape(-1, 2).T
    pair_counts_D = target_counts.repeat(detection_counts)
    # Each detection's pairs end where its query's targets end.
    offsets_D = target_counts.cumsum().repeat(detection_counts) - pair_counts_D.cumsum()
    target_P = np.arange(pair_counts_D.sum()) + offsets_D.repeat(pair_counts_D)
    boxes_D4 = stack_boxes(detection for index in indices for detection in predictions[index].detections)
    boxes_G4 = stack_boxes(target for index in indices for target in queries[index].targets)
    ious_P = compute_iou(boxes_D4.repeat(pair_counts_D, axis=0), boxes_G4[target_P])
    ends = (detection_counts * target_counts).cumsum().tolist()
    return {i: ious_P[end - d * g : end].reshape(d, g) for i, (d, g), end in zip(indices, shapes, ends)}


def evaluate_sample(
    record: ImageRecord, query: Expression, prediction: QueryPrediction, ious_DG: np.ndarray | None, with_masks: bool
) -> SampleResult:
    """Score one query. `ious_DG` is its entry from `compute_query_ious`, or None if it has no targets."""
    targets, accepted = query.targets, prediction.accepted
    matches, box_iou, best_mask, all_masks = {}, None, None, None
    if ious_DG is not None and accepted:
        matches = match_greedily(rank_pairs(ious_DG[: len(accepted)], MATCH_IOU))
    if ious_DG is not None and len(targets) == 1:
        box_iou = ious_DG.item(0) if prediction.detections else 0.0
    if with_masks and all(target.mask for target in targets):
        scored = accepted or prediction.detections[: len(targets) == 1]
        predicted, expected = convert_masks(record, scored, targets, prediction.origin)
        all_masks = masks.compute_overlap(predicted if accepted else [], expected)
        if len(targets) == 1:
            top = predicted[:1] if scored and scored[0].mask else []
            best_mask = all_masks if len(accepted) == 1 else masks.compute_overlap(top, expected)
    is_exact = prediction is not MISSING and len(accepted) == len(matches) == len(targets)
    return SampleResult(record, query, prediction, bool(accepted), matches, is_exact, box_iou, best_mask, all_masks)


def convert_masks(
    record: ImageRecord, detections: Sequence[Detection], targets: Sequence[Target], origin: str
) -> tuple[list[masks.Rle], list[masks.Rle]]:
    """Return the compressed RLE of the `detections` that have a mask, and of the `targets` that have one."""
    predicted = [(each.mask, origin) for each in detections if each.mask]
    expected = [(each.mask, each.origin) for each in targets if each.mask]
    size = record.size or next(filter(None, (masks.get_rle_size(mask) for mask, _ in expected + predicted)), None)

    def convert_mask(mask: Segmentation, origin: str) -> masks.Rle:
        if size is None:
            raise UserError(
                f"{origin}: polygons cannot be scored without the image size. Give the images with --images."
            )
        return masks.to_rle(mask, size, origin)

    return [convert_mask(*pair) for pair in predicted], [convert_mask(*pair) for pair in expected]
