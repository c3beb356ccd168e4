"""Predicts, for each patch, the box of the object that it lies on."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.nn.layers.linear import Linear
from deixis_grounding.modeling.geometry import get_cell_size
from deixis_vlm.position_features import get_patch_centers

_AFFINITY_WIDTH = 64
# At initialization, the logit that two patches share an object is
# `_COSINE_SCALE * cosine - exp(_LOG_FALLOFF) * squared distance + _AFFINITY_BIAS`.
_COSINE_SCALE, _LOG_FALLOFF, _AFFINITY_BIAS = 12, 3, -6
# Each patch is a member of its own object with this extra weight, which keeps the total above zero.
_SELF_WEIGHT = 0.1


class AffinityBoxPredictor(nn.Module):
    """Predicts which patches share an object with each patch, and fits a box to their mean and variance.

    Pretrained features are already similar within an object, so this learns boxes from fewer images than regression.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.affinity = Linear(width, 2 * _AFFINITY_WIDTH, std=0.5 / width**0.5)
        self.falloff = Linear(width, 3, std=0)

    def forward(self, patches_BYXC: Tensor, pretrained_BYXD: Tensor) -> tuple[Tensor, Tensor]:
        """Return centers and half sizes, each of shape (B, N, 2). No gradient flows into `pretrained_BYXD`."""
        patches_BNC, grid, device = patches_BYXC.flatten(1, 2), patches_BYXC.shape[1:3], patches_BYXC.device
        centers_BN2 = get_patch_centers(grid, device).expand(len(patches_BNC), -1, -1)
        unit_BND = F.normalize(pretrained_BYXD.detach().flatten(1, 2), dim=2)
        queries, keys = self.affinity(patches_BNC).chunk(2, dim=-1)
        affinity_BNN = (queries * _AFFINITY_WIDTH**-0.5 @ keys.mT + (_COSINE_SCALE * unit_BND) @ unit_BND.mT).float()
        residual_BN3 = 0.3 * self.falloff(patches_BNC).float()
        with torch.autocast(device.type, enabled=False):
            # The scaled squared distance is expanded into its terms, so that one matmul adds it to the affinity.
            falloff_BN2 = (_LOG_FALLOFF + residual_BN3[..., :2].clamp(max=5)).exp()
            constant_BN1 = (falloff_BN2 * centers_BN2.square()).sum(-1, keepdim=True)
            bias_BN1 = _AFFINITY_BIAS + 3 * residual_BN3[..., 2:] - constant_BN1
            powers_BN5 = torch.cat([centers_BN2, centers_BN2.square(), torch.ones_like(bias_BN1)], dim=-1)
            coefficients_BN5 = torch.cat([2 * falloff_BN2 * centers_BN2, -falloff_BN2, bias_BN1], dim=-1)
            membership_BNN = torch.baddbmm(affinity_BNN, coefficients_BN5, powers_BN5.mT).sigmoid()
            sums_BN5 = membership_BNN @ powers_BN5 + _SELF_WEIGHT * powers_BN5
        mean_BN2, mean_square_BN2 = (sums_BN5[..., :4] / sums_BN5[..., 4:]).chunk(2, dim=-1)
        # A uniform distribution with half size h has variance h² / 3. A box is at least one patch wide.
        variance_BN2 = (mean_square_BN2 - mean_BN2.square()).relu()
        return mean_BN2, (3 * variance_BN2 + get_cell_size(grid, device) ** 2 / 4).sqrt()
