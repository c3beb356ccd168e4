"""The region head's losses. Each gives one value per image (B,) or per query (B, Q)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_grounding.box_ops import compute_pairwise_iou
from deixis_grounding.config import MASKED_LOGIT
from deixis_grounding.losses.instance import compute_box_loss
from deixis_grounding.losses.matcher import (
    ANCHORS_PER_OBJECT,
    UNVERIFIED_NEGATIVE_WEIGHT,
    Assignment,
    Matches,
    assign_anchors,
    assign_one_to_one,
    assign_targets,
)
from deixis_grounding.losses.targets import PADDING, ObjectTargets, Targets
from deixis_grounding.modeling.geometry import gather_rows
from deixis_grounding.modeling.outputs import Anchors, Candidates, ClassScores, Regions

_OBJECTNESS_WEIGHT = 2
_MIN_REFINEMENT_IOU = 0.3
_RESIDUAL_PENALTY = 0.05
# One-to-many labels have several positives per object, so their loss is scaled down.
_CLASS_LOSS_SCALE, _FIRST_STAGE_LOSS_SCALE = 0.25, 0.5


def compute_proposal_loss(anchors: Anchors, objects: ObjectTargets) -> Tensor:
    """Return the box loss of the assigned anchors plus the varifocal loss of all objectness logits, per image."""
    anchor_BMS, weights_BMS, labels_BA = assign_anchors(anchors, objects)
    box_BMS = compute_box_loss(gather_rows(anchors.boxes_BA4, anchor_BMS), objects.boxes_BM4[:, :, None])
    negative_weight_B1 = torch.where(objects.is_exhaustive_B, 1, UNVERIFIED_NEGATIVE_WEIGHT)[:, None]
    focal_BA = torch.where(labels_BA > 0, labels_BA, negative_weight_B1 * anchors.logits_BA.detach().sigmoid().square())
    objectness_B = _compute_cross_entropy(anchors.logits_BA, labels_BA, focal_BA) / ANCHORS_PER_OBJECT
    box_B = (box_BMS * weights_BMS).mean(2).sum(1)
    return (box_B + _OBJECTNESS_WEIGHT * objectness_B) / _compute_normalizer(objects.weights_BM.sum(1))


def compute_refinement_loss(regions: Regions, objects: ObjectTargets) -> Tensor:
    """Return each refiner's box loss against the nearest object, plus the loss of the IoU prediction, per image."""

    def find_nearest(boxes_BK4: Tensor) -> tuple[Tensor, Tensor]:
        return (compute_pairwise_iou(boxes_BK4, objects.boxes_BM4) * (objects.weights_BM > 0)[:, None]).max(2)

    box_B = torch.zeros_like(regions.quality_BK[:, 0])
    for before_BK4, after_BK4 in regions.refinements:
        iou_BK, object_BK = find_nearest(before_BK4)
        is_near_BK = iou_BK > _MIN_REFINEMENT_IOU
        # Each object has the same total weight, however many proposals lie on it.
        counts_BM = torch.zeros_like(objects.weights_BM).scatter_add(1, object_BK, is_near_BK.float())
        weights_BK = is_near_BK * (objects.weights_BM / counts_BM.clamp(min=1)).gather(1, object_BK)
        box_B = box_B + (compute_box_loss(after_BK4, gather_rows(objects.boxes_BM4, object_BK)) * weights_BK).sum(1)
    iou_BK, _ = find_nearest(regions.boxes_BK4)
    is_verified_BK = objects.is_exhaustive_B[:, None] | (iou_BK > _MIN_REFINEMENT_IOU)
    quality_B = _compute_cross_entropy(
        regions.quality_BK, iou_BK, torch.where(is_verified_BK, 1, UNVERIFIED_NEGATIVE_WEIGHT)
    )
    return box_B / _compute_normalizer(objects.weights_BM.sum(1)) + quality_B / iou_BK.shape[1]


