"""A packed batch: the patches of images of any size, concatenated without padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from deixis_core.data.images import Grid
from deixis_core.device import move_to_device
from deixis_core.nn.ragged import Ragged


@dataclass(frozen=True)
class ImagePack:
    pixels: Tensor
    """uint8, of shape (P, patch size, patch size, 3). Each image's patches are in row-major order."""
    grids: tuple[Grid, ...]
    """The number of patch rows and columns of each image."""

    @classmethod
    def from_images(cls, images: Sequence[np.ndarray], patch_size: int) -> "ImagePack":
        """Pack uint8 (height, width, 3) arrays whose sides are multiples of `patch_size`."""
        grids = tuple((image.shape[0] // patch_size, image.shape[1] // patch_size) for image in images)
        sizes = [rows * columns for rows, columns in grids]
        shape = sum(sizes), patch_size, patch_size, 3
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=torch.cuda.is_initialized())
        for image, (rows, columns), patches in zip(images, grids, np.split(pixels.numpy(), np.cumsum(sizes))):
            lines = image.reshape(rows, patch_size, columns, 3 * patch_size)
            patches.reshape(rows, columns, patch_size, -1)[:] = lines.swapaxes(1, 2)
        return cls(pixels, grids)

    @property
    def device(self) -> torch.device:
        return self.pixels.device

    @cached_property
    def patches(self) -> Ragged:
        """The layout with one row of patches per image."""
        return Ragged([rows * columns for rows, columns in self.grids], self.device)

    def to(self, device: torch.device) -> "ImagePack":
        return replace(self, pixels=move_to_device(self.pixels, device))

    def normalize_pixels(self, mean: Sequence[float], std: Sequence[float]) -> Tensor:
        """Return one float32 row per patch, ordered (row, column, channel). `mean` and `std` are for 0 to 1 RGB."""
        means, stds = move_to_device(torch.tensor([mean, std]).repeat(1, self.pixels.shape[1] ** 2), self.device)
        return torch.addcmul(-means / stds, self.pixels.flatten(1).float(), 1 / (255 * stds))

    def split_by_grid(self, *per_patch: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Split (P, ...) tensors into runs of images with equal grids, each of shape (B, Y, X, ...)."""
        shapes = [(len(list(run)), *grid) for grid, run in groupby(self.grids)]
        sizes = [count * rows * columns for count, rows, columns in shapes]
        for shape, *parts in zip(shapes, *(tensor.split(sizes) for tensor in per_patch)):
            yield tuple(part.unflatten(0, shape) for part in parts)


def stitch_tiles(tiles_BYXhwC: Tensor) -> Tensor:
    """Join a grid of tiles into (B, C, Y * h, X * w) images in channels-last memory format."""
    return tiles_BYXhwC.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
