"""Scores regions by their similarity to example boxes."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.nn.layers.linear import Linear, make_mlp
from deixis_grounding.box_ops import compute_area
from deixis_grounding.modeling.geometry import pool_boxes, to_center_and_size
from deixis_grounding.modeling.outputs import Regions

_HIDDEN_WIDTH = 64
# Cosines of standardized features are multiplied by this to give score features of about unit scale.
_FEATURE_SCALE = 5
_PRIOR_SCALE, _PRIOR_BIAS = 12, -6
# Intermediate layers describe texture rather than class, so they get this weight in the prior's mean cosine.
_INTERMEDIATE_WEIGHT = 0.3
# At inference the residual is shrunk by this factor, because part of what it learns is specific to the training domain.
_INFERENCE_RESIDUAL_SCALE = 0.4
_MIN_SQUARED_NORM = 1e-4


class ExemplarMatcher(nn.Module):
    """Compares box descriptors, which hold one pooled vector from each backbone feature map.

    The logit is a fixed prior, from the mean cosine and the region's quality, plus an MLP over the cosines and sizes.
    The cosines are centered on the background of the example images, because all regions of a narrow domain, such as
    an aquarium, are otherwise similar. The inputs are detached, so training the matcher changes nothing else.
    """

    def __init__(self, feature_widths: Mapping[str, int]) -> None:
        super().__init__()
        self.part_widths = list(feature_widths.values())
        self._part_weights = [_INTERMEDIATE_WEIGHT if name.startswith("layer") else 1 for name in feature_widths]
        feature_count = 2 * len(self.part_widths) + 5
        self.scorer = nn.Sequential(make_mlp(feature_count, _HIDDEN_WIDTH), nn.GELU(), Linear(_HIDDEN_WIDTH, 1, std=0))

    def describe_boxes(self, standardized: Mapping[str, Tensor], regions: Regions, boxes_BK4: Tensor) -> Tensor:
        """Return a descriptor for each box, which `split_descriptors` takes apart.

        The mean of several descriptors is their class prototype.
        """
        box_count = boxes_BK4.shape[1]
        parts = pool_boxes(list(standardized.values()), torch.cat([boxes_BK4, regions.boxes_BK4], dim=1))
        features_BKD = torch.cat([F.normalize(x.float(), dim=2) for x in parts], dim=2)
        background_BKD = features_BKD[:, box_count:].mean(1, keepdim=True).expand(-1, box_count, -1)
        _, sizes_BK2 = to_center_and_size(boxes_BK4)
        return torch.cat([features_BKD[:, :box_count], sizes_BK2.clamp(min=1e-3).log(), background_BKD], dim=2)

    def split_descriptors(self, descriptors: Tensor) -> tuple[Tensor, ...]:
        """Return the unit vectors of `part_widths`, the log width and height, and the background.

        The background is the mean of those vectors over the proposals of the box's image.
        """
        return descriptors.split([sum(self.part_widths), 2, sum(self.part_widths)], dim=-1)

    def forward(self, prototypes_BXD: Tensor, descriptors_BKD: Tensor, regions: Regions) -> Tensor:
        """Return the logit that each of K regions is of the same class as each of X prototypes, of shape (B, X, K)."""
        prototype_features, prototype_sizes, background = self.split_descriptors(prototypes_BXD)
        region_features, region_sizes, _ = self.split_descriptors(descriptors_BKD)
        prototypes, *others = (x.split(self.part_widths, 2) for x in (prototype_features, region_features, background))
        with torch.autocast(descriptors_BKD.device.type, enabled=False):
            cosines = [_compute_centered_cosines(*part) for part in zip(prototypes, *others)]
        quality_B1K = regions.quality_BK.detach()[:, None]
        mean_BXK = sum(weight * x for weight, x in zip(self._part_weights, cosines)) / sum(self._part_weights)
        prior_BXK = _PRIOR_SCALE * mean_BXK + F.logsigmoid(quality_B1K) + _PRIOR_BIAS

        cosines_BXKP = _FEATURE_SCALE * torch.stack(cosines, dim=3)
        log_ratio_BXK2 = region_sizes[:, None] - prototype_sizes[:, :, None]
        scalars = (
            log_ratio_BXK2.mean(3),
            log_ratio_BXK2[..., 0] - log_ratio_BXK2[..., 1],
            quality_B1K,
            compute_area(regions.boxes_BK4).log()[:, None] / 2 + 2,
            # The length of a mean of unit vectors shows how much the examples vary.
            prototypes[0].norm(dim=2, keepdim=True),
        )
        scalars_BXKF = torch.stack(torch.broadcast_tensors(*scalars), dim=3)
        features_BXKF = torch.cat([cosines_BXKP, cosines_BXKP - cosines_BXKP.amax(2, keepdim=True), scalars_BXKF], 3)
        residual_BXK = self.scorer(features_BXKF)[..., 0].float()
        return prior_BXK + residual_BXK * (1 if self.training else _INFERENCE_RESIDUAL_SCALE)


def _compute_centered_cosines(prototypes_BXC: Tensor, units_BKC: Tensor, centers_BXC: Tensor) -> Tensor:
    """Return the cosines (B, X, K) after subtracting each prototype's center from it and from every unit vector."""
    directions_BXC = F.normalize(prototypes_BXC - centers_BXC, dim=2)
    products_BXK = directions_BXC @ units_BKC.mT - (directions_BXC * centers_BXC).sum(2, keepdim=True)
    squared_norms_BXK = 1 - 2 * centers_BXC @ units_BKC.mT + centers_BXC.square().sum(2, keepdim=True)
    return products_BXK * squared_norms_BXK.clamp(min=_MIN_SQUARED_NORM).rsqrt()
