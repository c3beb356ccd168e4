"""The padded training targets of a batch. Boxes are x1, y1, x2, y2 as fractions of the image."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

PADDING = -1
"""The value of a padding entry in any index tensor."""


class QueryTargets(NamedTuple):
    """The target boxes of each image's Q queries, as one list of M boxes per image.

    Attributes:
        boxes_BM4: The boxes.
        query_BM: The query that each box belongs to, or `PADDING`.
        is_valid_BQ: False for a padding query.
        is_exhaustive_BQ: False for a query that may also match objects without a box.
    """

    boxes_BM4: Tensor
    query_BM: Tensor
    is_valid_BQ: Tensor
    is_exhaustive_BQ: Tensor

    def get_membership(self) -> Tensor:
        """Return a boolean tensor of shape (B, Q, M) that is true where a box belongs to a query."""
        query_Q1 = torch.arange(self.is_valid_BQ.shape[1], device=self.query_BM.device)[:, None]
        return self.query_BM[:, None] == query_Q1


class ObjectTargets(NamedTuple):
    """All boxes of each image, whatever their class.

    Attributes:
        boxes_BM4: The boxes.
        weights_BM: 1 for a ground-truth box, less for a pseudo-label, and 0 for padding.
        is_exhaustive_B: Whether a proposal that overlaps none of the boxes is known to be background.
    """

    boxes_BM4: Tensor
    weights_BM: Tensor
    is_exhaustive_B: Tensor


class MaskTargets(NamedTuple):
    """The masks of S of each image's query targets.

    Attributes:
        coverage_BSYX: The fraction of each mask cell that the object covers, as uint8 out of 255.
        target_BS: The index of each mask's box in `QueryTargets.boxes_BM4`, or `PADDING`.
    """

    coverage_BSYX: Tensor
    target_BS: Tensor


class ExemplarTargets(NamedTuple):
    """The X example prompts of each image, drawn from a pool of E boxes per image.

    Attributes:
        boxes_BE4: The pool, of P = B * E boxes in all.
        weights_BXP: The weights that average pool boxes into each prompt's prototype.
        class_BX: The index of each prompt's class among `Targets.classes`, or `PADDING`.
    """

    boxes_BE4: Tensor
    weights_BXP: Tensor
    class_BX: Tensor


class Targets(NamedTuple):
    """The targets of a batch. `from_boxes` builds the required fields.

    `classes` are further class names, which only the region head's classifier scores, from `class_embeddings_BVE`.
    """

    queries: QueryTargets
    objects: ObjectTargets
    masks: MaskTargets | None = None
    classes: QueryTargets | None = None
    class_embeddings_BVE: Tensor | None = None
    exemplars: ExemplarTargets | None = None

    @classmethod
    def from_boxes(cls, boxes: Sequence[Sequence[Any]]) -> Self:
        """Build targets from `boxes[image][query]`, a list of all boxes that the query refers to. It may be empty."""
        flat = [np.array([box for each in queries for box in each], np.float32).reshape(-1, 4) for queries in boxes]
        counts = [[len(each) for each in queries] for queries in boxes]
        objects = [np.unique(each, axis=0) for each in flat]
        weights = [np.ones(len(each), np.float32) for each in objects]
        return cls(
            collate_query_targets(flat, counts, [[True] * len(each) for each in counts]),
            ObjectTargets(pad_rows(objects), pad_rows(weights), torch.zeros(len(flat), dtype=torch.bool)),
        )

    def to(self, device: torch.device | str) -> Self:
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), self)


def collate_query_targets(
    boxes: Sequence[np.ndarray],
    counts: Sequence[Sequence[int]],
    is_exhaustive: Sequence[Sequence[bool]],
    query_count: int = 1,
    box_count: int = 1,
) -> QueryTargets:
    """Pad each image's targets to at least `query_count` queries and `box_count` boxes.

    `boxes[image]` has the boxes of all of that image's queries in turn, and `counts[image]` how many each query has.
    """
    return QueryTargets(
        pad_rows(boxes, box_count),
        pad_rows([np.repeat(np.arange(len(each)), np.array(each, int)) for each in counts], box_count, PADDING),
        pad_rows([np.ones(len(each), bool) for each in counts], query_count),
        pad_rows([np.array(flags, bool) for flags in is_exhaustive], query_count),
    )


def pad_rows(rows: Sequence[np.ndarray], min_length: int = 1, value: int = 0) -> Tensor:
    """Stack arrays whose first dimensions differ, padding them with `value` to at least `min_length`."""
    padded = np.full((len(rows), max(min_length, *map(len, rows)), *rows[0].shape[1:]), value, rows[0].dtype)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return torch.from_numpy(padded)
