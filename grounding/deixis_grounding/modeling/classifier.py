"""Open-vocabulary classification of regions: calibrated SigLIP similarity, plus a learned residual."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.nn.layers.linear import Linear, apply_linear
from deixis_grounding.box_ops import compute_area
from deixis_grounding.config import MASKED_LOGIT
from deixis_grounding.modeling.outputs import ClassScores, RegionEmbeddings, Regions

_ATTENTION_WIDTH = 32
_PRIOR_WIDTH = 32
# Close to SigLIP's own logit scale. A similarity is a cosine times this.
_COSINE_SCALE = 100
# Similarities are divided by this, and shifted by a constant each, to give features of about unit scale around zero.
_FEATURE_SCALE = 4
_MIN_MARGIN = -24
# Keeps a sum of exponentials over a region's patches above zero.
_MIN_PATCH_SIMILARITY = -30
# The initial weight of each score feature, in the order of `_compute_region_features` and `_compute_patch_features`.
_INITIAL_WEIGHTS = (1.5, 0.0, 1.5, 0.0, 0.0, 1.0, 0.0, 0.0)
_INITIAL_WEIGHTS_WITH_PATCHES = (1.0, 0.0, 0.7, 0.0, 0.0, 1.0, 0.0, 0.0, 0.5, 1.0, 0.0, 0.0, 0.0, 0.0)
_PRIOR_MLP_SCALE, _PRIOR_BIAS = 3, -1


class OpenVocabularyClassifier(nn.Module):
    """Scores text embeddings against regions.

    The prior is a small MLP over similarity features, so it treats seen and unseen words alike. Similarities are
    measured against a background vocabulary of common nouns: "cat" scores low on a dog because "dog" scores higher.
    """

    vocabulary: Tensor

    def __init__(self, width: int, embedding_width: int, vocabulary_size: int, embeds_patches: bool) -> None:
        super().__init__()
        weights = _INITIAL_WEIGHTS_WITH_PATCHES if embeds_patches else _INITIAL_WEIGHTS
        self.register_buffer("vocabulary", torch.zeros(vocabulary_size, embedding_width))
        self.region_queries = Linear(width, _ATTENTION_WIDTH, std=0)
        self.patch_keys = Linear(width, _ATTENTION_WIDTH, std=(width * _ATTENTION_WIDTH) ** -0.5)
        self.appearance = Linear(embedding_width, width, std=0.5)
        self.norm = nn.LayerNorm(width)
        self.text = Linear(embedding_width, width, std=0, bias=False)
        self.weights = nn.Parameter(torch.tensor(weights))
        self.prior = nn.Sequential(Linear(len(weights), _PRIOR_WIDTH), nn.GELU(), Linear(_PRIOR_WIDTH, 1, std=0))

    def compute_pooling_logits(self, coverage_BKN: Tensor, states_BKC: Tensor, patches_BNC: Tensor) -> Tensor:
        """Return each region's log weights over the patches. The head reweights patches but does not transform them."""
        attention_BKN = (self.region_queries(states_BKC) @ self.patch_keys(patches_BNC).mT).float()
        return coverage_BKN.log().clamp(min=MASKED_LOGIT) + attention_BKN

    def compute_normalizers(self, vectors_BKE: Tensor) -> Tensor:
        """Return the log-sum-exp of each unit vector's similarities with the background vocabulary."""
        return apply_linear(vectors_BKE, _COSINE_SCALE * self.vocabulary, None).float().logsumexp(2)

    def add_appearance(self, states_BKC: Tensor, embeddings: RegionEmbeddings) -> Tensor:
        return self.norm(states_BKC + self.appearance(embeddings.vectors_BKE[:, 1:].detach()))

    def center_embeddings(self, texts: Tensor) -> Tensor:
        """Remove the direction that all text embeddings share, and scale the rest to about unit variance."""
        return (texts - self.vocabulary.mean(0)) * (2 * texts.shape[-1]) ** 0.5

    def compute_residual(self, texts_BQE: Tensor, states_BKC: Tensor) -> Tensor:
        return (self.text(self.center_embeddings(texts_BQE)) @ states_BKC.mT).float() * states_BKC.shape[2] ** -0.5

    def forward(self, texts_BQE: Tensor, regions: Regions) -> ClassScores:
        """Score each image's Q unit-length text embeddings against its K regions."""
        features = self._compute_region_features(texts_BQE, regions)
        if regions.embeddings.patches_BNE is not None:
            features += _compute_patch_features(texts_BQE, regions.embeddings.patches_BNE, regions.embeddings)
        features_BQKF = torch.stack(torch.broadcast_tensors(*features), dim=3)
        mlp_BQK = _PRIOR_MLP_SCALE * self.prior(features_BQKF)[..., 0].float()
        prior_BQK = (features_BQKF * self.weights).sum(3) + mlp_BQK + _PRIOR_BIAS
        return ClassScores(features_BQKF, prior_BQK, prior_BQK + self.compute_residual(texts_BQE, regions.states_BKC))

    def _compute_region_features(self, texts_BQE: Tensor, regions: Regions) -> list[Tensor]:
        with torch.autocast(texts_BQE.device.type, enabled=False):
            similarity_BQK = _COSINE_SCALE * texts_BQE @ regions.embeddings.vectors_BKE.mT
        margins_BQK = (similarity_BQK - regions.embeddings.normalizers_BK[:, None]).clamp(min=_MIN_MARGIN)
        margins_BQK, similarity_BQK = margins_BQK / _FEATURE_SCALE, similarity_BQK[..., 1:] / _FEATURE_SCALE
        noun_cosine_BQ1 = (texts_BQE * F.normalize(self.vocabulary.mean(0), dim=0)).sum(2, keepdim=True)
        return [
            margins_BQK[..., 1:] + 0.5,  # The region's margin over the vocabulary.
            similarity_BQK - 1,
            similarity_BQK - similarity_BQK.amax(2, keepdim=True),  # Its margin over the other regions.
            margins_BQK[..., :1] + 1,  # The whole image's margin over the vocabulary.
            margins_BQK.amax(2, keepdim=True) + 0.5,
            regions.quality_BK.detach()[:, None],
            compute_area(regions.boxes_BK4).log()[:, None] / 2 + 2,
            noun_cosine_BQ1 * 8 - 6,  # High for a noun, and lower for a sentence.
        ]


