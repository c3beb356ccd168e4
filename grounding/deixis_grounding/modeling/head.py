"""The interface of a grounding head."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from deixis_core.nn.pooler import Pooler
from deixis_grounding.losses.matcher import Matches
from deixis_grounding.losses.targets import Targets
from deixis_grounding.modeling.outputs import Candidates, EncodedImages
from deixis_vlm.image_encoder import ImageFeatures
from deixis_vlm.text_features import TextFeatures


class GroundingHead(nn.Module, ABC):
    """Predicts scored boxes in two steps: once per image, and then once per query."""

    mask_feature_width: int

    @abstractmethod
    def encode_images(self, pixel_values: Tensor, features: ImageFeatures, pooler: Pooler | None) -> Any:
        """Return `EncodedImages.head_state`. `pooler` is SigLIP's pooling head, if the backbone has one."""

    @abstractmethod
    def decode_queries(
        self, encoded: EncodedImages, text: TextFeatures, fused_BTD: Tensor, is_literal_BQ: Tensor
    ) -> Candidates:
        """Score the candidates of each query, given its tokens after the VLM's fusion blocks and its style."""

    @abstractmethod
    def get_mask_inputs(
        self, encoded: EncodedImages, candidates: Candidates, query_BS: Tensor, candidate_BS: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the feature map (B, Y, X, C) and the selected candidates' states (B, S, C) for the mask head."""

    @abstractmethod
    def compute_heat_maps(self, encoded: EncodedImages, candidates: Candidates) -> Tensor:
        """Return how strongly each query selects each patch, from 0 to 1, of shape (B, Q, N)."""

    @abstractmethod
    def compute_losses(
        self, encoded: EncodedImages, candidates: Candidates, targets: Targets
    ) -> tuple[dict[str, Tensor], Matches]:
        """Return each loss term, per query (B, Q) or per image (B,), and the candidate matched to each target."""
