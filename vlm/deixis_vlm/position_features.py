"""Fixed encodings of positions and colors, which queries refer to and pretrained features hardly represent."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_OCTAVES = 4
_COLOR_CELLS = 2
FOURIER_WIDTH = 1 + 2 * _OCTAVES
POSITION_COLOR_WIDTH = 2 * FOURIER_WIDTH + 3 * _COLOR_CELLS**2


def compute_fourier_features(values: Tensor) -> Tensor:
    """Expand each value in [0, 1] of the last dimension to `FOURIER_WIDTH` channels of about unit variance."""
    angles = values[..., None] * (math.pi * 2 ** torch.arange(_OCTAVES, device=values.device))
    return torch.cat([4 * values[..., None] - 2, angles.sin(), angles.cos()], dim=-1).flatten(-2)


def get_cell_centers(count: int, device: torch.device) -> Tensor:
    """Return the centers of `count` equal cells that cover [0, 1]."""
    return (torch.arange(count, device=device) + 0.5) / count


def get_patch_centers(grid: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the x and y of each patch of a (rows, columns) grid as fractions of the image, of shape (N, 2)."""
    ys, xs = (get_cell_centers(count, device) for count in grid)
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=2).flatten(0, 1)


def compute_position_color(pixel_values: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Return each patch's position and the mean colors of its quadrants, of shape (B, N, POSITION_COLOR_WIDTH)."""
    rows, columns = grid
    colors = F.adaptive_avg_pool2d(pixel_values.float(), (rows * _COLOR_CELLS, columns * _COLOR_CELLS)) / 255
    # Hue is a small difference between the channels, so that difference is amplified more than the brightness.
    colors = 4 * (colors - 0.5) + 6 * (colors - colors.mean(1, keepdim=True))
    colors_BNC = colors.unflatten(3, (columns, -1)).unflatten(2, (rows, -1)).permute(0, 2, 4, 1, 3, 5)
    positions_NC = compute_fourier_features(get_patch_centers(grid, pixel_values.device))
    return torch.cat([positions_NC.expand(len(colors), -1, -1), colors_BNC.flatten(3).flatten(1, 2)], dim=2)


def compute_token_positions(position: Tensor, width: int) -> Tensor:
    """Return sinusoidal embeddings of integer token positions, with a new last dimension of `width`."""
    angles = position[..., None] * 100 ** -torch.linspace(0, 1, width // 2, device=position.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1) / 2
