"""Box arithmetic. Boxes are x1, y1, x2, y2 in the last dimension, and leading dimensions broadcast.

The IoU functions take NumPy arrays or tensors. The module does not import torch, because scoring and ONNX inference
run without it.
"""

from typing import Any

import numpy as np


def compute_area[Array: Any](boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection[Array: Any](a: Array, b: Array) -> Array:
    """Return the area that boxes `a` and `b` have in common."""
    width = a[..., 2].clip(max=b[..., 2]) - a[..., 0].clip(min=b[..., 0])
    height = a[..., 3].clip(max=b[..., 3]) - a[..., 1].clip(min=b[..., 1])
    return width.clip(min=0) * height.clip(min=0)


def _compute_intersection_and_union[Array: Any](a: Array, b: Array) -> tuple[Array, Array]:
    intersection = compute_intersection(a, b)
    return intersection, (compute_area(a) + compute_area(b) - intersection).clip(min=1e-12)


def compute_iou[Array: Any](a: Array, b: Array) -> Array:
    """Return the intersection over union, which is 0 for boxes without area."""
    intersection, union = _compute_intersection_and_union(a, b)
    return intersection / union


def compute_pairwise_iou[Array: Any](a: Array, b: Array) -> Array:
    """Return the IoU of every pair from `a` (..., M, 4) and `b` (..., K, 4), of shape (..., M, K)."""
    return compute_iou(a[..., :, None, :], b[..., None, :, :])


def compute_generalized_iou[Array: Any](a: Array, b: Array) -> Array:
    intersection, union = _compute_intersection_and_union(a, b)
    hull = a[..., 2:].clip(min=b[..., 2:]) - a[..., :2].clip(max=b[..., :2])
    return intersection / union - 1 + union / (hull[..., 0] * hull[..., 1] + 1e-12)


def apply_nms(boxes: np.ndarray, scores: np.ndarray, max_iou: float, groups: np.ndarray | None = None) -> list[int]:
    """Return the indices that greedy non-maximum suppression keeps, highest score first.

    Args:
        boxes: Shape (K, 4).
        scores: Shape (K,). Of equal scores, the earlier wins.
        max_iou: A box is suppressed by a kept box with which its IoU exceeds this.
        groups: Shape (K,). If given, only a box of another group suppresses, as in cross-class NMS.
    """
    kept, remaining = [], np.argsort(-scores, kind="stable")
    while len(remaining):
        best, remaining = int(remaining[0]), remaining[1:]
        kept.append(best)
        survives = compute_iou(boxes[best], boxes[remaining]) <= max_iou
        remaining = remaining[survives if groups is None else survives | (groups[remaining] == groups[best])]
    return kept
