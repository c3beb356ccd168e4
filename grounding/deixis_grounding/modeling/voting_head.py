"""The voting head, which learns its vocabulary from the training data alone.

A query scores every patch, and every patch predicts a box. Patches that predict the same box form a candidate.
The candidates then attend to one another, because "second from the left" relates objects and not patches.
"""

import torch
from torch import Tensor, nn

from deixis_core.nn.attention import DenseAttention
from deixis_core.nn.block import Block
from deixis_core.nn.config import BlockConfig
from deixis_core.nn.layers.linear import Linear, make_mlp
from deixis_core.nn.pooler import Pooler
from deixis_grounding.box_ops import compute_iou, compute_pairwise_iou
from deixis_grounding.config import MASKED_LOGIT, HeadConfig
from deixis_grounding.losses.matcher import Matches
from deixis_grounding.losses.targets import Targets
from deixis_grounding.losses.voting import compute_voting_losses
from deixis_grounding.modeling.affinity_boxes import AffinityBoxPredictor
from deixis_grounding.modeling.geometry import (
    apply_box_deltas,
    find_duplicates,
    gather_rows,
    to_center_and_size,
    to_corners,
)
from deixis_grounding.modeling.head import GroundingHead
from deixis_grounding.modeling.outputs import Candidates, EncodedImages, PatchProposals, PatchVotes
from deixis_vlm.image_encoder import FINAL_LAYER, ImageFeatures
from deixis_vlm.position_features import (
    FOURIER_WIDTH,
    POSITION_COLOR_WIDTH,
    compute_fourier_features,
    compute_position_color,
)
from deixis_vlm.text_features import TextFeatures

_HEAD_WIDTH = 32
_SAME_OBJECT_IOU = 0.5
_NMS_IOU = 0.7
_PATCH_LOGIT_BIAS, _CANDIDATE_LOGIT_BIAS = -3, -2
_PATCH_DELTA_SCALE, _CANDIDATE_DELTA_SCALE = 0.075, 0.05


