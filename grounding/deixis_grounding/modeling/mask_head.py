"""The mask head: a dynamic kernel per instance applied to an upsampled feature map, plus a coarse shape in its box."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.data.packing import stitch_tiles
from deixis_core.nn.layers.linear import Linear
from deixis_grounding.config import MASK_CELLS_PER_PATCH, HeadConfig
from deixis_grounding.modeling.neck import normalize_pixels
from deixis_vlm.position_features import get_cell_centers

_SHAPE_SIDE = 8


class MaskHead(nn.Module):
    def __init__(self, feature_width: int, patch_size: int, config: HeadConfig) -> None:
        super().__init__()
        width = config.mask_width
        self._cell_pixels = -(-patch_size // MASK_CELLS_PER_PATCH)
        self.coarse = Linear(feature_width, 4 * width)
        self.detail = nn.Conv2d(3, width, self._cell_pixels, stride=self._cell_pixels)
        self.blend = nn.Conv2d(width, width, 3, padding=1)
        self.refine = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(config.mask_layers - 1))
        self.kernel = Linear(config.width, width, std=0.3 / config.width**0.5)
        self.shape = Linear(config.width, _SHAPE_SIDE**2, std=0)

    def forward(self, pixel_values: Tensor, features_BYXC: Tensor, states_BSC: Tensor, boxes_BS4: Tensor) -> Tensor:
        """Return the mask logits of S instances per image, of shape (B, S, 4Y, 4X).

        They cover the whole image, but are meaningful only inside the instance's box.
        """
        size = [MASK_CELLS_PER_PATCH * side for side in features_BYXC.shape[1:3]]
        detail_BCYX = self.detail(normalize_pixels(pixel_values, [side * self._cell_pixels for side in size]))
        coarse_BCYX = stitch_tiles(self.coarse(features_BYXC).unflatten(3, (2, 2, -1)))
        # Autocast would run the interpolation, and so the whole map, in float32.
        with torch.autocast(pixel_values.device.type, enabled=False):
            x_BCYX = F.interpolate(coarse_BCYX, size, mode="bilinear") + detail_BCYX
        for convolution in (self.blend, *self.refine):
            x_BCYX = x_BCYX + convolution(F.gelu(x_BCYX))
        dynamic_BSYX = (self.kernel(states_BSC) @ x_BCYX.flatten(2)).unflatten(2, size)
        x1, y1, x2, y2 = boxes_BS4.unbind(2)
        rows, columns = _make_interpolation_matrix(y1, y2, size[0]), _make_interpolation_matrix(x1, x2, size[1])
        shapes = self.shape(states_BSC).unflatten(2, (_SHAPE_SIDE, _SHAPE_SIDE))
        return (dynamic_BSYX + rows @ shapes @ columns.mT).float()


def _make_interpolation_matrix(low_BS: Tensor, high_BS: Tensor, cells: int) -> Tensor:
    """Return linear interpolation weights from the shape's samples, which span `low_BS` to `high_BS`, to the cells."""
    offsets_BSY = get_cell_centers(cells, low_BS.device) - low_BS[..., None]
    fractions_BSY = (offsets_BSY / (high_BS - low_BS).clamp(min=1e-4)[..., None]).clamp(0, 1)
    samples = torch.arange(_SHAPE_SIDE, device=low_BS.device)
    return (1 - (fractions_BSY[..., None] * (_SHAPE_SIDE - 1) - samples).abs()).relu()
