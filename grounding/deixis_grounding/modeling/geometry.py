"""Tensor operations on boxes and patch grids. Boxes are x1, y1, x2, y2 as fractions of the image."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_BOX_SIDE = 0.004
_MAX_LOG_SCALE = 4
# `pool_boxes` keeps this fraction of a box's side, which leaves out most of the background in its corners.
_POOLED_FRACTION = 0.7


def to_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def to_corners(center: Tensor, size: Tensor) -> Tensor:
    return torch.cat([center - size / 2, center + size / 2], dim=-1)


def apply_box_deltas(boxes: Tensor, deltas: Tensor, scale: float) -> Tensor:
    """Shift and resize `boxes` by dx, dy, dw, dh. A delta of 1 moves an edge by about `scale` times the box's side."""
    centers, sizes = to_center_and_size(boxes)
    factors = (2 * scale * deltas[..., 2:]).clamp(max=_MAX_LOG_SCALE).exp()
    return to_corners(centers + scale * sizes * deltas[..., :2], sizes * factors)


def clip_boxes(boxes: Tensor) -> Tensor:
    """Clip `boxes` to the image, and give each a minimum size."""
    low = boxes[..., :2].clamp(0, 1 - _MIN_BOX_SIDE)
    return torch.cat([low, boxes[..., 2:].clamp(max=1).maximum(low + _MIN_BOX_SIDE)], dim=-1)


def compute_coverage(boxes_BK4: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Return the fraction of each patch of a (rows, columns) grid that lies in each box, of shape (B, K, N)."""

    def cover_axis(low_BK: Tensor, high_BK: Tensor, cells: int) -> Tensor:
        starts = torch.arange(cells, device=low_BK.device)
        return ((cells * high_BK[..., None] - starts).clamp(max=1) - (cells * low_BK[..., None] - starts).relu()).relu()

    x1, y1, x2, y2 = boxes_BK4.unbind(2)
    return (cover_axis(y1, y2, grid[0])[..., None] * cover_axis(x1, x2, grid[1])[:, :, None]).flatten(2)


def pool_boxes(maps: Sequence[Tensor], boxes_BK4: Tensor) -> list[Tensor]:
    """Return the mean of each detached (B, Y, X, C) feature map over the middle of each box, of shape (B, K, C)."""
    centers_BK2, sizes_BK2 = to_center_and_size(boxes_BK4)
    coverage_BKN = compute_coverage(to_corners(centers_BK2, _POOLED_FRACTION * sizes_BK2), maps[0].shape[1:3])
    weights_BKN = F.normalize(coverage_BKN, p=1, dim=2)
    return [weights_BKN @ x.detach().flatten(1, 2) for x in maps]


def find_duplicates(logits_K: Tensor, overlaps_KK: Tensor) -> Tensor:
    """Mark each box that overlaps a higher-scoring one, or an earlier one of equal score.

    This is Fast NMS: a suppressed box still suppresses others, so it needs no loop and has static shapes.
    """
    index_K = torch.arange(logits_K.shape[-1], device=logits_K.device)
    own, other = logits_K[..., :, None], logits_K[..., None, :]
    is_lower_KK = (other > own) | ((other == own) & (index_K < index_K[:, None]))
    return (is_lower_KK & overlaps_KK).any(-1)


def gather_rows(values_BNC: Tensor, index: Tensor) -> Tensor:
    """Return `values_BNC[b, index[b, ...]]` for each image b, of shape (B, ..., C)."""
    flat_BI1 = index.flatten(1)[..., None]
    return values_BNC.gather(1, flat_BI1.expand(-1, -1, values_BNC.shape[2])).unflatten(1, index.shape[1:])


def get_cell_size(grid: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the width and height of one patch of a (rows, columns) grid, without a copy from the host."""
    return torch.cat([torch.full((1,), 1 / cells, device=device) for cells in reversed(grid)])