def _compute_patch_features(texts_BQE: Tensor, patches_BNE: Tensor, embeddings: RegionEmbeddings) -> list[Tensor]:
    """Pooling hides a match on a few patches, such as a hat on a man, and does not show where the match ends."""
    similarity_BQN = (_COSINE_SCALE * texts_BQE @ patches_BNE.mT).float()
    max_BQ1 = similarity_BQN.amax(2, keepdim=True)
    relative_BQN = (similarity_BQN - max_BQ1).clamp(min=_MIN_PATCH_SIMILARITY)
    weights_BNK, coverage_BKN = embeddings.pooling_weights_BKN.mT, embeddings.coverage_BKN
    peaks_BQK = (relative_BQN.exp() @ weights_BNK).float().log()
    margins_BQK = (peaks_BQK + max_BQ1 - embeddings.normalizers_BK[:, None, 1:]).clamp(min=_MIN_MARGIN)
    heat_BQN = (relative_BQN / 2).exp()
    inside_BQK = (heat_BQN @ coverage_BKN.mT).float()
    return [
        margins_BQK / _FEATURE_SCALE + 0.5,  # The margin of the region's best patches over the vocabulary.
        (peaks_BQK - peaks_BQK.amax(2, keepdim=True)) / _FEATURE_SCALE,
        peaks_BQK / _FEATURE_SCALE + 1,
        (relative_BQN @ weights_BNK).float() / _FEATURE_SCALE + 2,  # The mean patch similarity.
        (inside_BQK / heat_BQN.sum(2, keepdim=True)).log() / 2 + 1,  # The fraction of the heat map inside the box.
        (inside_BQK / coverage_BKN.sum(2)[:, None]).log() / 2 + 1,  # The mean heat inside the box.
    ]
