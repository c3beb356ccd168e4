"""Assigns target boxes to anchors and candidates. Matching is by IoU and has static shapes, unlike Hungarian."""

from typing import NamedTuple

import torch
from torch import Tensor

from deixis_grounding.box_ops import compute_area, compute_intersection, compute_iou, compute_pairwise_iou
from deixis_grounding.config import MASKED_LOGIT
from deixis_grounding.losses.targets import PADDING, ObjectTargets, QueryTargets
from deixis_grounding.modeling.geometry import to_center_and_size
from deixis_grounding.modeling.outputs import Anchors

ANCHORS_PER_OBJECT = 5
UNVERIFIED_NEGATIVE_WEIGHT = 0.3
"""The loss weight of a negative where the labels are not exhaustive."""
_PRIOR_IOU_WEIGHT = 0.5
# A tiny object has no accurate box at first, but must still be proposed.
_MIN_ANCHOR_LABEL = 0.3
_REGION_IOU_RANGE, _VOTING_IOU_RANGE = (0.35, 0.85), (0.2, 0.65)
# A region is the host of a target if it contains this fraction of it, and fits another ground-truth object better.
_HOST_CONTAINMENT, _HOST_MIN_IOU, _HOST_IOU_MARGIN = 0.8, 0.6, 0.15
_RANK_PENALTY = 0.01


class Matches(NamedTuple):
    """The candidate matched to each query target, and the quality of that match from 0 to 1, which is 0 for padding."""

    candidate_BM: Tensor
    quality_BM: Tensor


class AnchorAssignment(NamedTuple):
    """The S anchors of each object with their loss weights, and the objectness label of every anchor."""

    anchor_BMS: Tensor
    weights_BMS: Tensor
    labels_BA: Tensor


class Assignment(NamedTuple):
    """The soft label and loss weight of each pair of a query and a region.

    Attributes:
        labels_BQK: From 0 to 1, by the IoU with the query's best-fitting target.
        weights_BQK: 0 for a padding query, and below 1 for an unverified negative.
        target_labels_BMK: The same labels for each single target.
        target_counts_BQ: The number of targets of each query.
    """

    labels_BQK: Tensor
    weights_BQK: Tensor
    target_labels_BMK: Tensor
    target_counts_BQ: Tensor


def compute_soft_labels(iou: Tensor, iou_range: tuple[float, float]) -> Tensor:
    """Map the IoUs in `iou_range` linearly to [0, 1]."""
    return ((iou - iou_range[0]) / (iou_range[1] - iou_range[0])).clamp(0, 1)


def scatter_max(index_BI: Tensor, values_BI: Tensor, size: int, initial: float = 0) -> Tensor:
    """Return the maximum of `values_BI` at each index below `size`, with any further dimensions of `values_BI`."""
    index = index_BI.view(*index_BI.shape, *[1] * (values_BI.dim() - 2)).expand_as(values_BI)
    return values_BI.new_full((len(index), size, *index.shape[2:]), initial).scatter_reduce(1, index, values_BI, "amax")


@torch.no_grad()
def assign_anchors(anchors: Anchors, objects: ObjectTargets) -> AnchorAssignment:
    """Give each object the anchors that fit it best, by the IoU of their boxes and priors and by center distance."""
    anchor_count, boxes_BM14 = anchors.logits_BA.shape[1], objects.boxes_BM4[:, :, None]
    (prior_centers, prior_sizes), (centers, sizes) = map(to_center_and_size, (anchors.priors_BA4[:, None], boxes_BM14))
    distance_BMA = sum(
        (prior_centers[..., axis] - centers[..., axis]).abs() / (sizes[..., axis] + prior_sizes[..., axis])
        for axis in (0, 1)
    )
    iou_BMA = compute_iou(anchors.boxes_BA4[:, None], boxes_BM14)
    fit_BMA = iou_BMA + _PRIOR_IOU_WEIGHT * compute_iou(anchors.priors_BA4[:, None], boxes_BM14) - distance_BMA
    fit_BMS, anchor_BMS = fit_BMA.topk(min(ANCHORS_PER_OBJECT, anchor_count), dim=2, sorted=False)
    fit_BMS, anchor_BI = fit_BMS.masked_fill(objects.weights_BM[..., None] == 0, MASKED_LOGIT), anchor_BMS.flatten(1)
    # An anchor that several objects select goes to the one that it fits best.
    best_fit_BMS = scatter_max(anchor_BI, fit_BMS.flatten(1), anchor_count, MASKED_LOGIT).gather(1, anchor_BI)
    weights_BMS = (fit_BMS >= best_fit_BMS.view_as(fit_BMS)) * objects.weights_BM[..., None]
    labels_BMS = (_MIN_ANCHOR_LABEL + (1 - _MIN_ANCHOR_LABEL) * iou_BMA.gather(2, anchor_BMS)) * weights_BMS
    return AnchorAssignment(anchor_BMS, weights_BMS, scatter_max(anchor_BI, labels_BMS.flatten(1), anchor_count))


