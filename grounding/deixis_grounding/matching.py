"""Greedy one-to-one matching between two sets of boxes."""

from collections.abc import Iterable

import numpy as np


def match_greedily[Column](pairs: Iterable[tuple[int, Column]]) -> dict[int, Column]:
    """Accept each (row, column) pair in order, unless its row or column is matched. Return the column of each row."""
    matches: dict[int, Column] = {}
    matched_columns = set()
    for row, column in pairs:
        if row not in matches and column not in matched_columns:
            matches[row] = column
            matched_columns.add(column)
    return matches


def rank_pairs(ious: np.ndarray, min_iou: float) -> Iterable[tuple[int, int]]:
    """Return the (row, column) pairs of an IoU matrix that reach `min_iou`, highest IoU first."""
    rows, columns = (ious >= min_iou).nonzero()
    order = np.argsort(-ious[rows, columns], kind="stable")
    return zip(rows[order].tolist(), columns[order].tolist())
