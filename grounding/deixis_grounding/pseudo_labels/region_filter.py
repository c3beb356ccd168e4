"""Decides which detections become regions, and which nouns are absent. It is batched and never waits for the device.

Shapes: B images, K detections, M labeled boxes, V nouns.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from deixis_core.device import move_to_device
from deixis_grounding.box_ops import compute_area, compute_intersection, compute_pairwise_iou
from deixis_grounding.expressions import nouns
from deixis_grounding.expressions.scene import MIN_HOST_COVERAGE
from deixis_grounding.expressions.vocabulary import load_list
from deixis_grounding.pseudo_labels.detector import Detections

NOUN_INDICES = {noun: index for index, noun in enumerate(nouns.NOUNS)}
UNNAMED = len(NOUN_INDICES)
"""The index of a region without a name, of a class outside the vocabulary, and of padding."""

# docs/expressions.md gives the precision at these thresholds.
_MIN_SCORES = {"object": 0.45, "clothing": 0.3, "stuff": 0.18, "part": 1.0}
_MIN_SCORES_IN_HOST = {"object": 0.12, "clothing": 0.15, "stuff": 0.18, "part": 0.1}
_MIN_COMMON_SCORE, _MIN_UNNAMED_SCORE = 0.25, 0.2
_MIN_UNRELIABLE_SCORE = 0.3
_MAX_ABSENT_SCORE = 0.015
_MAX_NAMED, _MAX_UNNAMED = 32, 8
# As fractions of the image.
_MIN_SIDE, _MIN_STUFF_AREA, _MAX_OBJECT_AREA = 0.02, 0.04, 0.9
_MAX_IOU, _MAX_HOST_IOU = 0.6, 0.8
_MAX_NESTED_COVERAGE = 0.7


class FilteredRegions(NamedTuple):
    is_kept_BK: Tensor
    nouns_BK: Tensor
    is_absent_BV: Tensor
    is_confusable_BV: Tensor
    """Whether a noun resembles one that is present."""


class RegionFilter:
    def __init__(self, device: torch.device) -> None:
        types = [*nouns.NOUN_TYPES.values(), "part"]
        self._min_scores_V, self._min_scores_in_host_V = (
            move_to_device([table[each] for each in types], device) for table in (_MIN_SCORES, _MIN_SCORES_IN_HOST)
        )
        common, unreliable = (
            [NOUN_INDICES[noun] for noun in load_list("nouns", key)] for key in ("common", "unreliable")
        )
        self._min_scores_V[common] = _MIN_COMMON_SCORE
        self._min_scores_in_host_V[unreliable] = _MIN_UNRELIABLE_SCORE
        self._is_stuff_V, self._is_object_V = (
            move_to_device([each == name for each in types], device) for name in ("stuff", "object")
        )
        self._is_host_VV = _build_matrix(lambda noun: nouns.HOSTS.get(noun, ()), device)
        self._is_confusable_VV = _build_matrix(lambda noun: nouns.CONFUSABLE_NOUNS.get(noun, ()), device)
        # Two nouns overlap in meaning if one is the other's hypernym, or if they share one.
        self._is_related_VV = _build_matrix(nouns.list_related_nouns, device)

    def __call__(
        self, detections: Detections, labeled_BM4: Tensor, labeled_nouns_BM: Tensor, is_listed_BV: Tensor
    ) -> FilteredRegions:
        """Filter `detections` against the boxes that the images already have.

        Args:
            labeled_BM4: The labeled objects and regions, padded with empty boxes.
            labeled_nouns_BM: Their indices in `NOUN_INDICES`, or `UNNAMED`.
            is_listed_BV: The dataset's own classes, which are never a region's name or an absent noun.
        """
        boxes_BK4, scores_BK, nouns_BK, max_scores_BV = detections
        pairs = (nouns_BK[:, :, None], labeled_nouns_BM[:, None])
        coverage_BKM, is_nested_BKM = _compute_nesting(boxes_BK4, labeled_BM4)
        is_host_BKM = self._is_host_VV[pairs] & (coverage_BKM > MIN_HOST_COVERAGE)
        has_host_BK = is_host_BKM.any(2)
        is_labeled_BKM = compute_pairwise_iou(boxes_BK4, labeled_BM4) > torch.where(
            is_host_BKM, _MAX_HOST_IOU, _MAX_IOU
        )
        is_labeled_BKM |= is_nested_BKM & self._is_related_VV[pairs]
        has_valid_size_BK = (boxes_BK4[..., 2:] - boxes_BK4[..., :2]).amin(2) > _MIN_SIDE
        # The detector calls a whole image a "photograph".
        areas_BK = compute_area(boxes_BK4)
        has_valid_size_BK &= torch.where(
            self._is_stuff_V[nouns_BK], areas_BK > _MIN_STUFF_AREA, areas_BK < _MAX_OBJECT_AREA
        )
        # A "goat" inside a sheep is a piece of that sheep.
        is_confused_BK = (self._is_confusable_VV[pairs] & (coverage_BKM > MIN_HOST_COVERAGE)).any(2) & ~has_host_BK
        is_new_BK = has_valid_size_BK & ~is_labeled_BKM.any(2) & ~is_confused_BK

        min_scores_BK = torch.where(has_host_BK, self._min_scores_in_host_V[nouns_BK], self._min_scores_V[nouns_BK])
        is_named_BK = is_new_BK & (scores_BK > min_scores_BK) & ~is_listed_BV.gather(1, nouns_BK)
        is_unnamed_BK = is_new_BK & ~is_named_BK & (scores_BK > _MIN_UNNAMED_SCORE) & self._is_object_V[nouns_BK]
        is_duplicate_BKK = self._find_duplicates(boxes_BK4, nouns_BK)
        is_named_BK = _suppress_duplicates(is_named_BK, is_duplicate_BKK, _MAX_NAMED)
        is_unnamed_BK &= ~(is_duplicate_BKK & is_named_BK[:, None]).any(2)
        is_unnamed_BK = _suppress_duplicates(is_unnamed_BK, is_duplicate_BKK, _MAX_UNNAMED)

        names_BK = nouns_BK.masked_fill(~is_named_BK, UNNAMED)
        present_BV = scores_BK.new_zeros(len(scores_BK), UNNAMED + 1)
        present_BV.scatter_(1, torch.cat([names_BK, labeled_nouns_BM], dim=1), 1)
        possible_BV = present_BV[:, :UNNAMED] + (max_scores_BV > _MAX_ABSENT_SCORE)
        is_absent_BV = (possible_BV @ self._is_related_VV[:UNNAMED, :UNNAMED].float() == 0) & ~is_listed_BV
        is_confusable_BV = present_BV @ self._is_confusable_VV[:, :UNNAMED].float() > 0
        return FilteredRegions(is_named_BK | is_unnamed_BK, names_BK, is_absent_BV, is_confusable_BV)

    def _find_duplicates(self, boxes_BK4: Tensor, nouns_BK: Tensor) -> Tensor:
        """One pane of a window is not a second window, and stuff gets one box, as the detector's others are pieces."""
        is_same_instance_BKK = _compute_nesting(boxes_BK4, boxes_BK4)[1] | self._is_stuff_V[nouns_BK][:, None]
        is_related_BKK = self._is_related_VV[nouns_BK[:, :, None], nouns_BK[:, None]]
        return (compute_pairwise_iou(boxes_BK4, boxes_BK4) > _MAX_IOU) | (is_same_instance_BKK & is_related_BKK)


