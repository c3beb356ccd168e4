"""The voting head's losses. Each gives one value per query, of shape (B, Q)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_grounding.losses.instance import compute_box_loss
from deixis_grounding.losses.matcher import Matches, match_candidates, scatter_max
from deixis_grounding.losses.targets import QueryTargets
from deixis_grounding.modeling.geometry import gather_rows, get_cell_size, to_center_and_size
from deixis_grounding.modeling.outputs import Candidates, PatchVotes
from deixis_vlm.position_features import get_patch_centers

_PATCHES_PER_BOX = 16
# The standard deviation of a target's Gaussian is this fraction of its side, and at least this many patches.
_GAUSSIAN_FRACTION, _MIN_GAUSSIAN_PATCHES = 0.2, 0.4
_MIN_FOCAL_NORMALIZER = 4


def compute_voting_losses(
    candidates: Candidates, targets: QueryTargets, grid: tuple[int, ...]
) -> tuple[dict[str, Tensor], Matches]:
    """Return the losses of the patch logits ("point"), all boxes ("box") and the candidate logits ("score")."""
    votes: PatchVotes = candidates.auxiliary
    membership_BQM, query_BM = targets.get_membership().float(), targets.query_BM.clamp(min=0)
    counts_BQ = membership_BQM.sum(2)
    heat_BMN, matches = render_gaussians(targets.boxes_BM4, grid), match_candidates(votes.proposals_BQK4, targets)

    weights_BMS, patch_BMS = heat_BMN.topk(min(_PATCHES_PER_BOX, heat_BMN.shape[2]), dim=2)
    patch_boxes_BMS4 = gather_rows(
        votes.patch_boxes_BQN4.flatten(1, 2), query_BM[..., None] * heat_BMN.shape[2] + patch_BMS
    )
    patch_BM = (compute_box_loss(patch_boxes_BMS4, targets.boxes_BM4[:, :, None]) * weights_BMS).sum(
        2
    ) / weights_BMS.sum(2)
    matched_BM = query_BM * candidates.logits_BQK.shape[2] + matches.candidate_BM
    refined_BM = compute_box_loss(gather_rows(candidates.boxes_BQK4.flatten(1, 2), matched_BM), targets.boxes_BM4)
    box_BQ = (membership_BQM * (patch_BM + refined_BM * matches.quality_BM)[:, None]).sum(2) / counts_BQ.clamp(min=1)

    logits_BQK = candidates.logits_BQK
    labels_BQK = scatter_max(matched_BM, matches.quality_BM, logits_BQK[0].numel()).view_as(logits_BQK)
    score_BQ = F.binary_cross_entropy_with_logits(logits_BQK, labels_BQK, reduction="none").sum(2)
    softmax_BQ = -(labels_BQK * logits_BQK.log_softmax(2)).sum(2) * (counts_BQ == 1)
    terms = {
        "point": _compute_patch_loss(votes.patch_logits_BQN, heat_BMN, membership_BQM),
        "box": box_BQ,
        "score": score_BQ * counts_BQ.clamp(min=1).rsqrt() + softmax_BQ,
    }
    return {name: values * targets.is_valid_BQ for name, values in terms.items()}, matches


def render_gaussians(boxes_BM4: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Return a Gaussian over the patches for each box, scaled to 1 at the nearest patch, of shape (B, M, N)."""
    centers_BM2, sizes_BM2 = to_center_and_size(boxes_BM4)
    std_BM2 = (_GAUSSIAN_FRACTION * sizes_BM2).maximum(_MIN_GAUSSIAN_PATCHES * get_cell_size(grid, boxes_BM4.device))
    offsets_BMN2 = (get_patch_centers(grid, boxes_BM4.device) - centers_BM2[:, :, None]) / std_BM2[:, :, None]
    log_heat_BMN = -0.5 * offsets_BMN2.square().sum(3)
    return (log_heat_BMN - log_heat_BMN.amax(2, keepdim=True)).exp()


def _compute_patch_loss(logits_BQN: Tensor, heat_BMN: Tensor, membership_BQM: Tensor) -> Tensor:
    """The KL divergence from the targets' distribution over the patches, plus a quality focal loss on each patch."""
    with torch.autocast(logits_BQN.device.type, enabled=False):
        distribution_BQN = F.normalize(membership_BQM, p=1, dim=2) @ F.normalize(heat_BMN, p=1, dim=2)
        heat_BQN = (membership_BQM @ heat_BMN).clamp(max=1)
    divergence_BQ = F.kl_div(logits_BQN.log_softmax(2), distribution_BQN, reduction="none").sum(2)
    cross_entropy_BQN = F.binary_cross_entropy_with_logits(logits_BQN, heat_BQN, reduction="none")
    focal_BQ = (cross_entropy_BQN * (logits_BQN.sigmoid() - heat_BQN).square()).sum(2)
    return divergence_BQ + focal_BQ / heat_BQN.sum(2).clamp(min=_MIN_FOCAL_NORMALIZER)