def compute_classification_loss(scores: ClassScores, residual_BVK: Tensor, assignment: Assignment) -> Tensor:
    """Return the loss of every class name against every region, per image.

    The prior has its own term and the residual on background words is penalized, so that unseen words score alike.
    """
    labels_BQK, weights_BQK, _, counts_BQ = assignment
    loss_BQ = _compute_cross_entropy(scores.prior_logits_BQK, labels_BQK, weights_BQK)
    loss_BQ = (loss_BQ + _compute_cross_entropy(scores.logits_BQK, labels_BQK, weights_BQK)) * _scale_by_count(
        counts_BQ
    )
    class_B = _CLASS_LOSS_SCALE * loss_BQ.sum(1) / _compute_normalizer((counts_BQ > 0).sum(1))
    return class_B + _RESIDUAL_PENALTY * residual_BVK.square().mean((1, 2))


def compute_exemplar_loss(logits_BXK: Tensor, assignment: Assignment, class_BX: Tensor) -> Tensor:
    """Return the loss of the example prompts against the labels of their classes, per image."""
    index_BX = class_BX.clamp(min=0)
    labels_BXK, weights_BXK = (
        gather_rows(assignment.labels_BQK, index_BX),
        gather_rows(assignment.weights_BQK, index_BX),
    )
    scale_BX = _scale_by_count(assignment.target_counts_BQ.gather(1, index_BX)) * (class_BX != PADDING)
    return _CLASS_LOSS_SCALE * (_compute_cross_entropy(logits_BXK, labels_BXK, weights_BXK) * scale_BX).mean(1)


def compute_query_losses(
    regions: Regions, candidates: Candidates, targets: Targets
) -> tuple[dict[str, Tensor], Matches]:
    """Return the first stage's loss ("point") and the reranker's ("score") per query, and each target's region."""
    assignment = assign_targets(regions.boxes_BK4, targets.queries, targets.objects)
    first_BQK, _, index_BQS = candidates.auxiliary
    scale_BQ = _scale_by_count(assignment.target_counts_BQ)
    first_BQ = _compute_cross_entropy(first_BQK, assignment.labels_BQK, assignment.weights_BQK) * scale_BQ
    first_BQ = _FIRST_STAGE_LOSS_SCALE * first_BQ + _compute_ranking_loss(first_BQK, assignment.labels_BQK)

    logits_BQS = candidates.logits_BQK.gather(2, index_BQS)
    labels_BQS = assign_one_to_one(assignment, targets.queries.query_BM, index_BQS, logits_BQS > MASKED_LOGIT / 2)
    reranked_BQ = _compute_cross_entropy(logits_BQS, labels_BQS, assignment.weights_BQK.gather(2, index_BQS)) * scale_BQ
    reranked_BQ = reranked_BQ + _compute_ranking_loss(logits_BQS, labels_BQS)
    quality_BM, candidate_BM = assignment.target_labels_BMK.max(2)
    return {"point": first_BQ, "score": reranked_BQ}, Matches(candidate_BM, quality_BM)


def _compute_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    return (F.binary_cross_entropy_with_logits(logits, labels, reduction="none") * weights).sum(-1)


def _compute_ranking_loss(logits_BQK: Tensor, labels_BQK: Tensor) -> Tensor:
    """A softmax loss that puts a target first, and prefers its tightest box. It is 0 for a query without a target."""
    best_BQ = labels_BQK.amax(2)
    credit_BQK = (labels_BQK / best_BQ[..., None].clamp(min=1e-6)).square()
    return -best_BQ.sqrt() * (logits_BQK.log_softmax(2) + credit_BQK.log().clamp(min=MASKED_LOGIT)).logsumexp(2)


def _scale_by_count(counts: Tensor) -> Tensor:
    return counts.clamp(min=1).rsqrt()


def _compute_normalizer(counts_B: Tensor) -> Tensor:
    """A crowded image weighs more than a sparse one, but only by the square root of its object count."""
    return 2 * counts_B.clamp(min=1).sqrt()
