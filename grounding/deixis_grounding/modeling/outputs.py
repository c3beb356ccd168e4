"""The outputs of the model and its heads. Boxes are x1, y1, x2, y2 as fractions of the image."""

from typing import Any, NamedTuple

from torch import Tensor

from deixis_core.nn.block import KeysValues
from deixis_vlm.image_encoder import ImageFeatures


class GroundingOutput(NamedTuple):
    """The result of `GroundingModel.forward`, for B images with Q queries each and K candidates per query.

    Attributes:
        logits: Shape (B, Q, K). A score is the sigmoid of a logit. A duplicate candidate has `MASKED_LOGIT`.
        boxes: Shape (B, Q, K, 4).
        masks: Mask logits of each query's best candidate over the whole image, of shape (B, Q, 4Y, 4X) for a grid of
            Y by X patches. They are meaningful only inside the candidate's box. None when targets are given.
        losses: The unweighted loss terms by name, and their weighted sum under "loss". None without targets.
    """

    logits: Tensor
    boxes: Tensor
    masks: Tensor | None = None
    losses: dict[str, Tensor] | None = None


class EncodedImages(NamedTuple):
    """Everything that one head set computes from a batch of images before it is given a query."""

    pixel_values: Tensor
    features: ImageFeatures
    head_state: Any
    """`Regions` from the region head, or `PatchProposals` from the voting head."""
    penalty_BK: Tensor | None = None
    """The logit penalty of each region that belongs to another fine-tuned head set."""


class Candidates(NamedTuple):
    """The K scored boxes of each query.

    Attributes:
        logits_BQK: The final logits, with `MASKED_LOGIT` for a duplicate.
        boxes_BQK4: The boxes.
        auxiliary: The head's intermediate results, `RegionScores` or `PatchVotes`, which its losses and masks need.
    """

    logits_BQK: Tensor
    boxes_BQK4: Tensor
    auxiliary: Any


class Anchors(NamedTuple):
    """The dense predictions for all A anchors of each image."""

    priors_BA4: Tensor
    boxes_BA4: Tensor
    logits_BA: Tensor


class RegionEmbeddings(NamedTuple):
    """The SigLIP embeddings of an image and its regions.

    Attributes:
        vectors_BKE: The unit-length embedding of the whole image, followed by those of the K regions.
        normalizers_BK: The log-sum-exp of each vector's scaled cosines with the background vocabulary.
        patches_BNE: The unit-length embedding of each patch, with `head.embeds_patches`.
        pooling_weights_BKN: Each region's weights over the patches, which sum to 1.
        coverage_BKN: The fraction of each patch that lies in each region.
    """

    vectors_BKE: Tensor
    normalizers_BK: Tensor
    patches_BNE: Tensor | None
    pooling_weights_BKN: Tensor
    coverage_BKN: Tensor


class Regions(NamedTuple):
    """The region head's K class-agnostic proposals for each image.

    Attributes:
        patches_BYXC: The neck's output.
        anchors: The dense predictions from which the proposals were selected.
        refinements: The boxes before and after each refiner.
        boxes_BK4: The final boxes, detached.
        quality_BK: The logit of the predicted IoU with an object of any class.
        states_BKC: The feature of each region.
        embeddings: The SigLIP embeddings.
        overlaps_BKK: The IoU of boxes that lie on the same object, and 0 for other pairs.
        patch_contexts: The keys and values of the patches, for the reranker.
    """

    patches_BYXC: Tensor
    anchors: Anchors
    refinements: list[tuple[Tensor, Tensor]]
    boxes_BK4: Tensor
    quality_BK: Tensor
    states_BKC: Tensor
    embeddings: RegionEmbeddings
    overlaps_BKK: Tensor
    patch_contexts: list[KeysValues]


class ClassScores(NamedTuple):
    """The open-vocabulary classifier's output for each pair of a text and a region.

    Attributes:
        features_BQKF: The similarity features from which the prior is computed.
        prior_logits_BQK: The calibrated SigLIP similarity, which has no parameter that depends on the words.
        logits_BQK: The prior plus a learned residual.
    """

    features_BQKF: Tensor
    prior_logits_BQK: Tensor
    logits_BQK: Tensor


class RegionScores(NamedTuple):
    """The region head's logits before NMS and reranking, their prior, and the indices of the reranked regions."""

    first_logits_BQK: Tensor
    prior_logits_BQK: Tensor
    top_index_BQS: Tensor


class PatchProposals(NamedTuple):
    """The voting head's feature and box for each patch, with the box as a center and a half size."""

    patches_BYXC: Tensor
    centers_BN2: Tensor
    half_sizes_BN2: Tensor


class PatchVotes(NamedTuple):
    """The voting head's predictions for each patch, and its candidates' unrefined boxes and features."""

    patch_logits_BQN: Tensor
    patch_boxes_BQN4: Tensor
    proposals_BQK4: Tensor
    states_BQKC: Tensor
