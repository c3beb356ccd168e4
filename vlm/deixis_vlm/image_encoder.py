"""The image half of the VLM: the backbone, its intermediate features and its teacher heads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.nn.attention import DenseAttention
from deixis_core.nn.block import Block, KeysValues
from deixis_core.nn.encoder import Encoder
from deixis_vlm.config import FusionConfig
from deixis_vlm.position_features import compute_position_color
from deixis_vlm.windows import WindowLayout

FINAL_LAYER = "student"
"""The name of the encoder's output among the features. No teacher may have this name."""
_OVERVIEW_WEIGHT = 0.5


class ImageFeatures(NamedTuple):
    """The encoded images of a batch. They do not depend on any text.

    Attributes:
        patches: Feature maps of shape (B, Y, X, C), under the names of `Vlm.feature_widths`.
        keys_values: The attention keys and values that text attends to, one pair for each fusion block.
        embeddings_BNE: The unit-length SigLIP embedding of each single patch, if it was requested.
    """

    patches: dict[str, Tensor]
    keys_values: list[KeysValues]
    embeddings_BNE: Tensor | None = None


class ImageEncoder(nn.Module):
    """All modules of the VLM that an image passes through.

    Args:
        encoder: The vision transformer.
        fusion: Which layers are frozen and which are read.
        heads: The frozen heads that predict each distillation teacher's features.
        aligned_head: The name of the head whose features are aligned with the text embeddings, if there is one.
    """

    position_color: nn.Module | None

    def __init__(
        self, encoder: Encoder, fusion: FusionConfig, heads: Mapping[str, nn.Module], aligned_head: str | None
    ) -> None:
        super().__init__()
        self.encoder, self.fusion, self.aligned_head, self.position_color = encoder, fusion, aligned_head, None
        self.heads: Any = nn.ModuleDict(heads).requires_grad_(False)

    @property
    def fusion_blocks(self) -> list[Block]:
        """The blocks above the frozen layers, through which text also passes."""
        return list(self.encoder.blocks)[self.fusion.frozen_layers :]  # type: ignore[return-value]

    def run_frozen_layers(self, pixel_values: Tensor) -> list[Tensor]:
        """Return the tokens after each frozen layer in `fusion.taps`, and then after the last frozen layer."""
        if windows := self._get_windows(pixel_values):
            pixel_values = windows.split_images(pixel_values)
        x_BTD, rope = self.encoder.embed_batch(pixel_values), self.encoder.get_rope(self._get_grid(pixel_values))
        intermediate = []
        for layer, block in enumerate(list(self.encoder.blocks)[: self.fusion.frozen_layers], 1):
            x_BTD, _ = block(x_BTD, DenseAttention(), rope)
            if layer in self.fusion.taps:
                intermediate.append(x_BTD)
        return [*intermediate, x_BTD]

    def encode_images(
        self, pixel_values: Tensor, frozen: Sequence[Tensor] | None = None, blocks: Iterable[nn.Module] | None = None
    ) -> ImageFeatures:
        """Return the features of the final layer and of the layers in `fusion.taps`.

        Args:
            pixel_values: uint8 RGB images of shape (B, 3, H, W), with sides that are multiples of the patch size.
            frozen: The result of `run_frozen_layers`, if the caller has it.
            blocks: A fine-tuned copy of `fusion_blocks` to run in their place.
        """
        *intermediate, x_BTD = self.run_frozen_layers(pixel_values) if frozen is None else frozen
        x_BTD, prefix = x_BTD.float(), self.encoder.config.prefix_tokens
        windows, grid = self._get_windows(pixel_values), self._get_grid(pixel_values)
        input_grid = (windows.window_side, windows.window_side) if windows else grid
        if self.position_color is not None:
            inputs = windows.split_images(pixel_values) if windows else pixel_values
            x_BTD = x_BTD + F.pad(self.position_color(compute_position_color(inputs, input_grid)), (0, 0, prefix, 0))
        rope, keys_values = self.encoder.get_rope(input_grid), []
        for layer, block in enumerate(blocks or self.fusion_blocks, self.fusion.frozen_layers + 1):
            x_BTD, pair = block(x_BTD, DenseAttention(), rope)
            keys_values.append(pair)
            if layer in self.fusion.taps:
                intermediate.append(x_BTD)
        tokens = {FINAL_LAYER: self.encoder.norm(x_BTD)}
        tokens |= {f"layer{layer}": x for layer, x in zip(self.fusion.taps, intermediate, strict=True)}
        if windows:
            # Intermediate layers are read for their detail, so they take nothing from the overview.
            tokens = {n: windows.merge_features(x, _OVERVIEW_WEIGHT * (n == FINAL_LAYER)) for n, x in tokens.items()}
            keys_values = [KeysValues(*(self._merge_context(windows, x) for x in pair)) for pair in keys_values]
        patches = {name: (x[:, prefix:] if prefix else x).unflatten(1, grid) for name, x in tokens.items()}
        return ImageFeatures(patches, keys_values)

    def add_teacher_features(self, features: ImageFeatures, *, embed_patches: bool) -> ImageFeatures:
        """Return `features` with each teacher head's output and, with `embed_patches`, the patch embeddings."""
        final_BYXD, embeddings_BNE = features.patches[FINAL_LAYER], None
        predicted = {name: head.project_tokens(final_BYXD) for name, head in self.heads.items()}
        if embed_patches and self.aligned_head:
            aligned_BNC = predicted[self.aligned_head].flatten(1, 2)
            embeddings_BNE = F.normalize(self.heads[self.aligned_head].pooler.embed_tokens(aligned_BNC), dim=2)
        return ImageFeatures(features.patches | predicted, features.keys_values, embeddings_BNE)

    def _merge_context(self, windows: WindowLayout, x: Tensor) -> Tensor:
        return windows.select_overview(x) if self.fusion.fuse_overview else windows.merge_features(x, _OVERVIEW_WEIGHT)

    def _get_grid(self, pixel_values: Tensor) -> tuple[int, int]:
        patch_size = self.encoder.config.patch_size
        return pixel_values.shape[2] // patch_size, pixel_values.shape[3] // patch_size

    def _get_windows(self, pixel_values: Tensor) -> WindowLayout | None:
        if self.encoder.config.prefix_tokens:
            return None
        return WindowLayout.from_sides(self._get_grid(pixel_values)[0], self.fusion.window)
