"""The box and mask losses that both heads use."""

import torch.nn.functional as F
from torch import Tensor

from deixis_grounding.box_ops import compute_generalized_iou
from deixis_vlm.position_features import get_cell_centers


def compute_box_loss(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return the L1 loss plus the generalized IoU loss of each box."""
    return (boxes - target_boxes).abs().sum(-1) + 1 - compute_generalized_iou(boxes, target_boxes)


def compute_mask_loss(logits_BSYX: Tensor, targets_BSYX: Tensor, boxes_BS4: Tensor) -> Tensor:
    """Return the cross-entropy plus Dice loss of each mask, of shape (B, S).

    A predicted mask is cropped to its box, so only the box and a margin of one cell count.
    """
    x1, y1, x2, y2 = boxes_BS4[..., None].unbind(2)
    rows, columns = logits_BSYX.shape[2:]
    ys, xs = get_cell_centers(rows, boxes_BS4.device), get_cell_centers(columns, boxes_BS4.device)
    in_rows = (ys > y1 - 1 / rows) & (ys < y2 + 1 / rows)
    in_columns = (xs > x1 - 1 / columns) & (xs < x2 + 1 / columns)
    inside = (in_rows[..., None] & in_columns[..., None, :]).flatten(2).float()
    logits, targets = logits_BSYX.flatten(2), targets_BSYX.flatten(2) * inside
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, weight=inside, reduction="none")
    probabilities = logits.sigmoid() * inside
    dice = 1 - (2 * (probabilities * targets).sum(2) + 1) / (probabilities.sum(2) + targets.sum(2) + 1)
    return cross_entropy.sum(2) / inside.sum(2).clamp(min=1) + dice
