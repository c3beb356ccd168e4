"""Windowed encoding of square images that are much larger than the encoder's pretraining size.

Interpolating a ViT's position embeddings over many more patches blurs small objects. So the image is encoded as
windows of about the pretraining size, which keep the detail, plus one downscaled overview, which gives the context.
The cost grows linearly with the image area.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from deixis_core.nn.encoder import get_resize_matrix

# Both are multiples of the configured window side. Below the first, an image is too small for two windows per side.
_MIN_IMAGE_SIDE, _MAX_WINDOW_SIDE = 1.7, 1.125


@dataclass(frozen=True)
class WindowLayout:
    """A grid of windows over a square image. All values are in patches, and windows overlap where they must."""

    image_side: int
    window_side: int
    starts: tuple[int, ...]

    @classmethod
    def from_sides(cls, image_side: int, pretraining_side: int | None) -> "WindowLayout | None":
        """Return the layout, or None for an image that is small enough to be encoded whole."""
        if pretraining_side is None or image_side < _MIN_IMAGE_SIDE * pretraining_side:
            return None
        count = math.ceil(image_side / (_MAX_WINDOW_SIDE * pretraining_side))
        side = math.ceil(image_side / count)
        return cls(image_side, side, tuple(round(index * (image_side - side) / (count - 1)) for index in range(count)))

    def split_images(self, pixel_values: Tensor) -> Tensor:
        """Return each image's windows, row by row, and then its overview, as a batch of B * (windows + 1) images."""
        patch_size = pixel_values.shape[2] // self.image_side
        side, starts = self.window_side * patch_size, [start * patch_size for start in self.starts]
        windows = [pixel_values[:, :, y : y + side, x : x + side] for y in starts for x in starts]
        overview = _resize_squares(pixel_values, side).round().to(torch.uint8)
        return torch.stack([*windows, overview], dim=1).flatten(0, 1)

    def select_overview(self, features: Tensor) -> Tensor:
        """Return the rows of the overviews from a tensor with one row for each image of `split_images`."""
        return features.unflatten(0, (-1, len(self.starts) ** 2 + 1))[:, -1]

    def merge_features(self, features: Tensor, overview_weight: float) -> Tensor:
        """Stitch the windows' patch features, and blend in the upsampled overview with `overview_weight`.

        `features` has shape (B * (windows + 1), window patches, ...), and the result (B, image patches, ...).
        """
        count, side = len(self.starts), self.window_side
        maps_BWYXC = features.flatten(2).unflatten(1, (side, side)).unflatten(0, (-1, count**2 + 1))
        windows_BWYXC, overview_B1YXC = maps_BWYXC.split([count**2, 1], dim=1)
        merged_BYXC = windows_BWYXC.unflatten(1, (count, count)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        # Where two windows overlap, the earlier one is used.
        for index in range(count - 1, 0, -1):
            if overlap := self.starts[index - 1] + side - self.starts[index]:
                start, end = index * side, index * side + overlap
                merged_BYXC = torch.cat([merged_BYXC[:, :start], merged_BYXC[:, end:]], dim=1)
                merged_BYXC = torch.cat([merged_BYXC[:, :, :start], merged_BYXC[:, :, end:]], dim=2)
        if overview_weight:
            upsampled_BYXC = _resize_maps(overview_B1YXC[:, 0], self.image_side)
            merged_BYXC = merged_BYXC.lerp(upsampled_BYXC.to(merged_BYXC.dtype), overview_weight)
        return merged_BYXC.flatten(1, 2).unflatten(2, features.shape[2:])


def _resize_squares(images_BCYX: Tensor, side: int) -> Tensor:
    weights = get_resize_matrix(images_BCYX.shape[-1], side, "bilinear", True, images_BCYX.device).float()
    with torch.autocast(images_BCYX.device.type, enabled=False):
        return weights @ (images_BCYX.float() @ weights.T)


def _resize_maps(maps_BYXC: Tensor, side: int) -> Tensor:
    weights = get_resize_matrix(maps_BYXC.shape[1], side, "bilinear", True, maps_BYXC.device).to(maps_BYXC.dtype)
    return weights @ (weights @ maps_BYXC.flatten(2)).unflatten(2, maps_BYXC.shape[2:])
