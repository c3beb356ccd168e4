"""The vision transformer. Each image's tokens are its prefix (class token and registers), then its patches."""

from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from deixis_core.data.images import Grid
from deixis_core.data.packing import ImagePack
from deixis_core.device import move_to_device
from deixis_core.nn.attention import SegmentAttention
from deixis_core.nn.block import Block, make_norm
from deixis_core.nn.config import EncoderConfig
from deixis_core.nn.layers.linear import Linear
from deixis_core.nn.rope import RotaryEmbedding


class TokenLayout:
    """The positions of each image's tokens in a packed (T, D) sequence."""

    def __init__(self, pack: ImagePack, prefix_tokens: int) -> None:
        self.pack, self._prefix_tokens = pack, prefix_tokens
        self.pattern = SegmentAttention([prefix_tokens + count for count in pack.patches.lengths], pack.device)
        self.tokens = self.pattern.segments

    @cached_property
    def patch_index(self) -> Tensor:
        """The (P,) token index of each patch."""
        patches = self.pack.patches
        return self.tokens.starts[patches.row_index] + self._prefix_tokens + patches.position

    def select_patches(self, x_TD: Tensor) -> Tensor:
        """Return the (P, D) patch tokens."""
        return x_TD.index_select(0, self.patch_index) if self._prefix_tokens else x_TD

    def select_prefix(self, x_TD: Tensor) -> Tensor:
        """Return the (B, prefix tokens, D) class token and registers."""
        return x_TD[self.tokens.starts[:, None] + torch.arange(self._prefix_tokens, device=x_TD.device)]

    def pool_summary(self, x_TD: Tensor) -> Tensor:
        """Return the (B, D) class token, or the mean patch if there is no prefix."""
        return self.select_prefix(x_TD)[:, 0] if self._prefix_tokens else self.tokens.average_rows(x_TD.float())


class Encoder(nn.Module):
    """`forward` encodes a pack of images of any sizes. For a dense batch, use `embed_batch` and `get_rope`."""

    pixel_scale: Tensor
    pixel_shift: Tensor

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.patch_projection = Linear(3 * config.patch_size**2, config.width, std=0.02, bias=config.bias)
        self.prefix = nn.Parameter(torch.randn(config.prefix_tokens, config.width) * 0.02)
        is_learned, side = config.positions == "learned", config.position_grid
        self.position_table = nn.Parameter(torch.randn(side, side, config.width) * 0.02) if is_learned else None
        self.rotary = None if is_learned else RotaryEmbedding(config)
        dense_config = config.model_copy(update={"experts": None})
        self.blocks = nn.ModuleList(
            Block(dense_config if depth < config.dense_layers else config, depth) for depth in range(config.layers)
        )
        self.norm = make_norm(config, final=True)
        mean, std = torch.tensor([config.pixel_mean, config.pixel_std]).repeat(1, config.patch_size**2)
        self.register_buffer("pixel_scale", 1 / (255 * std), persistent=False)
        self.register_buffer("pixel_shift", -mean / std, persistent=False)

    def embed_batch(self, pixel_values: Tensor) -> Tensor:
        """Embed uint8 (B, 3, height, width) images as (B, prefix + patches, D) tokens, with patches in row order.

        Both sides must be multiples of the patch size. Only the first call at a size copies from the host.
        """
        size = self.config.patch_size
        patches_BYXhwC = pixel_values.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(0, 2, 4, 3, 5, 1)
        return self._add_positions(self._embed_patches(patches_BYXhwC.flatten(3)))

    def get_rope(self, grid: Grid) -> Tensor | None:
        """Return the blocks' `rope` argument for images of `grid` (rows, columns), or None with learned positions."""
        if self.rotary is None:
            return None
        return self.rotary(self.rotary.get_coordinates(grid, len(self.prefix), self.prefix.device))

    def make_layout(self, pack: ImagePack) -> TokenLayout:
        return TokenLayout(pack, self.config.prefix_tokens)

    def forward(self, layout: TokenLayout) -> Tensor:
        """Return the (T, D) features of `layout.pack`."""
        return self.encode_tokens(self.embed_pack(layout), layout)

    def embed_pack(self, layout: TokenLayout) -> Tensor:
        """Return the (T, D) input of the first block."""
        x_PD = self._embed_patches(layout.pack.pixels.flatten(1))
        runs = [self._add_positions(x_BYXD).flatten(0, 1) for (x_BYXD,) in layout.pack.split_by_grid(x_PD)]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def run_blocks(self, x_TD: Tensor, layout: TokenLayout, blocks: slice) -> Tensor:
        """Run a slice of the blocks on packed tokens."""
        rope, grids = None, layout.pack.grids
        if self.rotary is not None:
            # Built on the host, because a pack may have dozens of grids and each would launch several kernels.
            by_grid = {grid: self.rotary.get_coordinates(grid, len(self.prefix), "cpu") for grid in set(grids)}
            rope = self.rotary(move_to_device(torch.cat([by_grid[grid] for grid in grids]), x_TD.device))
        for block in list(self.blocks)[blocks]:
            x_TD, _ = block(x_TD, layout.pattern, rope)
        return x_TD

    def encode_tokens(self, x_TD: Tensor, layout: TokenLayout, start_layer: int = 0) -> Tensor:
        """Return the final (T, D) features, given the input of block `start_layer`."""
        return self.norm(self.run_blocks(x_TD, layout, slice(start_layer, None)))

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        normalized = torch.addcmul(self.pixel_shift, pixels.float(), self.pixel_scale)
        return self.patch_projection(normalized).to(self.prefix.dtype)

    def _add_positions(self, x_BYXD: Tensor) -> Tensor:
        """Add the learned position embeddings, if any, and prepend the prefix tokens."""
        x_BND = x_BYXD.flatten(1, 2)
        if self.position_table is not None:
            x_BND = x_BND + self._resize_positions(self.position_table, (x_BYXD.shape[1], x_BYXD.shape[2]))
        return torch.cat([self.prefix.expand(x_BND.shape[0], -1, -1), x_BND], dim=1) if len(self.prefix) else x_BND

    def _resize_positions(self, table_YXD: Tensor, grid: Grid) -> Tensor:
        # Resizing is linear and separable, so two small matmuls are much faster than interpolating each channel.
        options = self.config.position_resize, self.config.position_antialias, table_YXD.device
        rows, columns = (get_resize_matrix(len(table_YXD), side, *options).to(table_YXD.dtype) for side in grid)
        with torch.autocast(table_YXD.device.type, enabled=False):
            return (columns @ (rows @ table_YXD.flatten(1)).unflatten(1, table_YXD.shape[1:])).flatten(0, 1)


# Entries are never evicted, because a CUDA graph may hold their addresses.
@cache
def get_resize_matrix(input_size: int, output_size: int, mode: str, antialias: bool, device: torch.device) -> Tensor:
    """Return the float32 (output_size, input_size) matrix that applies `F.interpolate` along one axis."""
    # The cached tensor must be a real one that autograd accepts, even if the first caller is tracing or inferring.
    with _disable_current_modes(), torch.inference_mode(False):
        identity = torch.eye(input_size, dtype=torch.float64)[None, None]
        matrix = F.interpolate(identity, (output_size, input_size), mode=mode, antialias=antialias)[0, 0]
        return move_to_device(matrix.float(), device)
