"""Refiners that move the edges of each proposal. Here E is the four edges of a box: left, top, right and bottom."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.data.packing import stitch_tiles
from deixis_core.nn.layers.linear import Linear
from deixis_grounding.modeling.geometry import apply_box_deltas, compute_coverage, get_cell_size, to_center_and_size
from deixis_vlm.position_features import get_cell_centers, get_patch_centers

# The sampling positions along each axis, in half sides from the box's center. Most lie near the edges.
_SAMPLE_OFFSETS = (-1.4, -1.1, -0.85, -0.35, 0.35, 0.85, 1.1, 1.4)
_VOTE_WIDTH = 32
# A patch's attention weight falls by a factor of e over `fraction * box side + patches`, across and along an edge.
_ACROSS_FRACTION, _ACROSS_PATCHES = 0.15, 0.6
_ALONG_FRACTION, _ALONG_PATCHES = 0.1, 0.4
_DELTA_SCALE = 0.1
# Centers the logarithm of a relative size near zero.
_LOG_SIZE_OFFSET = 2


class _Refiner(nn.Module):
    def __init__(self, width: int, output_width: int) -> None:
        super().__init__()
        self.box_features, self.geometry = Linear(width, width), Linear(6, width, std=0.2)
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(Linear(width, 2 * width), nn.GELU(), Linear(2 * width, width, std=0.02))
        self.out_norm = nn.LayerNorm(width)
        self.shift = Linear(width, output_width, std=0)

    def _add_box_features(self, states_BKC: Tensor, boxes_BK4: Tensor, patches_BYXC: Tensor) -> Tensor:
        weights_BKN = F.normalize(compute_coverage(boxes_BK4, patches_BYXC.shape[1:3]), p=1, dim=2)
        log_sizes_BK2 = to_center_and_size(boxes_BK4)[1].log() + _LOG_SIZE_OFFSET
        geometry_BKC = self.geometry(torch.cat([4 * boxes_BK4 - 2, log_sizes_BK2], dim=2))
        return states_BKC + self.box_features(weights_BKN @ patches_BYXC.flatten(1, 2)) + geometry_BKC

    def _predict_deltas(self, x_BKC: Tensor) -> tuple[Tensor, Tensor]:
        states_BKC = self.out_norm(x_BKC + self.mlp(self.norm(x_BKC)))
        return states_BKC, self.shift(states_BKC).float()


class VotingRefiner(_Refiner):
    """Each patch predicts where an edge crosses it. Each edge attends to nearby patches and takes their mean vote.

    A patch is supervised by every edge that crosses it, so tight boxes need fewer images than with regression.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, output_width=8)
        self.query_norm = nn.LayerNorm(width)
        self.queries, self.bandwidth = Linear(width, 4 * _VOTE_WIDTH, std=width**-0.5), Linear(width, 4, std=0)
        self.voters = nn.Sequential(
            Linear(width, width), nn.GELU(), Linear(width, 2 * _VOTE_WIDTH + 8, std=0.5 * width**-0.5)
        )
        self.vote_projection = Linear(4 * _VOTE_WIDTH + 8, width)

    def forward(
        self, states_BKC: Tensor, boxes_BKE: Tensor, patches_BYXC: Tensor, detail_BCYX: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the updated states and boxes."""
        x_BKC = self._add_box_features(states_BKC, boxes_BKE, patches_BYXC)
        grid, device, normed_BKC = patches_BYXC.shape[1:3], x_BKC.device, self.query_norm(x_BKC)
        voters = self.voters(patches_BYXC.flatten(1, 2)).split([_VOTE_WIDTH, _VOTE_WIDTH, 4, 4], dim=2)
        keys_BNd, values_BNd, confidence_BNE, offsets_BNE = voters
        cells_E, sides_BKE = get_cell_size(grid, device).repeat(2), to_center_and_size(boxes_BKE)[1].repeat(1, 1, 2)
        bandwidth_BKE = _ACROSS_FRACTION * sides_BKE + _ACROSS_PATCHES * cells_E
        bandwidth_BKE = bandwidth_BKE * (0.3 * self.bandwidth(normed_BKC).float()).clamp(-3, 3).exp()

        queries_BQd = self.queries(normed_BKC).unflatten(2, (4, -1)).flatten(1, 2) * _VOTE_WIDTH**-0.5
        logits_BKEN = (queries_BQd @ keys_BNd.mT).unflatten(1, (-1, 4)) + confidence_BNE.mT[:, None]
        y_bias_BKEY = _compute_distance_bias(boxes_BKE, bandwidth_BKE, grid[0], axis=1)
        x_bias_BKEX = _compute_distance_bias(boxes_BKE, bandwidth_BKE, grid[1], axis=0)
        bias_BKEN = (y_bias_BKEY[..., None] + x_bias_BKEX[..., None, :]).flatten(3)
        weights_BKEN = (logits_BKEN + bias_BKEN).softmax(3, dtype=torch.float32)

        votes_BEN = (get_patch_centers(grid, device).repeat(1, 2) + offsets_BNE.float() * cells_E / 2).mT
        with torch.autocast(device.type, enabled=False):
            powers_BEN2 = torch.stack([votes_BEN, votes_BEN**2], dim=3)
            mean_BKE, mean_square_BKE = (weights_BKEN.transpose(1, 2) @ powers_BEN2).transpose(1, 2).unbind(3)
        moves_BKE, std_BKE = mean_BKE - boxes_BKE, (mean_square_BKE - mean_BKE**2).clamp(min=1e-6).sqrt()
        # The votes' distance from the edge and their spread indicate the quality of the box.
        uncertainty_BK8 = torch.cat([moves_BKE / bandwidth_BKE, (std_BKE / sides_BKE).log() + _LOG_SIZE_OFFSET], dim=2)
        attended_BKD = (weights_BKEN.flatten(1, 2) @ values_BNd).unflatten(1, (-1, 4)).flatten(2)
        x_BKC = x_BKC + self.vote_projection(torch.cat([attended_BKD, uncertainty_BK8.detach()], dim=2))
        states_BKC, outputs_BK8 = self._predict_deltas(x_BKC)
        gates_BKE, deltas_BKE = (outputs_BK8[..., :4] + 1).sigmoid(), outputs_BK8[..., 4:]
        return states_BKC, boxes_BKE + gates_BKE * moves_BKE + _DELTA_SCALE * sides_BKE * deltas_BKE


def _compute_distance_bias(boxes_BKE: Tensor, bandwidth_BKE: Tensor, cells: int, axis: int) -> Tensor:
    """Return each edge's attention bias for the patch positions along one axis (0 is x), of shape (B, K, E, cells)."""
    positions_S = get_cell_centers(cells, boxes_BKE.device)
    low_BK1, high_BK1 = boxes_BKE[..., axis, None], boxes_BKE[..., axis + 2, None]
    outside_BKS = (low_BK1 - positions_S).relu() + (positions_S - high_BK1).relu()
    along_BKS = outside_BKS / (_ALONG_FRACTION * (high_BK1 - low_BK1) + _ALONG_PATCHES / cells)
    across_BKES = (positions_S - boxes_BKE[..., None]).abs() / bandwidth_BKE[..., None]
    return -torch.stack([x if edge % 2 == axis else along_BKS for edge, x in enumerate(across_BKES.unbind(2))], dim=2)


class DetailMap(nn.Module):
    """A feature map at twice the patch resolution, from the neck's output and the pixels."""

    def __init__(self, width: int, patch_size: int, channels: int) -> None:
        super().__init__()
        self.coarse = Linear(width, 4 * channels)
        self.pixels = nn.Sequential(Linear(3 * patch_size**2, width), nn.GELU(), Linear(width, 4 * channels, std=0.01))
        self.blend = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, pixel_values: Tensor, patches_BYXC: Tensor) -> Tensor:
        rows, columns = patches_BYXC.shape[1:3]
        tiles_BYXhw3 = pixel_values.unflatten(3, (columns, -1)).unflatten(2, (rows, -1)).permute(0, 2, 4, 3, 5, 1)
        pixels_BYXC = tiles_BYXhw3.flatten(3).float()
        contrast_BYXC = (pixels_BYXC - pixels_BYXC.mean(3, keepdim=True)) / 32
        x_BCYX = stitch_tiles((self.coarse(patches_BYXC) + self.pixels(contrast_BYXC)).unflatten(3, (2, 2, -1)))
        return (x_BCYX + self.blend(F.gelu(x_BCYX))).float()