@torch.no_grad()
def assign_targets(boxes_BK4: Tensor, targets: QueryTargets, objects: ObjectTargets) -> Assignment:
    """Label every region by its IoU with the query's targets (one-to-many).

    A labelled object that contains a target, such as the wearer of a shirt, is a hard negative for it. If the query is
    not exhaustive, a region on another labelled object is a negative with that object's weight. Other regions have a
    low weight, or none if the query has no target.
    """
    is_target_BM1, query_BM = (targets.query_BM != PADDING)[..., None], targets.query_BM.clamp(min=0)
    iou_BMK = compute_pairwise_iou(targets.boxes_BM4, boxes_BK4)
    object_iou_BMK, object_weights_BM1 = (
        compute_pairwise_iou(objects.boxes_BM4, boxes_BK4),
        objects.weights_BM[..., None],
    )
    object_iou_B1K = (object_iou_BMK * (object_weights_BM1 == 1)).amax(1, keepdim=True)
    intersection_BMK = compute_intersection(targets.boxes_BM4[:, :, None], boxes_BK4[:, None])
    contains_BMK = intersection_BMK > _HOST_CONTAINMENT * compute_area(targets.boxes_BM4)[..., None]
    is_host_BMK = contains_BMK & (object_iou_B1K > (iou_BMK + _HOST_IOU_MARGIN).clamp(min=_HOST_MIN_IOU))
    target_labels_BMK = compute_soft_labels(iou_BMK, _REGION_IOU_RANGE) * (is_target_BM1 & ~is_host_BMK)

    query_count = targets.is_valid_BQ.shape[1]
    labels_BQK = scatter_max(query_BM, target_labels_BMK, query_count)
    is_host_BQK = scatter_max(query_BM, (is_host_BMK & is_target_BM1).float(), query_count) > 0
    is_verified_BQK = targets.is_exhaustive_BQ[..., None] | (labels_BQK > 0) | is_host_BQK
    counts_BQ = targets.get_membership().sum(2)
    on_object_B1K = (object_weights_BM1 * (object_iou_BMK > _HOST_MIN_IOU)).amax(1, keepdim=True)
    unverified_BQK = on_object_B1K.maximum(UNVERIFIED_NEGATIVE_WEIGHT * (counts_BQ[..., None] > 0))
    weights_BQK = torch.where(is_verified_BQK, 1, unverified_BQK) * targets.is_valid_BQ[..., None]
    return Assignment(labels_BQK, weights_BQK, target_labels_BMK, counts_BQ)


@torch.no_grad()
def assign_one_to_one(assignment: Assignment, query_BM: Tensor, index_BQS: Tensor, is_valid_BQS: Tensor) -> Tensor:
    """Return labels (B, Q, S) for the reranked regions `index_BQS`, in which each target keeps only its best region."""
    query_BM1 = query_BM.clamp(min=0)[..., None]
    labels_BMS = assignment.target_labels_BMK.gather(2, index_BQS.take_along_dim(query_BM1, dim=1))
    label_BM, best_BM = (labels_BMS * is_valid_BQS.take_along_dim(query_BM1, dim=1)).max(2)
    query_count, count = index_BQS.shape[1:]
    return scatter_max(query_BM1[..., 0] * count + best_BM, label_BM, query_count * count).view_as(index_BQS)


@torch.no_grad()
def match_candidates(boxes_BQK4: Tensor, targets: QueryTargets) -> Matches:
    """Match each target to one of its query's candidates, for the voting head."""
    boxes_BMK4 = boxes_BQK4.take_along_dim(targets.query_BM.clamp(min=0)[..., None, None], dim=1)
    iou_BMK = compute_iou(boxes_BMK4, targets.boxes_BM4[:, :, None])
    # Of candidates that fit about equally well the earlier wins, which keeps the match stable between steps.
    rank_K = torch.arange(iou_BMK.shape[2], device=iou_BMK.device)
    candidate_BM = (iou_BMK.clamp(max=_VOTING_IOU_RANGE[1]) - _RANK_PENALTY * rank_K).argmax(2)
    quality_BM = compute_soft_labels(iou_BMK.gather(2, candidate_BM[..., None])[..., 0], _VOTING_IOU_RANGE)
    return Matches(candidate_BM, quality_BM * (targets.query_BM != PADDING))
