"""Class-agnostic box proposals from dense anchors."""

import torch
from torch import Tensor, nn

from deixis_core.nn.layers.linear import Linear
from deixis_grounding.box_ops import compute_pairwise_iou
from deixis_grounding.config import MASKED_LOGIT
from deixis_grounding.modeling.affinity_boxes import AffinityBoxPredictor
from deixis_grounding.modeling.geometry import (
    apply_box_deltas,
    find_duplicates,
    gather_rows,
    get_cell_size,
    to_corners,
)
from deixis_grounding.modeling.outputs import Anchors
from deixis_vlm.position_features import get_patch_centers

# The x and y offset from the patch's center and the side, in patches. A patch also has its affinity box as an anchor.
_FIXED_ANCHORS = ((0, 0, 2.2), (-0.25, -0.25, 0.7), (0.25, -0.25, 0.7), (-0.25, 0.25, 0.7), (0.25, 0.25, 0.7))
ANCHORS_PER_PATCH = 1 + len(_FIXED_ANCHORS)
_DELTA_SCALE = 0.3
# The bias gives an initial objectness of 3%.
_LOGIT_SCALE, _LOGIT_BIAS = 2, -3.5
_PRE_NMS_ANCHORS_PER_PROPOSAL = 5
_NMS_IOU = 0.55


class AnchorHead(nn.Module):
    """Predicts an objectness logit and a box for each anchor."""

    fixed_anchors: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.affinity_boxes = AffinityBoxPredictor(width)
        self.regressor = nn.Sequential(Linear(width, width), nn.GELU(), Linear(width, 5 * ANCHORS_PER_PATCH, std=0.01))
        self.register_buffer("fixed_anchors", torch.tensor(_FIXED_ANCHORS), persistent=False)

    def forward(self, patches_BYXC: Tensor, pretrained_BYXD: Tensor) -> Anchors:
        """Take the neck's output, and pretrained features that are similar within an object."""
        grid, device = patches_BYXC.shape[1:3], patches_BYXC.device
        centers_BN2, half_sizes_BN2 = self.affinity_boxes(patches_BYXC, pretrained_BYXD)
        cell_2 = get_cell_size(grid, device)
        fixed_centers_NA2 = get_patch_centers(grid, device)[:, None] + self.fixed_anchors[:, :2] * cell_2
        fixed_BNA4 = to_corners(fixed_centers_NA2, self.fixed_anchors[:, 2:] * cell_2).expand(
            len(centers_BN2), -1, -1, -1
        )
        priors_BA4 = torch.cat([to_corners(centers_BN2, 2 * half_sizes_BN2)[:, :, None], fixed_BNA4], 2).flatten(1, 2)
        outputs_BA5 = self.regressor(patches_BYXC).float().unflatten(3, (ANCHORS_PER_PATCH, 5)).flatten(1, 3)
        boxes_BA4 = apply_box_deltas(priors_BA4, outputs_BA5[..., 1:], _DELTA_SCALE)
        return Anchors(priors_BA4, boxes_BA4, _LOGIT_SCALE * outputs_BA5[..., 0] + _LOGIT_BIAS)


@torch.no_grad()
def select_proposals(anchors: Anchors, count: int) -> Tensor:
    """Return the indices (B, K) of the `count` highest-scoring anchors after NMS."""
    pre_nms_count = min(_PRE_NMS_ANCHORS_PER_PROPOSAL * count, anchors.logits_BA.shape[1])
    logits_BM, index_BM = anchors.logits_BA.topk(pre_nms_count, dim=1)
    boxes_BM4 = gather_rows(anchors.boxes_BA4, index_BM)
    is_duplicate_BM = find_duplicates(logits_BM, compute_pairwise_iou(boxes_BM4, boxes_BM4) > _NMS_IOU)
    return index_BM.gather(1, (logits_BM + MASKED_LOGIT * is_duplicate_BM).topk(min(count, pre_nms_count), 1).indices)
