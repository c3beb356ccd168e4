"""Two-dimensional rotary position embeddings. Angles stay in float32 under autocast."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.data.images import Grid
from deixis_core.nn.config import EncoderConfig

_PLASTIC_NUMBER = 1.324717957244746
_MAX_GOLDEN_FREQUENCY = 20.0


class RotaryEmbedding(nn.Module):
    """SigLino's golden RoPE, which rotates the second half of each head, or DINOv3's axial RoPE."""

    frequencies: Tensor

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self._is_golden = config.positions == "golden"
        make_frequencies = _make_golden_frequencies if self._is_golden else _make_axial_frequencies
        with torch.device("cpu"):
            self.register_buffer("frequencies", make_frequencies(config))

    def forward(self, coordinates_T2: Tensor) -> Tensor:
        """Return (T, H, F, 2) cosines and sines for (y, x) coordinates. H is 1 if axial, whose heads are equal."""
        frequencies_HF2 = self.frequencies if self._is_golden else self.frequencies[:1]
        y_T11, x_T11 = coordinates_T2[:, :, None, None].unbind(1)
        angles_THF = y_T11 * frequencies_HF2[..., 0] + x_T11 * frequencies_HF2[..., 1]
        if self._is_golden:
            angles_THF = F.pad(angles_THF, (angles_THF.shape[2], 0))
        return torch.stack([angles_THF.cos(), angles_THF.sin()], dim=-1)

    def get_coordinates(self, grid: Grid, prefix_tokens: int, device: torch.device | str) -> Tensor:
        """Return the (prefix + patches, 2) coordinates of one image's tokens. Prefix tokens are at the origin."""
        rows, columns = grid
        if self._is_golden:
            y_limit, x_limit = math.sqrt(rows / columns), math.sqrt(columns / rows)
        else:
            y_limit, x_limit = 1 - 1 / rows, 1 - 1 / columns
        y_Y = torch.linspace(-y_limit, y_limit, rows, device=device)
        x_X = torch.linspace(-x_limit, x_limit, columns, device=device)
        coordinates_YX2 = torch.stack(torch.meshgrid(y_Y, x_X, indexing="ij"), dim=-1)
        return F.pad(coordinates_YX2.flatten(0, 1), (0, 0, prefix_tokens, 0))


def apply_rope(x_TnHd: Tensor, rope_THF2: Tensor) -> Tensor:
    """Rotate each pair of adjacent channels in float32. With gradients disabled, it may overwrite its input."""
    pairs, rope = x_TnHd.to(rope_THF2.dtype).unflatten(-1, (-1, 2)), rope_THF2.unsqueeze(-4)
    if not torch.compiler.is_compiling() and not pairs.is_mps:
        multiply = Tensor.mul if torch.is_grad_enabled() else Tensor.mul_
        return torch.view_as_real(multiply(torch.view_as_complex(pairs), torch.view_as_complex(rope))).flatten(-2)
    # Inductor generates no code for complex tensors, and MPS supports them only in part.
    (real, imaginary), (cos, sin) = pairs.unbind(-1), rope.unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1).flatten(-2)


def _make_golden_frequencies(config: EncoderConfig) -> Tensor:
    """Directions come from the R2 low-discrepancy sequence, and magnitudes are log-spaced."""
    pair_count = config.head_width // 4
    index = torch.arange(1, config.heads * pair_count + 1, dtype=torch.float64)[:, None]
    uniform = (index / torch.tensor([_PLASTIC_NUMBER, _PLASTIC_NUMBER**2], dtype=torch.float64)) % 1
    directions_HF2 = F.normalize(torch.erfinv(2 * uniform - 1), dim=-1).view(config.heads, pair_count, 2)
    return (directions_HF2 * _MAX_GOLDEN_FREQUENCY ** torch.linspace(0, 1, pair_count)[:, None]).float()


def _make_axial_frequencies(config: EncoderConfig) -> Tensor:
    """The first half of the pairs encodes y, and the second half x."""
    pair_count = config.head_width // 4
    frequencies = 2 * math.pi / config.rotary_base ** (torch.arange(pair_count) / pair_count)
    return torch.block_diag(frequencies[:, None], frequencies[:, None]).repeat(config.heads, 1, 1)
