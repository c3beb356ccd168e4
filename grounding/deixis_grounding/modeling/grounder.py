"""The grounding model. Training, inference and the ONNX export all call its three steps."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.serialization.model_io import SerializableModel
from deixis_grounding.config import BASE_HEAD_SET, GrounderConfig
from deixis_grounding.expressions.style import classify_text_style
from deixis_grounding.losses.criterion import Criterion
from deixis_grounding.losses.instance import compute_mask_loss
from deixis_grounding.losses.targets import PADDING, Targets
from deixis_grounding.modeling.class_prototypes import ClassPrototypes, compute_conflict_penalty, describe_boxes
from deixis_grounding.modeling.geometry import gather_rows
from deixis_grounding.modeling.head_set import HeadSet
from deixis_grounding.modeling.outputs import Candidates, EncodedImages, GroundingOutput
from deixis_vlm.build import rebuild_vlm
from deixis_vlm.image_encoder import ImageFeatures
from deixis_vlm.model import Vlm
from deixis_vlm.text_encoders import pad_token_ids
from deixis_vlm.text_features import TextFeatures


class GroundingModel(SerializableModel):
    """A VLM with named head sets: "base", and one for each fine-tune on classes.

    `forward` runs `encode_images`, `decode_queries` and `predict_masks` in turn. No answer depends on the other images
    or queries of a batch.
    """

    KIND = "grounder"
    config: GrounderConfig

    def __init__(self, config: GrounderConfig, vlm: Vlm) -> None:
        super().__init__()
        self.config, self.vlm, self.criterion = config, vlm, Criterion()
        self.head_sets: Any = nn.ModuleDict()
        for name, settings in config.head_sets.items():
            self.head_sets[name] = modules = HeadSet(vlm, settings.head, config.vocabulary_size)
            if settings.has_own_blocks:
                modules.copy_blocks(vlm.fusion_blocks)
            if settings.prototype_shape:
                modules.prototypes = ClassPrototypes(torch.empty(settings.prototype_shape))

    @classmethod
    def _build_modules(cls, directory: ModelDirectory) -> Self:
        config = directory.parse_config(GrounderConfig)
        return cls(config, rebuild_vlm(config.vlm, directory.path))

    def _get_model_files(self) -> dict[str, bytes]:
        return self.vlm.text.get_files()

    @property
    def device(self) -> torch.device:
        return self.vlm.encoder.prefix.device

    def approximate_text_encoder(self, texts: Sequence[str]) -> None:
        """Fit the text tower's CPU approximation on typical `texts`. Call it before a `Grounder` wraps the model."""
        self.vlm.text.fit_approximation(texts)
        self.vlm.config = self.vlm.config.model_copy(update=self.vlm.text.get_config_fields())
        self.config = self.config.model_copy(update={"vlm": self.vlm.config})

    def tokenize_queries(self, queries: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """Return the `input_ids` and `is_literal` arguments of `forward` for each image's texts, on the device."""
        query_count = max(map(len, queries))
        texts = [text for of_image in queries for text in (*of_image, *[""] * (query_count - len(of_image)))]
        input_ids = pad_token_ids([self.vlm.text.tokenize_text(text) if text else [] for text in texts])
        is_literal = torch.tensor([classify_text_style(text) == "literal" for text in texts])
        inputs = {"input_ids": input_ids, "is_literal": is_literal}
        return {name: tensor.unflatten(0, (-1, query_count)).to(self.device) for name, tensor in inputs.items()}

    def forward(
        self,
        pixel_values: Tensor,
        input_ids: Tensor,
        is_literal: Tensor | None = None,
        targets: Targets | None = None,
        head_set: str = BASE_HEAD_SET,
    ) -> GroundingOutput:
        """Ground Q queries in each of B images.

        Args:
            pixel_values: uint8 RGB images of shape (B, 3, H, W). The sides are multiples of the patch size, and equal
                for the region head.
            input_ids: Token ids of shape (B, Q, L), padded with -1. A query of padding alone is ignored.
            is_literal: Booleans of shape (B, Q). True marks a bare name that means the thing itself, and False, the
                default, a referring expression.
            targets: With targets, the output has losses, weighted by `criterion`, instead of masks.
            head_set: The name of the head set to run.
        """
        encoded, text = self.encode_images(pixel_values, head_set), self.vlm.encode_text(input_ids)
        is_literal = torch.zeros_like(text.lengths_BQ, dtype=torch.bool) if is_literal is None else is_literal
        candidates = self.decode_queries(encoded, text, is_literal, head_set)
        logits_BQK, boxes_BQK4, _ = candidates
        if targets is not None:
            terms = self.compute_loss_terms(encoded, candidates, targets, head_set)
            return GroundingOutput(logits_BQK, boxes_BQK4, losses=self.criterion(terms, targets))
        query_BQ = torch.arange(input_ids.shape[1], device=self.device).expand_as(text.lengths_BQ)
        masks = self.predict_masks(encoded, candidates, query_BQ, logits_BQK.argmax(2), head_set)
        return GroundingOutput(logits_BQK, boxes_BQK4, masks)

    def encode_backbone(
        self, pixel_values: Tensor, head_set: str = BASE_HEAD_SET, frozen: Sequence[Tensor] | None = None
    ) -> ImageFeatures:
        """Return the backbone features. Head sets without their own blocks can share the result.

        `frozen` is the result of `vlm.run_frozen_layers`, if the caller has it.
        """
        features = self.vlm.encode_images(pixel_values, frozen, self.head_sets[head_set].blocks)
        if self.config.head.kind != "regions":
            return features
        return self.vlm.add_teacher_features(features, embed_patches=self.config.head.embeds_patches)

    def encode_images(
        self, pixel_values: Tensor, head_set: str = BASE_HEAD_SET, features: ImageFeatures | None = None
    ) -> EncodedImages:
        """Run everything that needs no query. `features` is the result of `encode_backbone`, if the caller has it."""
        features = features or self.encode_backbone(pixel_values, head_set)
        pooler = self.vlm.heads[self.vlm.aligned_head].pooler if self.vlm.aligned_head else None
        modules = self.head_sets[head_set]
        state = modules.head.encode_images(pixel_values, features, pooler)
        others = [each.prototypes for each in self.head_sets.values() if each is not modules and each.prototypes]
        if self.training or not (modules.prototypes and others):
            return EncodedImages(pixel_values, features, state)
        descriptors_BKD = describe_boxes(modules.head.neck.standardize_features(features.patches), state.boxes_BK4)
        penalty_BK = compute_conflict_penalty(descriptors_BKD, modules.prototypes, others)
        return EncodedImages(pixel_values, features, state, penalty_BK)

    def decode_queries(
        self, encoded: EncodedImages, text: TextFeatures, is_literal_BQ: Tensor, head_set: str = BASE_HEAD_SET
    ) -> Candidates:
        """Return the scored boxes of each query. In eval mode, the logits are calibrated to `config.threshold`."""
        modules, settings = self.head_sets[head_set], self.config.head_sets[head_set]
        fused_BTD = self.vlm.fuse_text(encoded.features, text, modules.blocks)
        candidates: Candidates = modules.head.decode_queries(encoded, text, fused_BTD, is_literal_BQ)
        if self.training:
            return candidates
        logits_BQK = candidates.logits_BQK
        if head_set == BASE_HEAD_SET and self.config.prior_share:
            # The learned terms are overconfident on unseen words, so logits above the prior shrink towards it. None
            # rises, because the prior cannot tell the man on the left from the other one.
            excess_BQK = (logits_BQK - candidates.auxiliary.prior_logits_BQK).relu()
            if settings.head.text_styles:
                excess_BQK = excess_BQK * is_literal_BQ[..., None]
            logits_BQK = logits_BQK - self.config.prior_share * excess_BQK
        if encoded.penalty_BK is not None:
            logits_BQK = logits_BQK - encoded.penalty_BK[:, None]
        return candidates._replace(logits_BQK=logits_BQK + settings.logit_bias)

    def predict_masks(
        self,
        encoded: EncodedImages,
        candidates: Candidates,
        query_BS: Tensor,
        candidate_BS: Tensor,
        head_set: str = BASE_HEAD_SET,
    ) -> Tensor:
        """Return the mask logits (B, S, 4Y, 4X) of S candidates per image, selected by query and candidate index."""
        modules = self.head_sets[head_set]
        features_BYXC, states_BSC = modules.head.get_mask_inputs(encoded, candidates, query_BS, candidate_BS)
        boxes_BS4 = _gather_boxes(candidates, query_BS, candidate_BS)
        return modules.mask_head(encoded.pixel_values, features_BYXC, states_BSC, boxes_BS4)

    def compute_loss_terms(
        self, encoded: EncodedImages, candidates: Candidates, targets: Targets, head_set: str = BASE_HEAD_SET
    ) -> dict[str, Tensor]:
        """Return each loss term for each image, query or mask, as `Criterion` takes them."""
        terms, matches = self.head_sets[head_set].head.compute_losses(encoded, candidates, targets)
        if targets.masks is not None:
            coverage_BSYX, target_BS = targets.masks
            query_BS, candidate_BS, quality_BS = (
                x.gather(1, target_BS.clamp(min=0)) for x in (targets.queries.query_BM.clamp(min=0), *matches)
            )
            logits_BSYX = self.predict_masks(encoded, candidates, query_BS, candidate_BS, head_set)
            loss_BS = compute_mask_loss(
                logits_BSYX, coverage_BSYX / 255, _gather_boxes(candidates, query_BS, candidate_BS)
            )
            terms["mask"] = loss_BS * quality_BS * (target_BS != PADDING)
        return terms


def _gather_boxes(candidates: Candidates, query_BS: Tensor, candidate_BS: Tensor) -> Tensor:
    boxes_BQK4 = candidates.boxes_BQK4.detach()
    return gather_rows(boxes_BQK4.flatten(1, 2), query_BS * boxes_BQK4.shape[2] + candidate_BS).clamp(0, 1)
