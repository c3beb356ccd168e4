"""Tiled inference: the windows of overlapping tiles, and the merging of their predictions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deixis_core.data.images import Size
from deixis_grounding.box_ops import apply_nms
from deixis_grounding.data.records import Box
from deixis_grounding.inference.postprocess import PostprocessConfig
from deixis_grounding.inference.results import Instance, Prediction

MAX_TILES = 8
_OVERLAP = 0.25
# A box within this fraction of a tile from one of its inner edges is probably of an object that the edge truncates.
_EDGE_MARGIN = 0.015
_NMS_IOU = 0.5


def compute_tile_windows(count: int, size: Size) -> list[Box]:
    """Return `count` by `count` overlapping windows of whole pixels, row by row, as fractions of an image of `size`."""

    def split_axis(pixels: int) -> list[tuple[float, float]]:
        length = max(1, round(pixels / (count - (count - 1) * _OVERLAP)))
        starts = np.linspace(0, pixels - length, count).round().tolist()
        return [(start / pixels, (start + length) / pixels) for start in starts]

    return [(x1, y1, x2, y2) for y1, y2 in split_axis(size[1]) for x1, x2 in split_axis(size[0])]


def merge_tile_predictions(predictions: Sequence[Prediction], config: PostprocessConfig) -> Prediction:
    """Merge one query's predictions for the whole image, which comes first, and for each tile."""
    instances = [each for prediction in predictions for each in prediction.instances if not _is_truncated(each)]
    boxes, scores = np.array([each.box for each in instances]), np.array([each.score for each in instances])
    instances = [instances[index] for index in apply_nms(boxes, scores, _NMS_IOU)[: config.top]]
    if not config.best_of_image:
        instances = instances[: max(sum(each.score >= config.threshold for each in instances), config.at_least)]
    return replace(predictions[0], instances=instances, at_limit=any(each.at_limit for each in predictions[1:]))


def _is_truncated(instance: Instance) -> bool:
    for axis, side in enumerate(instance.image_size):
        (start, end), (low, high) = instance.window[axis::2], instance.box[axis::2]
        margin = _EDGE_MARGIN * (end - start)
        if (start > 0 and low / side < start + margin) or (end < 1 and high / side > end - margin):
            return True
    return False
