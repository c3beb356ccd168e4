"""Per-channel standardization of frozen features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Relative to the mean standard deviation. A channel that is nearly constant during calibration may vary later.
_MIN_RELATIVE_STD = 0.3


class Standardizer(nn.Module):
    """LayerNorm, then a fixed affine map that gives each channel mean 0 and variance 1.

    A few channels of a pretrained transformer are far larger than the rest, which slows the training of a head.
    Set `fits_next_input` to fit the map to the next (..., width) input.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.fits_next_input = False

    def forward(self, x: Tensor) -> Tensor:
        x = F.layer_norm(x, x.shape[-1:])
        if self.fits_next_input:
            std, mean = torch.std_mean(x.detach().flatten(0, -2).float(), dim=0, correction=0)
            self.mean.copy_(mean)
            self.scale.copy_(1 / std.clamp(min=_MIN_RELATIVE_STD * std.mean() + 1e-3))
            self.fits_next_input = False
        return torch.addcmul((-self.mean * self.scale).to(x.dtype), x, self.scale.to(x.dtype))
