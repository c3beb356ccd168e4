"""Reduces the loss terms of a batch to their weighted sum."""

from collections.abc import Mapping

import torch
from torch import Tensor

from deixis_grounding.config import LossConfig
from deixis_grounding.losses.targets import PADDING, Targets

# The unit over which each term is averaged. All other terms are averaged over images.
_UNITS = {"point": "expressions", "box": "expressions", "score": "expressions", "mask": "masks"}


def count_loss_units(targets: Targets) -> dict[str, Tensor]:
    """Return the number of images, expressions and masks in a batch."""
    is_valid_BQ = targets.queries.is_valid_BQ
    return {
        "images": is_valid_BQ.new_full((), len(is_valid_BQ), dtype=torch.int64),
        "expressions": is_valid_BQ.sum(),
        "masks": is_valid_BQ.new_zeros(()).long()
        if targets.masks is None
        else (targets.masks.target_BS != PADDING).sum(),
    }


class Criterion:
    """Averages each term over its unit and sums the terms with `weights`."""

    def __init__(self, weights: LossConfig | None = None) -> None:
        self.weights = weights or LossConfig()

    def __call__(
        self, terms: Mapping[str, Tensor], targets: Targets, scales: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Return the mean of each term, and their weighted sum under "loss".

        Args:
            terms: The loss of each image, query or mask, which is 0 for padding.
            targets: The batch's targets.
            scales: The reciprocal of each unit's count, if it is taken over more than this batch.
        """
        scales = scales or {unit: 1 / count.clamp(min=1) for unit, count in count_loss_units(targets).items()}
        means = {name: values.sum() * scales[_UNITS.get(name, "images")] for name, values in terms.items()}
        return {"loss": torch.stack([getattr(self.weights, name) * x for name, x in means.items()]).sum(), **means}
