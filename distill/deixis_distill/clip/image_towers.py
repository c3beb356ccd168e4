"""Image towers. Each maps uint8 images of shape (images, side, side, 3) to embeddings of shape (images, width)."""

import numpy as np
from PIL import Image
from torch import Tensor, nn

from deixis_core.data.config import Resolution
from deixis_core.data.images import ImageSource, load_for_resolution
from deixis_core.data.packing import ImagePack
from deixis_core.device import move_to_device
from deixis_core.nn.config import EncoderConfig, PoolerConfig
from deixis_core.nn.encoder import Encoder
from deixis_core.nn.layers.linear import Linear
from deixis_core.nn.pooler import Pooler
from deixis_core.pretrained import hub
from deixis_distill.clip.config import ImageSpec
from deixis_distill.clip.tower import Tower
from deixis_distill.heads import concat_class_and_mean
from deixis_distill.open_clip_models import build_open_clip


def decode_image(source: ImageSource, side: int) -> Image.Image:
    """Decode an image with enough pixels for a square crop of this side length."""
    return load_for_resolution(source, 1, Resolution(min_pixels=0, max_pixels=2 * side**2)).image


def resize_and_crop(image: Image.Image, spec: ImageSpec) -> np.ndarray:
    """Apply the model's resize and center crop in one resampling step, and return a (size, size, 3) array."""
    side, box = spec.size, (0.0, 0.0, float(image.width), float(image.height))
    if spec.resize_mode == "shortest":
        resized = [max(side, int(side * length / min(image.size))) for length in image.size]
        (left, top), (scale_x, scale_y) = (round((n - side) / 2) for n in resized), np.divide(image.size, resized)
        box = (left * scale_x, top * scale_y, min((left + side) * scale_x, box[2]), min((top + side) * scale_y, box[3]))
    return np.asarray(image.resize((side, side), Image.Resampling[spec.interpolation.upper()], box))


class ImageTower(Tower):
    spec: ImageSpec

    @classmethod
    def build(cls, spec: ImageSpec, width: int) -> "ImageTower":
        classes = {"encoder": EncoderTower, "open_clip": OpenClipImageTower, "clip": ClipImageTower}
        return classes[spec.kind](spec, width)

    def collate_items(self, items: list[np.ndarray]) -> Tensor:
        return move_to_device(np.stack(items), self.device)

    def make_example(self) -> np.ndarray:
        return np.zeros((self.spec.size, self.spec.size, 3), np.uint8)

    def normalize_pixels(self, pixels_BYX3: Tensor) -> Tensor:
        mean, std = move_to_device([self.spec.mean, self.spec.std], pixels_BYX3.device)
        return ((pixels_BYX3 / 255 - mean) / std).permute(0, 3, 1, 2)


class EncoderTower(ImageTower):
    """A Deixis encoder, followed by SigLIP's pooling head, or by a projection of the class token and the mean patch.

    A student of a SigLIP can have both. The pooling head then reads patches that `patch_map` maps to the teacher's.
    """

    def __init__(self, spec: ImageSpec, width: int) -> None:
        super().__init__(spec, Encoder(config := EncoderConfig(**spec.settings["encoder"])))
        pooler = spec.settings.get("pooler")
        self.pooler = Pooler(width, PoolerConfig(**pooler)) if pooler else None
        self.head = Linear(2 * config.width, width) if config.class_token else None
        self.patch_map = Linear(config.width, width) if pooler and config.class_token else None

    @property
    def projection(self) -> nn.Linear | None:
        return self.head

    def get_head_layers(self) -> list[nn.Linear]:
        return [layer for layer in (self.head, self.patch_map) if layer]

    def to_feature_maps(self, x_TD: Tensor) -> Tensor:
        """Reshape the encoder's patch tokens to (images, width, rows, columns)."""
        prefix, side = self.network.config.prefix_tokens, self.spec.size // self.network.config.patch_size
        return x_TD.unflatten(0, (-1, prefix + side**2))[:, prefix:].mT.unflatten(2, (side, side)).float()

    def forward(self, pixels_BYX3: Tensor) -> Tensor:
        patch = self.network.config.patch_size
        tiles = pixels_BYX3.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).transpose(2, 3)
        layout = self.network.make_layout(ImagePack(tiles.flatten(0, 2), (tiles.shape[1:3],) * len(tiles)))
        x_TD = self.network(layout)
        if self.head is None:
            assert self.pooler is not None
            return self.pooler(x_TD, layout.tokens)
        embeddings_BC = self.head(concat_class_and_mean(x_TD, layout))
        if self.pooler and self.patch_map:
            pooled_BC = self.pooler(self.patch_map(layout.select_patches(x_TD)), layout.pack.patches)
            embeddings_BC = embeddings_BC + nn.functional.normalize(pooled_BC) * pooled_BC.shape[1] ** 0.5
        return embeddings_BC


class OpenClipImageTower(ImageTower):
    """An open_clip image tower, which may wrap a timm model."""

    def __init__(self, spec: ImageSpec, width: int) -> None:
        super().__init__(spec, build_open_clip(width, spec.settings).visual)

    @property
    def projection(self) -> nn.Linear | None:
        return getattr(getattr(self.network, "head", None), "proj", None)

    def forward(self, pixels_BYX3: Tensor) -> Tensor:
        return self.network(self.normalize_pixels(pixels_BYX3))


class ClipImageTower(ImageTower):
    def __init__(self, spec: ImageSpec, width: int) -> None:
        from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

        config = CLIPVisionConfig(**hub.remove_unsafe_keys(spec.settings) | {"projection_dim": width})
        super().__init__(spec, CLIPVisionModelWithProjection(config))

    def forward(self, pixels_BYX3: Tensor) -> Tensor:
        return self.network(pixel_values=self.normalize_pixels(pixels_BYX3)).image_embeds
