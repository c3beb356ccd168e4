"""The region head's neck, which merges the backbone's feature maps into one."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.nn.attention import DenseAttention
from deixis_core.nn.block import Block
from deixis_core.nn.config import BlockConfig
from deixis_core.nn.layers.linear import Linear
from deixis_core.nn.layers.standardizer import Standardizer
from deixis_grounding.config import HeadConfig
from deixis_vlm.position_features import POSITION_COLOR_WIDTH, compute_position_color

_ATTENTION_HEAD_WIDTH = 64
_STEM_STRIDE = 16
_STEM_NORM_GROUPS = 8


class Neck(nn.Module):
    """Sums projections of the feature maps named in `feature_widths`, then applies convolutions and self-attention."""

    def __init__(self, feature_widths: Mapping[str, int], config: HeadConfig) -> None:
        super().__init__()
        width, std = config.width, sum(feature_widths.values()) ** -0.5
        self.standardizers = nn.ModuleDict({name: Standardizer(n) for name, n in feature_widths.items()})
        self.inputs = nn.ModuleDict({name: Linear(n, width, std=std) for name, n in feature_widths.items()})
        self.position_color = Linear(POSITION_COLOR_WIDTH, width, std=0.3 * POSITION_COLOR_WIDTH**-0.5)
        self.stem = PixelStem(width) if config.pixel_stem else None
        self.blocks = nn.Sequential(*(_ConvBlock(width, dilation=1 + layer % 2) for layer in range(config.neck_layers)))
        self.norm = nn.LayerNorm(width)
        block = BlockConfig.make_standard(width, math.gcd(width, _ATTENTION_HEAD_WIDTH), 2 * width)
        self.attention_blocks = nn.ModuleList(Block(block) for _ in range(config.neck_blocks))

    def standardize_features(self, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the feature maps that the neck reads, with zero mean and unit variance in each channel."""
        return {name: standardizer(features[name]) for name, standardizer in self.standardizers.items()}

    def forward(self, pixel_values: Tensor, standardized: Mapping[str, Tensor]) -> Tensor:
        """Return a feature map of shape (B, Y, X, width), given the result of `standardize_features`."""
        grid = next(iter(standardized.values())).shape[1:3]
        x_BYXC = self.position_color(compute_position_color(pixel_values, grid)).float().unflatten(1, grid)
        for name, projection in self.inputs.items():
            x_BYXC = x_BYXC + projection(standardized[name])
        x_BNC = self.blocks(x_BYXC + self.stem(pixel_values, grid) if self.stem else x_BYXC).flatten(1, 2)
        for block in self.attention_blocks:
            x_BNC, _ = block(x_BNC, DenseAttention())
        return self.norm(x_BNC).unflatten(1, grid)


class _ConvBlock(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Conv2d(width, width // 2, 3, padding=dilation, dilation=dilation)
        self.out = Linear(width // 2, width, std=0)

    def forward(self, x_BYXC: Tensor) -> Tensor:
        mixed_BCYX = self.mix(self.norm(x_BYXC).permute(0, 3, 1, 2))
        return x_BYXC + self.out(F.gelu(mixed_BCYX.permute(0, 2, 3, 1)))


class PixelStem(nn.Module):
    """Four convolutions on the pixels, which locate the edges of objects smaller than a patch. It starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        convolutions = [
            nn.Conv2d(3, 32, 4, stride=4),
            nn.Conv2d(32, 64, 3, stride=2, padding=1),
            nn.Conv2d(64, 64, 3, padding=1),
            nn.Conv2d(64, 128, 3, stride=2, padding=1),
        ]
        self.layers = nn.Sequential(
            *(
                nn.Sequential(conv, nn.GroupNorm(_STEM_NORM_GROUPS, conv.out_channels), nn.GELU())
                for conv in convolutions
            )
        )
        self.out = Linear(convolutions[-1].out_channels, width, std=0)

    def forward(self, pixel_values: Tensor, grid: tuple[int, ...]) -> Tensor:
        """Return a feature map of shape (B, Y, X, width)."""
        images = normalize_pixels(pixel_values, [side * _STEM_STRIDE for side in grid])
        return self.out(self.layers(images).permute(0, 2, 3, 1))


def normalize_pixels(pixel_values: Tensor, size: list[int]) -> Tensor:
    """Scale uint8 images to [-2, 2), resized to (height, width) `size`, in channels-last memory format."""
    images = pixel_values.contiguous(memory_format=torch.channels_last).float() / 64 - 2
    return images if list(images.shape[2:]) == size else F.interpolate(images, size, mode="bilinear")
