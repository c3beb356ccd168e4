"""COCO's average precision as pycocotools computes it, accumulated image by image at 12 bytes per detection.

Shapes: T IoU thresholds, R recall levels, D detections, G ground-truth objects.
"""

from array import array
from collections.abc import Sequence

import numpy as np

from deixis_grounding.matching import match_greedily

IOU_THRESHOLDS: list[float] = np.linspace(0.5, 0.95, 10).tolist()
RECALL_LEVELS = np.linspace(0, 1, 101)
# A detection's flags have a true-positive bit for each IoU threshold, followed by an ignore bit for each.
TRUE_POSITIVE, IGNORED = 1, 1 << len(IOU_THRESHOLDS)
"""The flags at IoU 0.5."""


def match_detections(
    ious_DG: np.ndarray, is_crowd: Sequence[bool], is_exhaustive: bool = True
) -> tuple[list[int], dict[int, int]]:
    """Return each detection's flags, and the object of each true positive at IoU 0.5.

    In score order, each detection takes the unmatched object with the highest IoU.
    An unmatched detection is ignored if it overlaps a crowd or, as in LVIS, if the labels are not exhaustive.
    """
    flags = [0 if is_exhaustive else (IGNORED - 1) * IGNORED] * len(ious_DG)
    rows, columns = (ious_DG >= IOU_THRESHOLDS[0]).nonzero()
    # Of two equal IoUs, pycocotools takes the later object.
    pairs = sorted(zip(rows.tolist(), ious_DG[rows, columns].tolist(), columns.tolist()), key=lambda p: (-p[0], p[1:]))
    first_matches: dict[int, int] = {}
    for bit, threshold in enumerate(IOU_THRESHOLDS):
        if not (pairs := [pair for pair in pairs if pair[1] >= threshold]):
            break
        for row in (row for row, _, column in pairs if is_crowd[column]):
            flags[row] |= IGNORED << bit
        matches = match_greedily((row, column) for row, _, column in reversed(pairs) if not is_crowd[column])
        for row in matches:
            flags[row] = flags[row] & ~(IGNORED << bit) | TRUE_POSITIVE << bit
        first_matches = first_matches if bit else matches
    return flags, first_matches


class ClassRanking:
    """The scores and match flags of one class's detections over all images."""

    def __init__(self) -> None:
        self.object_count, self.scores, self.flags = 0, array("d"), array("I")

    def add_image(self, object_count: int, scores: list[float], flags: list[int]) -> None:
        self.object_count += object_count
        self.scores.fromlist(scores)
        self.flags.fromlist(flags)

    def merge_from(self, other: "ClassRanking") -> None:
        self.object_count += other.object_count
        self.scores += other.scores
        self.flags += other.flags

    def compute_precision_curves(self) -> np.ndarray:
        """Return the interpolated precision, from 0 to 1, of shape (T, R). The class must have objects."""
        flags = np.array(self.flags)[np.argsort(-np.array(self.scores), kind="stable")]
        curves = []
        for bit in range(len(IOU_THRESHOLDS)):
            # Precision peaks at the true positives, so no other rank needs to be visited.
            ranks = 1 + np.flatnonzero(flags[flags & IGNORED << bit == 0] & TRUE_POSITIVE << bit)
            true_positives = np.arange(1, len(ranks) + 1)
            envelope = np.maximum.accumulate((true_positives / ranks)[::-1])[::-1]
            curves.append(np.append(envelope, 0)[np.searchsorted(true_positives / self.object_count, RECALL_LEVELS)])
        return np.array(curves)

    def compute_average_precisions(self) -> dict[str, float | None]:
        """Return `ap`, `ap50` and `ap75` in percent, which are None if the class has no objects."""
        if not self.object_count:
            return dict.fromkeys(("ap", "ap50", "ap75"))
        ap_T = 100 * self.compute_precision_curves().mean(axis=1)
        return {"ap": float(ap_T.mean()), "ap50": float(ap_T[0]), "ap75": float(ap_T[5])}
