"""Selects detections from the model's candidates. The same code runs on NumPy arrays and on device tensors."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from deixis_core.errors import UserError
from deixis_grounding.config import MASKED_LOGIT

UNRANKED, PADDING_QUERY = -1, -2
"""The group of a query that takes no part in `best_of_image`, and of one that only pads a batch."""


@dataclass(frozen=True)
class PostprocessConfig:
    """Which candidates become detections.

    Attributes:
        threshold: The minimum score.
        top: The maximum number of detections per query.
        at_least: Each query keeps this many of its best candidates whatever their score.
        best_of_image: Each group of an image's queries keeps at least this many whatever their score.
    """

    threshold: float
    top: int | None = None
    at_least: int = 0
    best_of_image: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise UserError(f"threshold must be between 0 and 1, not {self.threshold}.")
        if self.top is not None and self.top < 1:
            raise UserError(f"top must be at least 1, not {self.top}.")

    @property
    def min_logit(self) -> float:
        if 0 < self.threshold < 1:
            return math.log(self.threshold / (1 - self.threshold))
        return math.inf if self.threshold else -math.inf


class SelectedDetections(NamedTuple):
    """M detections on the host, sorted by image, query and descending score. Boxes are fractions of the image."""

    image_M: np.ndarray
    query_M: np.ndarray
    candidate_M: np.ndarray
    logits_M: np.ndarray
    boxes_M4: np.ndarray

    def compute_scores(self) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -self.logits_M.astype(np.float64)))


def postprocess_detections(
    xp: ModuleType, logits_BQK: Any, boxes_BQK4: Any, groups_BQ: np.ndarray, config: PostprocessConfig, limit: int
) -> SelectedDetections:
    """Apply `config` on the device of the candidates, and copy only the detections to the host.

    Args:
        xp: `numpy` or `torch`.
        logits_BQK: The float32 logits of K candidates per query, with `MASKED_LOGIT` for duplicates.
        boxes_BQK4: Their float32 boxes.
        groups_BQ: The group index of each query, or `UNRANKED` or `PADDING_QUERY`.
        config: The selection rules.
        limit: The model's maximum number of instances per query.
    """
    device, (batch_size, query_count, candidate_count) = logits_BQK.device, logits_BQK.shape
    order_BQR = (-logits_BQK).argsort(stable=True)[..., : min(limit, config.top or limit)]
    starts_BQ1 = xp.arange(batch_size * query_count, device=device).reshape(batch_size, -1, 1) * candidate_count
    sorted_BQR, groups_BQ1 = (
        logits_BQK.flatten()[starts_BQ1 + order_BQR],
        xp.asarray(groups_BQ[..., None], device=device),
    )
    is_kept_BQR = sorted_BQR >= config.min_logit
    is_kept_BQR[..., : config.at_least] = True
    for group in range(groups_BQ.max() + 1 if config.best_of_image else 0):
        ranked_BN = xp.where(groups_BQ1 == group, sorted_BQR, MASKED_LOGIT).reshape(batch_size, -1)
        last_B = (-ranked_BN).argsort(stable=True)[:, : config.best_of_image][:, -1]
        cutoff_B = ranked_BN[xp.arange(batch_size, device=device), last_B]
        is_kept_BQR |= (groups_BQ1 == group) & (sorted_BQR >= cutoff_B[:, None, None])
    is_query_BQ1 = groups_BQ1 != PADDING_QUERY
    if not xp.isfinite(xp.where(is_query_BQ1, logits_BQK + boxes_BQK4.sum(-1), 0.0).sum()):
        raise UserError("The model's output is not a number, so its weights are damaged. Copy or train it again.")
    image_M, query_M, rank_M = xp.argwhere(is_kept_BQR & is_query_BQ1 & (sorted_BQR > MASKED_LOGIT / 2)).T
    index = image_M, query_M, order_BQR[image_M, query_M, rank_M]
    columns = [xp.asarray(xp.stack(index, 1), dtype=xp.float32), logits_BQK[index][:, None], boxes_BQK4[index]]
    table_M8 = np.asarray(xp.asarray(xp.concat(columns, axis=1), device="cpu"))
    image_M, query_M, candidate_M = table_M8[:, :3].T.astype(np.int64)
    return SelectedDetections(image_M, query_M, candidate_M, table_M8[:, 3], table_M8[:, 4:].clip(0, 1))
