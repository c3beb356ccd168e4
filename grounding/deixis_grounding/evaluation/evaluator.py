"""Accumulates the metrics of one split, and keeps its worst failures."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence

from deixis_grounding.data.official_splits import find_official_split
from deixis_grounding.data.queries import CROWD
from deixis_grounding.data.records import Expression, ImageRecord, compute_label_digest
from deixis_grounding.evaluation.detection import COCO_MAX_DETECTIONS, DetectionEvaluator
from deixis_grounding.evaluation.metrics import MetricAccumulator, Scores
from deixis_grounding.evaluation.samples import ImagePredictions, SampleResult, compute_query_ious, evaluate_sample

PROTOCOL = (
    "Every sentence is scored once, at the image's own size, and a missing prediction is a miss. "
    "acc50, acc75, acc90 (plain box IoU at or above the level) and miou use the top-scoring instance, whatever its "
    "score, on samples with one target. giou, n_acc, t_acc and pr_f1 use the instances at or above the threshold, on "
    "all samples, as gRefCOCO does, with plain IoU. ciou is of the first kind if every sample has one target, and "
    "otherwise of the second. Samples whose targets have no mask are excluded from mask scores. "
    "ap, ap50 and ap75 are COCO's, over the predictions for class names, whatever their scores, up to "
    "max_detections per class and image. In federated data, only the classes that were checked in an image count, "
    "as in LVIS. precision and recall are at the threshold and IoU 0.5, averaged over classes. "
    "The mask_ap scores use the images in which every object has a mask."
)
GROUPINGS = ("kind", "object size", "words")
"""The properties of a query by which scores are broken down."""
_KEPT_FAILURE_COUNT = 24


class Evaluator:
    def __init__(self, with_masks: bool = True, max_detections: int = COCO_MAX_DETECTIONS) -> None:
        """Mask scores are computed only `with_masks`. `max_detections` applies to each class in each image."""
        self._with_masks = with_masks
        self._accumulators: dict[tuple[str | None, ...], MetricAccumulator] = defaultdict(MetricAccumulator)
        self.detection = DetectionEvaluator(with_masks, max_detections)
        self.failure_count = 0
        self.worst_failures: list[SampleResult] = []
        """The most confident failures, at most one per image."""

    @classmethod
    def combine(cls, evaluators: Iterable["Evaluator"]) -> "Evaluator":
        combined = cls()
        for evaluator in evaluators:
            for group, accumulator in evaluator._accumulators.items():
                combined._accumulators[group].merge_from(accumulator)
            combined.detection.merge_from(evaluator.detection)
            combined._add_failures(evaluator.failure_count, evaluator.worst_failures)
        return combined

    def add_image(self, image: ImagePredictions) -> None:
        record, failures = image.record, []
        ious = compute_query_ious(image.queries, image.predictions)
        self.detection.add_image(image, ious)
        for index, (query, prediction) in enumerate(zip(image.queries, image.predictions, strict=True)):
            if index >= len(record.expressions) and not has_complete_targets(query):
                continue
            accumulator = self._accumulators[query.kind, _get_size_group(record, query), _get_length_group(query)]
            # Nearly every class query is a true negative, so those skip the general comparison.
            if not query.targets and prediction.top_score < prediction.threshold and not prediction.at_limit:
                accumulator.add_true_negative(self._with_masks)
                continue
            accumulator.add_sample(
                result := evaluate_sample(record, query, prediction, ious.get(index), self._with_masks)
            )
            if result.is_failure:
                failures.append(result)
        if failures:
            self._add_failures(len(failures), [max(failures, key=_get_top_score)])

    def compute_scores(self) -> Scores:
        total = MetricAccumulator()
        for accumulator in self._accumulators.values():
            total.merge_from(accumulator)
        return total.compute_scores() | self.detection.compute_scores() | {"by_kind": self.compute_scores_by("kind")}

    def compute_scores_by(self, grouping: str) -> dict[str, Scores]:
        """Return the scores for each value of one of `GROUPINGS`."""
        totals: dict[str, MetricAccumulator] = defaultdict(MetricAccumulator)
        for group, accumulator in self._accumulators.items():
            if (value := group[GROUPINGS.index(grouping)]) is not None:
                totals[value].merge_from(accumulator)
        return {value: totals[value].compute_scores() for value in sorted(totals)}

    def _add_failures(self, count: int, failures: list[SampleResult]) -> None:
        self.failure_count += count
        self.worst_failures = heapq.nlargest(_KEPT_FAILURE_COUNT, self.worst_failures + failures, key=_get_top_score)


def has_complete_targets(query: Expression) -> bool:
    """Return whether every match of a class query has its own box. Other class queries count only in AP."""
    return query.is_exhaustive and query.kind != CROWD


def describe_split(records: Sequence[ImageRecord], trained_on_count: int) -> Scores:
    """Return the provenance of a split's scores. `trained_on_count` more images were excluded as training images."""
    return {
        "photos": len(records),
        "trained_on": trained_on_count,
        "official": find_official_split(records),
        "data_digest": compute_label_digest(records),
        "protocol": PROTOCOL,
    }


def _get_top_score(result: SampleResult) -> float:
    return result.prediction.top_score


def _get_size_group(record: ImageRecord, query: Expression) -> str | None:
    if len(query.targets) != 1 or record.size is None:
        return None
    (x1, y1, x2, y2), (width, height) = query.targets[0].box, record.size
    fraction = (x2 - x1) * (y2 - y1) / (width * height)
    return "0 to 10% of the image" if fraction < 0.1 else "10 to 25%" if fraction < 0.25 else "25 to 100%"


def _get_length_group(query: Expression) -> str:
    count = query.text.count(" ") + 1
    return "1 or 2" if count <= 2 else "3 or 4" if count <= 4 else "5 to 8" if count <= 8 else "9 or more"