def _build_matrix(list_columns: Callable[[str], Iterable[str]], device: torch.device) -> Tensor:
    """Return a boolean matrix over the nouns and `UNNAMED`, true in the columns that each row's noun lists."""
    matrix = torch.zeros(UNNAMED + 1, UNNAMED + 1, dtype=torch.bool)
    for noun, row in NOUN_INDICES.items():
        matrix[row, [NOUN_INDICES[column] for column in list_columns(noun)]] = True
    return move_to_device(matrix, device)


def _compute_nesting(boxes_BK4: Tensor, others_BM4: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fraction of each box inside each other box, and whether either of the two lies in the other."""
    intersection_BKM = compute_intersection(boxes_BK4[:, :, None], others_BM4[:, None])
    areas_BK1, areas_B1M = compute_area(boxes_BK4)[:, :, None], compute_area(others_BM4)[:, None]
    is_nested_BKM = intersection_BKM > _MAX_NESTED_COVERAGE * areas_BK1.minimum(areas_B1M)
    return intersection_BKM / areas_BK1.clamp(min=1e-12), is_nested_BKM


def _suppress_duplicates(is_candidate_BK: Tensor, is_duplicate_BKK: Tensor, limit: int) -> Tensor:
    """Keep the first `limit` candidates that duplicate no earlier one. Unlike greedy NMS, this needs no loop."""
    is_kept_BK = is_candidate_BK & ~(is_duplicate_BKK.tril(-1) & is_candidate_BK[:, None]).any(2)
    return is_kept_BK & (is_kept_BK.cumsum(1) <= limit)