class SamplingRefiner(_Refiner):
    """Samples the detail map on a fixed grid around each box. It is slower than voting, and better on small objects."""

    offsets: Tensor

    def __init__(self, width: int, channels: int) -> None:
        super().__init__(width, output_width=4)
        self.samples = Linear(len(_SAMPLE_OFFSETS) ** 2 * channels, width)
        self.register_buffer("offsets", torch.tensor(_SAMPLE_OFFSETS), persistent=False)

    def forward(
        self, states_BKC: Tensor, boxes_BK4: Tensor, patches_BYXC: Tensor, detail_BCYX: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the updated states and boxes."""
        centers_BK2, sizes_BK2 = to_center_and_size(boxes_BK4)
        points_P2 = torch.stack(torch.meshgrid(self.offsets, self.offsets, indexing="xy"), dim=-1).flatten(0, 1)
        # grid_sample's coordinates run from -1 to 1.
        grid_BKP2 = 2 * centers_BK2[:, :, None] - 1 + sizes_BK2[:, :, None] * points_P2
        samples_BKPC = F.grid_sample(detail_BCYX, grid_BKP2, align_corners=False).permute(0, 2, 3, 1)
        x_BKC = self._add_box_features(states_BKC, boxes_BK4, patches_BYXC) + self.samples(samples_BKPC.flatten(2))
        states_BKC, deltas_BK4 = self._predict_deltas(x_BKC)
        return states_BKC, apply_box_deltas(boxes_BK4, deltas_BK4, _DELTA_SCALE)
