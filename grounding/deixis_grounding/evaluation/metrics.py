"""The metrics of referring expressions, in percent. A metric without samples is None."""

from collections import defaultdict
from typing import Any

from deixis_grounding.evaluation.samples import MISSING, SampleResult

Scores = dict[str, Any]

_ACCURACY_IOUS = {"acc50": 0.5, "acc75": 0.75, "acc90": 0.9}
_TRUE_NEGATIVE_KEYS = ("samples", "exact", "negatives", "true negatives", "all masks", "all IoU")


class MetricAccumulator:
    """Keeps running sums, so that memory does not grow with the number of samples."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(int)

    def add_sample(self, result: SampleResult) -> None:
        sums, is_missing = self._sums, result.prediction is MISSING
        sums["samples"] += 1
        sums["missing"] += is_missing
        sums["at limit"] += result.prediction.at_limit
        sums["exact"] += result.all_boxes_match
        if result.expression.targets:
            sums["positives"] += 1
            sums["true positives"] += result.has_accepted
            sums["masked positives"] += result.all_masks is not None
        else:
            sums["negatives"] += 1
            sums["true negatives"] += result.all_boxes_match
            # gRefCOCO gives a correct empty prediction an IoU of 1.
            sums["all IoU"] += result.all_boxes_match and result.all_masks is not None
        if result.box_iou is not None:
            sums["one target"] += 1
            for key, min_iou in _ACCURACY_IOUS.items():
                sums[key] += result.box_iou >= min_iou
        if result.best_mask is not None:
            self._add_mask_overlap("best", *result.best_mask)
        if result.all_masks is not None:
            self._add_mask_overlap("all", *result.all_masks)

    def add_true_negative(self, with_masks: bool) -> None:
        """Add a query without targets or accepted detections, with the same effect as `add_sample`."""
        for key in _TRUE_NEGATIVE_KEYS if with_masks else _TRUE_NEGATIVE_KEYS[:-2]:
            self._sums[key] += 1

    def merge_from(self, other: "MetricAccumulator") -> None:
        for key, value in other._sums.items():
            self._sums[key] += value

    def compute_scores(self) -> Scores:
        sums = self._sums

        def to_percent(part: str, total: str) -> float | None:
            return 100 * sums[part] / sums[total] if sums[total] else None

        # Without any ground-truth mask, the no-target samples alone would produce a mask score.
        has_masks = sums["masked positives"] > 0
        pooled = "best" if sums["one target"] == sums["samples"] else "all"
        return {
            "n": sums["samples"],
            **{key: to_percent(key, "one target") for key in _ACCURACY_IOUS},
            "miou": to_percent("best IoU", "best masks"),
            "ciou": to_percent(f"{pooled} intersection", f"{pooled} union") if has_masks else None,
            "giou": to_percent("all IoU", "all masks") if has_masks else None,
            "n_acc": to_percent("true negatives", "negatives"),
            "t_acc": to_percent("true positives", "positives"),
            "pr_f1": to_percent("exact", "samples"),
            "n_one_target": sums["one target"],
            "n_no_target": sums["negatives"],
            "n_masks": sums["best masks"],
            "n_all_masks": sums["all masks"] if has_masks else 0,
            "n_missing": sums["missing"],
            "n_at_limit": sums["at limit"],
        }

    def _add_mask_overlap(self, prefix: str, intersection: int, union: int) -> None:
        self._sums[f"{prefix} masks"] += 1
        self._sums[f"{prefix} intersection"] += intersection
        self._sums[f"{prefix} union"] += union
        self._sums[f"{prefix} IoU"] += intersection / union if union else 0