class VotingHead(GroundingHead):
    def __init__(self, model_width: int, config: HeadConfig) -> None:
        super().__init__()
        width, self.config, self.mask_feature_width = config.width, config, model_width
        self.patch = make_mlp(model_width + POSITION_COLOR_WIDTH, width, nn.LayerNorm(width))
        self.query = make_mlp(2 * model_width, width, nn.LayerNorm(width))
        # Each patch gets a logit and four box deltas from the sum of a per-query linear layer and a shared one.
        self.dynamic = Linear(width, 5 * width, std=0.3 / width**0.5)
        self.static = Linear(width, 5, std=0.01)
        self.affinity_boxes = AffinityBoxPredictor(width)
        self.appearance, self.match = Linear(width, width), Linear(width, width)
        self.geometry = make_mlp(6 * FOURIER_WIDTH + 3, width)
        block = BlockConfig.make_standard(width, _HEAD_WIDTH, 2 * width)
        self.blocks = nn.ModuleList(Block(block) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        self.out = Linear(width, 5, std=0)

    def encode_images(self, pixel_values: Tensor, features: ImageFeatures, pooler: Pooler | None) -> PatchProposals:
        final_BYXD = features.patches[FINAL_LAYER]
        grid = final_BYXD.shape[1:3]
        position_color_BYXC = compute_position_color(pixel_values, grid).unflatten(1, grid)
        patches_BYXC = self.patch(torch.cat([final_BYXD, position_color_BYXC], dim=3))
        return PatchProposals(patches_BYXC, *self.affinity_boxes(patches_BYXC, final_BYXD))

    def decode_queries(
        self, encoded: EncodedImages, text: TextFeatures, fused_BTD: Tensor, is_literal_BQ: Tensor
    ) -> Candidates:
        state: PatchProposals = encoded.head_state
        patches_BNC, queries_BQC = state.patches_BYXC.flatten(1, 2), self.query(text.pool_queries(fused_BTD))
        kernels_BQ5C = (self.dynamic(queries_BQC) * queries_BQC.shape[2] ** -0.5).unflatten(2, (5, -1))
        dynamic_BQN5 = (kernels_BQ5C.flatten(1, 2) @ patches_BNC.mT).unflatten(1, (-1, 5)).mT
        outputs_BQN5 = dynamic_BQN5.float() + self.static(patches_BNC).float()[:, None]
        logits_BQN = outputs_BQN5[..., 0] + _PATCH_LOGIT_BIAS
        priors_B1N4 = to_corners(state.centers_BN2, 2 * state.half_sizes_BN2)[:, None]
        boxes_BQN4 = apply_box_deltas(priors_B1N4, outputs_BQN5[..., 1:], _PATCH_DELTA_SCALE)

        votes_BQKN, proposals_BQK4, scores_BQK3 = _group_patches(logits_BQN, boxes_BQN4, self.config.candidates)
        pooled_BQKC = (votes_BQKN.flatten(1, 2) @ patches_BNC).unflatten(1, votes_BQKN.shape[1:3])
        position = compute_fourier_features(torch.cat([proposals_BQK4, to_center_and_size(proposals_BQK4)[0]], dim=3))
        query_BQ1C = queries_BQC[:, :, None]
        x_BQKC = self.appearance(pooled_BQKC) + self.geometry(torch.cat([position, scores_BQK3], dim=3))
        x_TKC = (x_BQKC + pooled_BQKC * self.match(query_BQ1C) + query_BQ1C).flatten(0, 1).float()
        for block in self.blocks:
            x_TKC, _ = block(x_TKC, DenseAttention())
        states_BQKC = self.norm(x_TKC).view_as(x_BQKC)

        outputs_BQK5 = self.out(states_BQKC).float()
        logits_BQK = (outputs_BQK5[..., 0] + _CANDIDATE_LOGIT_BIAS).masked_fill(votes_BQKN.sum(3) == 0, MASKED_LOGIT)
        boxes_BQK4 = apply_box_deltas(proposals_BQK4, outputs_BQK5[..., 1:], _CANDIDATE_DELTA_SCALE)
        if not self.training:
            clipped_BQK4 = boxes_BQK4.clamp(0, 1)
            is_duplicate_BQK = find_duplicates(logits_BQK, compute_pairwise_iou(clipped_BQK4, clipped_BQK4) > _NMS_IOU)
            is_empty_BQK = (clipped_BQK4[..., 2:] <= clipped_BQK4[..., :2]).any(3)
            logits_BQK = logits_BQK.masked_fill(is_duplicate_BQK | is_empty_BQK, MASKED_LOGIT)
        return Candidates(logits_BQK, boxes_BQK4, PatchVotes(logits_BQN, boxes_BQN4, proposals_BQK4, states_BQKC))

    def get_mask_inputs(
        self, encoded: EncodedImages, candidates: Candidates, query_BS: Tensor, candidate_BS: Tensor
    ) -> tuple[Tensor, Tensor]:
        states_BTC, index_BS = candidates.auxiliary.states_BQKC.flatten(1, 2), query_BS * self.config.candidates
        return encoded.features.patches[FINAL_LAYER], gather_rows(states_BTC, index_BS + candidate_BS)

    def compute_heat_maps(self, encoded: EncodedImages, candidates: Candidates) -> Tensor:
        return candidates.auxiliary.patch_logits_BQN.sigmoid()

    def compute_losses(
        self, encoded: EncodedImages, candidates: Candidates, targets: Targets
    ) -> tuple[dict[str, Tensor], Matches]:
        return compute_voting_losses(candidates, targets.queries, encoded.head_state.patches_BYXC.shape[1:3])


@torch.no_grad()
def _group_patches(logits_BQN: Tensor, boxes_BQN4: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cluster the patches greedily into `count` candidates, each around the best remaining patch's box.

    Returns each candidate's weights over the patches (all zero for an empty one), its box, and three score features.
    """
    remaining_BQN, groups = logits_BQN, []
    for _ in range(count):
        best_BQ1 = remaining_BQN.argmax(2, keepdim=True)
        is_member_BQN = compute_iou(boxes_BQN4, boxes_BQN4.take_along_dim(best_BQ1[..., None], 2)) > _SAME_OBJECT_IOU
        is_member_BQN.scatter_(2, best_BQ1, True)
        groups.append(remaining_BQN.masked_fill(~is_member_BQN, MASKED_LOGIT))
        remaining_BQN = remaining_BQN.masked_fill(is_member_BQN, MASKED_LOGIT)
    grouped_BQKN = torch.stack(groups, dim=2)
    peak_BQK = grouped_BQKN.amax(3)
    has_patches_BQK = peak_BQK > MASKED_LOGIT / 2
    votes_BQKN = grouped_BQKN.softmax(3) * has_patches_BQK[..., None]
    with torch.autocast(logits_BQN.device.type, enabled=False):
        proposals_BQK4 = votes_BQKN @ boxes_BQN4
    # The features are the best patch's logit, its margin below the first candidate's, and the votes' min-entropy.
    entropy_BQK = -votes_BQKN.amax(3).clamp(min=1e-6).log() * has_patches_BQK
    features = [(peak_BQK.clamp(min=-12) + 3) / 3, (peak_BQK - peak_BQK[..., :1]).clamp(min=-9) / 3, entropy_BQK - 1]
    return votes_BQKN, proposals_BQK4, torch.stack(features, dim=3)
