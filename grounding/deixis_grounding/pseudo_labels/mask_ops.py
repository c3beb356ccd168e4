"""Batched operations on boxes and low-resolution masks. Boxes are fractions of the image, which a mask spans.

Shapes: K masks or boxes, s mask side, S image side, W image width.
"""

import numpy as np
import torch
import torch.nn.functional as F
from pycocotools import mask as coco
from torch import Tensor

from deixis_core.data.images import Size

_BACKGROUND_LOGIT = -8.0


def compute_mask_boxes(masks_Kss: Tensor) -> Tensor:
    """Return the bounding box (K, 4) of each boolean mask. That of an empty mask has no area."""
    profiles_K2s = torch.stack([masks_Kss.any(1), masks_Kss.any(2)], dim=1)
    before_K2, after_K2 = ((x.cumsum(2) == 0).float().mean(2) for x in (profiles_K2s, profiles_K2s.flip(2)))
    return torch.cat([before_K2, (1 - after_K2).maximum(before_K2)], dim=1)


def clip_to_boxes(logits_Kss: Tensor, boxes_K4: Tensor) -> Tensor:
    """Set the cells that a mask's box does not touch to background."""
    side = logits_Kss.shape[-1]
    edges_s = torch.arange(side, device=boxes_K4.device)
    low_K21, high_K21 = (boxes_K4[..., None] * side).chunk(2, dim=1)
    columns_Ks, rows_Ks = ((edges_s + 1 > low_K21) & (edges_s < high_K21)).unbind(1)
    return logits_Kss.masked_fill(~(rows_Ks[:, :, None] & columns_Ks[:, None]), _BACKGROUND_LOGIT)


def crop_and_resize(images_K3SS: Tensor, boxes_K4: Tensor, side: int) -> Tensor:
    """Return each image's box at (K, 3, side, side), with antialiased bilinear filtering as two matrix products."""
    length, device = images_K3SS.shape[-1], images_K3SS.device
    low_K21, high_K21 = (boxes_K4[..., None] * length).chunk(2, dim=1)
    step_K21 = (high_K21 - low_K21) / side
    centers = low_K21 + step_K21 * (torch.arange(side, device=device) + 0.5)
    distances = (centers[..., None] - (torch.arange(length, device=device) + 0.5)).abs()
    weights = F.normalize((1 - distances / step_K21[..., None].clamp(min=1)).relu(), p=1, dim=3)
    horizontal, vertical = weights[:, :, None].unbind(1)
    return vertical @ images_K3SS @ horizontal.mT


def encode_masks(logits_Kss: Tensor, size: Size) -> list[str]:
    """Return COCO's compressed RLE of each mask, upsampled bilinearly to `size` (width, height).

    A run ends where a column's logits cross zero, which has a closed form, so no mask is built at full size.
    """
    (width, height), (mask_count, rows, _) = size, logits_Kss.shape
    columns_KWs = F.interpolate(logits_Kss[None].float(), (rows, width), mode="bilinear")[0].mT
    padded_KWs = F.pad(columns_KWs, (1, 1), value=_BACKGROUND_LOGIT)
    is_inside_KWs = padded_KWs > 0
    mask, x, row = (is_inside_KWs[..., 1:] != is_inside_KWs[..., :-1]).nonzero().unbind(1)
    above, below = padded_KWs[mask, x, row], padded_KWs[mask, x, row + 1]
    y = ((row - 0.5 + above / (above - below)) * (height / rows) - 0.5).ceil().long()
    y = y.masked_fill(row == 0, 0).masked_fill(row == rows, height)

    stride = width * height + 1
    offsets, counts = np.unique((mask * stride + x * height + y).cpu().numpy(), return_counts=True)
    # Two transitions at one offset cancel, as where a run continues in the next column.
    offsets = offsets[(counts % 2 == 1) & (offsets % stride < width * height)]
    by_mask = np.split(offsets % stride, np.searchsorted(offsets, np.arange(1, mask_count) * stride))
    runs = [np.diff(ends, prepend=0, append=width * height).tolist() for ends in by_mask]
    rles = coco.frPyObjects([{"size": [height, width], "counts": counts} for counts in runs], height, width)
    return [rle["counts"].decode() for rle in rles]
