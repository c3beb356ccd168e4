"""A transformer decoder that rescores each query's top regions jointly.

"Second from the left" depends on the other regions, and "holding an umbrella" on the patches around each.
"""

import torch
from torch import Tensor, nn

from deixis_core.nn.attention import AttentionPattern, DenseAttention
from deixis_core.nn.block import Block, KeysValues
from deixis_core.nn.config import BlockConfig
from deixis_core.nn.layers.linear import Linear, make_mlp
from deixis_grounding.config import MASKED_LOGIT
from deixis_grounding.modeling.geometry import to_center_and_size
from deixis_vlm.position_features import FOURIER_WIDTH, compute_fourier_features, get_cell_centers

_HEAD_WIDTH = 32
# A patch's attention logit falls by this much at a distance of one box side from the box.
_DISTANCE_PENALTY = 3.0
_LOG_SIZE_OFFSET = 1.5
_OUTPUT_SCALE = 2


class RerankingDecoder(nn.Module):
    """Even blocks attend to the query's tokens and its other regions. Odd blocks attend to the patches."""

    def __init__(self, width: int, layers: int, score_feature_width: int) -> None:
        super().__init__()
        self.appearance, self.match = Linear(width, width), Linear(width, width)
        self.score_mlp = make_mlp(6 * FOURIER_WIDTH + 2 + score_feature_width, width)
        block = BlockConfig.make_standard(width, _HEAD_WIDTH, 2 * width)
        self.blocks = nn.ModuleList(Block(block) for _ in range(layers))
        self.contexts = nn.ModuleList(Linear(width, 2 * width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.out = Linear(width, 1, std=0)

    def project_patches(self, patches_BNC: Tensor) -> list[KeysValues]:
        """Return the keys and values of the patches for each odd block. They do not depend on the query."""
        return [_split_keys_values(projection(patches_BNC)) for projection in list(self.contexts)[1::2]]

    def embed_regions(
        self, states_BQSC: Tensor, boxes_BQS4: Tensor, score_features_BQSF: Tensor, queries_BQC: Tensor
    ) -> Tensor:
        """Return the decoder's input tokens for each query's S regions."""
        centers_BQS2, sizes_BQS2 = to_center_and_size(boxes_BQS4)
        position = compute_fourier_features(torch.cat([boxes_BQS4, centers_BQS2], dim=3))
        scores_BQSC = self.score_mlp(torch.cat([position, sizes_BQS2.log() + _LOG_SIZE_OFFSET, score_features_BQSF], 3))
        query_BQ1C = queries_BQC[:, :, None]
        return (self.appearance(states_BQSC) + states_BQSC * self.match(query_BQ1C) + query_BQ1C + scores_BQSC).float()

    def forward(
        self,
        x_BQSC: Tensor,
        tokens_BTC: Tensor,
        token_pattern: "TokenAndRegionAttention",
        patch_contexts: list[KeysValues],
        patch_pattern: "LocalPatchAttention",
    ) -> Tensor:
        """Return the residual to add to each region's logit, of shape (B, Q, S)."""
        x_BTC = x_BQSC.flatten(1, 2)
        for layer, (block, projection) in enumerate(zip(self.blocks, self.contexts)):
            if layer % 2:
                x_BTC, _ = block(x_BTC, patch_pattern, context=patch_contexts[layer // 2])
            else:
                x_BTC, _ = block(x_BTC, token_pattern, context=_split_keys_values(projection(tokens_BTC)))
        return _OUTPUT_SCALE * self.out(self.norm(x_BTC)).float().view(x_BQSC.shape[:3])


class TokenAndRegionAttention(AttentionPattern):
    """A region attends to its query's tokens and to that query's valid regions."""

    def __init__(self, token_mask_BQT: Tensor, is_valid_BQS: Tensor) -> None:
        self._token_count, self._shape = token_mask_BQT.shape[2], is_valid_BQS.shape[1:]
        is_visible = torch.cat([token_mask_BQT, is_valid_BQS], dim=2)
        self._bias = torch.where(is_visible, 0.0, MASKED_LOGIT)[:, None, :, None]

    def attend(self, q_BTHd: Tensor, k_BTHd: Tensor, v_BTHd: Tensor, sinks_H: Tensor | None) -> Tensor:
        # One masked attention over all regions of an image would be quadratic in its number of queries.
        count, shape = self._token_count, self._shape
        q, k, v = (x.transpose(1, 2) for x in (q_BTHd * _HEAD_WIDTH**-0.5, k_BTHd, v_BTHd))
        token_scores = (q @ k[:, :, :count].mT).unflatten(2, shape)
        region_scores = q.unflatten(2, shape) @ k[:, :, count:].unflatten(2, shape).mT
        scores = torch.cat([token_scores, region_scores], dim=4) + self._bias.to(q.dtype)
        token_weights, region_weights = scores.softmax(4, dtype=v.dtype).split([count, shape[1]], dim=4)
        from_regions = (region_weights @ v[:, :, count:].unflatten(2, shape)).flatten(2, 3)
        return (token_weights.flatten(2, 3) @ v[:, :, :count] + from_regions).transpose(1, 2)


class LocalPatchAttention(AttentionPattern):
    """A region attends to its image's patches, with a bias towards those in and around its box."""

    def __init__(self, boxes_BQS4: Tensor, grid: tuple[int, ...]) -> None:
        centers_BT2, sizes_BT2 = to_center_and_size(boxes_BQS4.flatten(1, 2))

        def measure_distance(axis: int, cells: int) -> Tensor:
            offsets = (get_cell_centers(cells, boxes_BQS4.device) - centers_BT2[..., axis, None]).abs()
            return (offsets / (sizes_BT2[..., axis, None] + 1 / cells) - 0.5).relu()

        distance_BTYX = measure_distance(1, grid[0])[..., None] + measure_distance(0, grid[1])[:, :, None]
        self._patch_count = grid[0] * grid[1]
        self._pattern = DenseAttention(-_DISTANCE_PENALTY * distance_BTYX.flatten(2)[:, None])

    def attend(self, q_BTHd: Tensor, k_BTHd: Tensor, v_BTHd: Tensor, sinks_H: Tensor | None) -> Tensor:
        return self._pattern.attend(q_BTHd, k_BTHd[:, : self._patch_count], v_BTHd[:, : self._patch_count], None)


def _split_keys_values(projected_BTC: Tensor) -> KeysValues:
    return KeysValues(*projected_BTC.unflatten(2, (2, -1, _HEAD_WIDTH)).unbind(2))
