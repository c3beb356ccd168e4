"""RMS normalization."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def apply_rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, in_place: bool = False) -> Tensor:
    """Normalize the last dimension of `x`. With `in_place`, the input may be overwritten."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    # torch has no fused CPU kernel, and its decomposition makes twice as many passes over the tensor as this.
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
    normed = x.mul_(scale) if in_place else x * scale
    if weight is None:
        return normed
    return normed * weight if torch.is_grad_enabled() else normed.mul_(weight)


class RmsNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return apply_rms_norm(x, self.weight, self.eps)
