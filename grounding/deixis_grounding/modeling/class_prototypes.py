"""Keeps separately fine-tuned head sets from claiming one another's objects.

A head set never sees the classes of another fine-tune as negatives, so it may score them as high as its own. Each
therefore stores the mean backbone features of its classes, and yields a region that clearly belongs to another.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_grounding.modeling.geometry import pool_boxes

# A region belongs to a class if its cosine with the prototype reaches this fraction of that class's mean cosine.
_MEMBERSHIP_FRACTION = 0.75
# Its logits fall by the slope times the amount by which that cosine exceeds its own head set's best plus the margin.
_COSINE_MARGIN, _PENALTY_SLOPE = 0.1, 100


class ClassPrototypes(nn.Module):
    """The mean descriptor of each class. The length of a mean is the mean cosine of its members with it."""

    means: Tensor

    def __init__(self, means: Tensor) -> None:
        super().__init__()
        self.register_buffer("means", means)

    def compute_cosines(self, descriptors_BKD: Tensor) -> Tensor:
        return (descriptors_BKD @ F.normalize(self.means, dim=1).T).float()


def describe_boxes(standardized: Mapping[str, Tensor], boxes_BK4: Tensor) -> Tensor:
    """Return a unit-length descriptor of each box, to which every feature map contributes equally."""
    parts = [F.normalize(x.float(), dim=2) for x in pool_boxes(list(standardized.values()), boxes_BK4)]
    return torch.cat(parts, dim=2) * len(parts) ** -0.5


def compute_conflict_penalty(
    descriptors_BKD: Tensor, own: ClassPrototypes, others: Sequence[ClassPrototypes]
) -> Tensor:
    """Return the amount to subtract from each region's logits, which is 0 unless it belongs to one of `others`."""
    cosines_BKV = torch.cat([each.compute_cosines(descriptors_BKD) for each in others], dim=2)
    is_member_BKV = cosines_BKV > _MEMBERSHIP_FRACTION * torch.cat([each.means.norm(dim=1) for each in others])
    own_BK = own.compute_cosines(descriptors_BKD).amax(2).clamp(min=0)
    return _PENALTY_SLOPE * ((cosines_BKV * is_member_BKV).amax(2) - own_BK - _COSINE_MARGIN).relu()
