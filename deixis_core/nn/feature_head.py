"""The teacher head, which projects encoder tokens into one teacher's feature space."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.nn.config import FeatureHeadConfig
from deixis_core.nn.layers.linear import Linear, apply_linear
from deixis_core.nn.pooler import Pooler


class FeatureHead(nn.Module):
    """Linear, LayerNorm, GELU, linear. A warm start adds a linear shortcut, which is fitted by least squares."""

    def __init__(self, width: int, config: FeatureHeadConfig) -> None:
        super().__init__()
        self.config = config
        hidden_width = config.hidden_width or config.width
        self.hidden = Linear(width, hidden_width, std=0.01)
        self.norm = nn.LayerNorm(hidden_width)
        self.out = Linear(hidden_width, config.width, std=0 if config.shortcuts else 0.01)
        self.pooler = Pooler(config.width, config.pooler) if config.pooler else None
        self.shortcut = Linear(width, config.width, std=0, bias=False) if config.shortcuts else None

    def project_tokens(self, x: Tensor, last_layer: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Map (..., D) tokens to (..., C) teacher features. `last_layer` replaces the result of `get_last_layer`."""
        hidden = F.gelu(self.norm(self.hidden(x)))
        if self.shortcut is not None:
            hidden = torch.cat([hidden, x.to(hidden.dtype)], dim=-1)
        return apply_linear(hidden, *last_layer or self.get_last_layer())

    def get_last_layer(self) -> tuple[Tensor, Tensor]:
        """Return the output weight and bias. The shortcut's weight is appended as extra input columns."""
        weight = self.out.weight if self.shortcut is None else torch.cat([self.out.weight, self.shortcut.weight], 1)
        return weight, self.out.bias

    @torch.no_grad()
    def set_last_layer(self, weight: Tensor, bias: Tensor) -> None:
        """Store a weight and bias in the layout of `get_last_layer`."""
        self.out.weight.copy_(weight[:, : self.out.in_features])
        self.out.bias.copy_(bias)
        if self.shortcut is not None:
            self.shortcut.weight.copy_(weight[:, self.out.in_features :])

    def init_identity(self) -> None:
        """Make the head the identity, for an encoder that is a copy of the teacher."""
        width = self.config.width
        self.set_last_layer(F.pad(torch.eye(width), (self.out.in_features, 0)), torch.zeros(width))
