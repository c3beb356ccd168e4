"""Fits the score threshold that a model stores as its default.

Shapes: T candidate thresholds.
"""

from collections.abc import Sequence

import numpy as np

from deixis_grounding.data.queries import ABSENT_RELATED
from deixis_grounding.data.records import Expression
from deixis_grounding.evaluation.average_precision import TRUE_POSITIVE, match_detections
from deixis_grounding.evaluation.samples import QueryPrediction, compute_query_ious

Samples = Sequence[tuple[Expression, QueryPrediction]]

THRESHOLDS = np.arange(5, 91) / 100
_MIN_POSITIVES, _MIN_NEGATIVES = 10, 5
# True-negative rates slightly above 95% and 85%, so that those should hold on new images.
_MIN_ABSENT_RATE, _MIN_RELATED_RATE = 0.96, 0.87
# The rates nearly always take priority over F1, but a weak model must not reach them by predicting nothing.
_SHORTFALL_WEIGHT = 3


def fit_threshold(expressions: Samples, classes: Samples) -> float | None:
    """Return the threshold for samples of expressions and of class names, or None if there are too few.

    With absent classes, it maximizes F1 on the positives subject to the true-negative rates. Otherwise it equalizes
    the true-positive and true-negative rates, because their sum is too flat to have a stable maximum.
    """
    (described, no_target), (present, absent) = _split_by_targets(expressions), _split_by_targets(classes)
    positives, negatives = [*described, *present], [*no_target, *absent]
    if len(positives) < _MIN_POSITIVES or len(negatives) < _MIN_NEGATIVES:
        return None
    f1_T = np.mean([_compute_mean_f1(group) for group in (present, described) if group], axis=0)
    if len(absent) >= _MIN_NEGATIVES:
        related = [sample for sample in absent if sample[0].kind == ABSENT_RELATED]
        shortfall_T = (_MIN_ABSENT_RATE - _compute_empty_rate(absent)).clip(0)
        if len(related) >= _MIN_NEGATIVES:
            shortfall_T += (_MIN_RELATED_RATE - _compute_empty_rate(related)).clip(0)
        objective_T = f1_T - _SHORTFALL_WEIGHT * shortfall_T
    else:
        objective_T = np.minimum(1 - _compute_empty_rate(positives), _compute_empty_rate(negatives))
    # The last key is the primary one, and the others break ties.
    order = np.lexsort((-np.abs(THRESHOLDS - 0.5), _compute_empty_rate(negatives), f1_T, objective_T))
    return float(THRESHOLDS[order[-1]])


def _split_by_targets(samples: Samples) -> tuple[Samples, Samples]:
    return [each for each in samples if each[0].targets], [each for each in samples if not each[0].targets]


def _compute_empty_rate(samples: Samples) -> np.ndarray:
    """Return the fraction of `samples` without an accepted detection at each threshold."""
    return np.searchsorted(np.sort([prediction.top_score for _, prediction in samples]), THRESHOLDS) / len(samples)


def _compute_mean_f1(samples: Samples) -> np.ndarray:
    total_T = np.zeros(len(THRESHOLDS))
    for (query, prediction), ious in zip(samples, compute_query_ious(*zip(*samples)).values()):
        flags, _ = match_detections(ious, [False] * len(query.targets))
        true_positives = np.cumsum([0, *(flag & TRUE_POSITIVE for flag in flags)])
        accepted_T = (np.array([each.score for each in prediction.detections]) >= THRESHOLDS[:, None]).sum(axis=1)
        total_T += 2 * true_positives[accepted_T] / (accepted_T + len(query.targets))
    return total_T / len(samples)
