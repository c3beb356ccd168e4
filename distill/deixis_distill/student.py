"""The student: an encoder with one projection head per teacher."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor, nn

from deixis_core.data.batching import batch_by_tokens
from deixis_core.data.config import Resolution
from deixis_core.data.images import ImageSource, is_image_batch, load_for_resolution
from deixis_core.data.packing import ImagePack
from deixis_core.data.prefetch import prefetch_map
from deixis_core.device import get_inference_dtype, make_autocast
from deixis_core.errors import UserError
from deixis_core.nn.encoder import Encoder, TokenLayout
from deixis_core.pretrained.vision import VitFeatures
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.serialization.model_io import SerializableModel
from deixis_distill.config import StudentConfig
from deixis_distill.heads import TeacherHead


@dataclass(frozen=True)
class Features:
    """One image's float32 features. The keys are "student" (the encoder's output) and each teacher's name."""

    summary: dict[str, np.ndarray]
    """Arrays of shape (width,)."""
    patches: dict[str, np.ndarray]
    """Arrays of shape (rows, columns, width)."""


class Student(SerializableModel):
    KIND = "student"
    config: StudentConfig

    def __init__(self, config: StudentConfig, encoder: Encoder | None = None) -> None:
        super().__init__()
        self.config = config
        self.encoder = encoder or Encoder(config.encoder)
        self.heads = nn.ModuleDict({name: TeacherHead(config.encoder.width, h) for name, h in config.heads.items()})

    @classmethod
    def _build_modules(cls, directory: ModelDirectory) -> Self:
        return cls(directory.parse_config(StudentConfig))

    def get_head(self, name: str) -> TeacherHead:
        head = self.heads[name]
        assert isinstance(head, TeacherHead)
        return head

    def forward(self, pack: ImagePack) -> dict[str, VitFeatures]:
        """Return the features of a batch, under "student" and under each teacher's name."""
        layout = self.encoder.make_layout(pack)
        x_TD = self._encode_layout(layout)
        own = VitFeatures(layout.pool_summary(x_TD), layout.select_patches(x_TD), layout.select_prefix(x_TD)[:, 1:])
        return {"student": own} | {name: head(x_TD, layout) for name, head in self.heads.items()}

    def _encode_layout(self, layout: TokenLayout) -> Tensor:
        return self.encoder(layout)

    @torch.no_grad()
    def infer(self, pack: ImagePack) -> dict[str, VitFeatures]:
        """Run `forward` without gradients, in the device's inference dtype."""
        with make_autocast(pack.device, get_inference_dtype(pack.device)):
            return self(pack)

    @overload
    def embed(self, image: ImageSource, min_pixels: int | None = ..., max_pixels: int | None = ...) -> Features: ...

    @overload
    def embed(
        self, image: list[ImageSource], min_pixels: int | None = ..., max_pixels: int | None = ...
    ) -> list[Features]: ...

    def embed(
        self, image: Any, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> Features | list[Features]:
        """Return the features of an image, or of each image in a list.

        Args:
            image: A path, bytes, a PIL image, an RGB array or a CHW tensor; or an iterable or a 4-D batch of them.
            min_pixels: Smaller images are enlarged to this area. The default is the training value.
            max_pixels: Larger images are reduced to this area. The default is the training value.
        """
        if not is_image_batch(image):
            return self.embed([image], min_pixels, max_pixels)[0]
        patch_size, resolution = self.config.encoder.patch_size, self.get_resolution(min_pixels, max_pixels)
        pixels = prefetch_map(lambda source: load_pixels(source, patch_size, resolution), image)
        return [features for _, features in self.embed_pixels(pixels)]

    def get_resolution(self, min_pixels: int | None = None, max_pixels: int | None = None) -> Resolution:
        """Return the training resolution, with the given bounds on the area replaced."""
        trained = self.config.resolution
        max_pixels = max(trained.max_pixels, min_pixels or 0) if max_pixels is None else max_pixels
        min_pixels = min(trained.min_pixels, max_pixels) if min_pixels is None else min_pixels
        if not 0 <= min_pixels <= max_pixels or max_pixels == 0:
            raise UserError(f"min_pixels ({min_pixels}) must be between 0 and a positive max_pixels ({max_pixels}).")
        return Resolution(min_pixels=min_pixels, max_pixels=max_pixels, square=trained.square)

    def embed_pixels(self, images: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Features]]:
        """Yield each array from `load_pixels` with its features, which are computed in batches."""
        patch_size = self.config.encoder.patch_size
        for batch in batch_by_tokens(images, lambda pixels: pixels.size // (3 * patch_size**2)):
            pack = ImagePack.from_images(batch, patch_size).to(self.encoder.prefix.device)
            results = [Features({}, {}) for _ in batch]
            for name, (summary_BC, patches_PC, _) in self.infer(pack).items():
                summaries, patch_maps = summary_BC.float().cpu(), patches_PC.float().cpu().split(pack.patches.lengths)
                for features, grid, summary, patches in zip(results, pack.grids, summaries, patch_maps):
                    features.summary[name], features.patches[name] = summary.numpy(), patches.unflatten(0, grid).numpy()
            yield from zip(batch, results)


def load_pixels(source: ImageSource, patch_size: int, resolution: Resolution) -> np.ndarray:
    """Return an image as a uint8 array (height, width, 3) whose sides are multiples of `patch_size`."""
    return load_for_resolution(source, patch_size, resolution).to_pixels(patch_size)
