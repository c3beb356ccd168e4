"""The region head: class-agnostic proposals, open-vocabulary classification, and reranking of the best."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deixis_core.nn.layers.linear import Linear, make_mlp
from deixis_core.nn.pooler import Pooler
from deixis_grounding.box_ops import compute_pairwise_iou
from deixis_grounding.config import MASKED_LOGIT, HeadConfig
from deixis_grounding.losses import region as losses
from deixis_grounding.losses.matcher import Matches, assign_targets
from deixis_grounding.losses.targets import ExemplarTargets, Targets
from deixis_grounding.modeling.box_refiner import DetailMap, SamplingRefiner, VotingRefiner
from deixis_grounding.modeling.classifier import OpenVocabularyClassifier
from deixis_grounding.modeling.exemplar_matcher import ExemplarMatcher
from deixis_grounding.modeling.geometry import clip_boxes, compute_coverage, find_duplicates, gather_rows
from deixis_grounding.modeling.head import GroundingHead
from deixis_grounding.modeling.neck import Neck
from deixis_grounding.modeling.outputs import Candidates, EncodedImages, RegionEmbeddings, Regions, RegionScores
from deixis_grounding.modeling.proposals import ANCHORS_PER_PATCH, AnchorHead, select_proposals
from deixis_grounding.modeling.reranker import LocalPatchAttention, RerankingDecoder, TokenAndRegionAttention
from deixis_vlm.image_encoder import FINAL_LAYER, ImageFeatures
from deixis_vlm.model import Vlm
from deixis_vlm.text_features import TextFeatures

_SAME_OBJECT_IOU = 0.6
_QUALITY_BIAS = -1
# Scales the logits of SigLIP's pooling attention within a region. At 1, the context leaks into the region's embedding.
# At 0, the few patches that distinguish two people are averaged away.
_POOLING_SHARPNESS = 0.35
_MAX_FUSION_LOGIT = 30.0
# The residual of the classifier is regularized on every fourth word of the background vocabulary.
_REGULARIZED_WORD_STRIDE = 4


class RegionHead(GroundingHead):
    """A two-stage head that generalizes to any word that SigLIP knows."""

    def __init__(self, vlm: Vlm, config: HeadConfig, vocabulary_size: int) -> None:
        super().__init__()
        assert vlm.config.text_tower is not None
        width, encoder, embedding_width = config.width, vlm.config.encoder, vlm.config.text_tower.embedding_width
        self.config, self.mask_feature_width, self._aligned_head = config, width, vlm.aligned_head
        # DINO's features are much more uniform within an object than SigLIP's.
        self._affinity_source = next((name for name, head in vlm.config.heads.items() if not head.pooler), FINAL_LAYER)
        feature_widths = {name: count for name, count in vlm.feature_widths.items() if name != self._aligned_head}
        self.neck = Neck(feature_widths, config)
        self.anchors = AnchorHead(width)
        self.detail = DetailMap(width, encoder.patch_size, width // 4) if "samples" in config.refiners else None
        self.refiners = nn.ModuleList(
            VotingRefiner(width) if kind == "votes" else SamplingRefiner(width, width // 4) for kind in config.refiners
        )
        self.quality = Linear(width, 1, std=0)
        self.classifier = OpenVocabularyClassifier(width, embedding_width, vocabulary_size, config.embeds_patches)
        # A backbone without text-aligned features has to learn the projection into the text embedding space.
        self.alignment = None if self._aligned_head else Linear(width, embedding_width)
        self.token_projection = nn.Sequential(Linear(encoder.width, width), nn.LayerNorm(width))
        self.query = make_mlp(2 * width + embedding_width, width, nn.LayerNorm(width))
        self.dropout = nn.Dropout(config.dropout)
        self.selection = Linear(width, width, std=0)
        self.reranker = RerankingDecoder(width, config.layers, len(self.classifier.weights) + 2)
        self.literal_embedding = nn.Parameter(torch.randn(width) / 2) if config.text_styles else None
        self.class_gate = Linear(width, 1, std=0) if config.text_styles else None
        self.exemplar_matcher = ExemplarMatcher(feature_widths) if config.exemplars else None

    def encode_images(self, pixel_values: Tensor, features: ImageFeatures, pooler: Pooler | None) -> Regions:
        standardized = self.neck.standardize_features(features.patches)
        patches_BYXC = self.neck(pixel_values, standardized)
        patches_BNC = patches_BYXC.flatten(1, 2)
        anchors = self.anchors(patches_BYXC, standardized[self._affinity_source])
        index_BK = select_proposals(
            anchors, self.config.training_candidates if self.training else self.config.candidates
        )
        states_BKC = gather_rows(patches_BNC, index_BK // ANCHORS_PER_PATCH)
        boxes_BK4 = clip_boxes(gather_rows(anchors.boxes_BA4.detach(), index_BK))

        detail_BCYX = self.detail(pixel_values, patches_BYXC) if self.detail else None
        refinements = []
        for refiner in self.refiners:
            states_BKC, refined_BK4 = refiner(states_BKC, boxes_BK4, patches_BYXC, detail_BCYX)
            refinements.append((boxes_BK4, refined_BK4))
            boxes_BK4 = clip_boxes(refined_BK4.detach())

        embeddings = self._embed_regions(features, pooler, patches_BYXC, states_BKC, boxes_BK4)
        return Regions(
            patches_BYXC=patches_BYXC,
            anchors=anchors,
            refinements=refinements,
            boxes_BK4=boxes_BK4,
            quality_BK=self.quality(states_BKC)[..., 0].float() + _QUALITY_BIAS,
            states_BKC=self.classifier.add_appearance(states_BKC, embeddings),
            embeddings=embeddings,
            overlaps_BKK=F.threshold(compute_pairwise_iou(boxes_BK4, boxes_BK4), _SAME_OBJECT_IOU, 0.0),
            patch_contexts=self.reranker.project_patches(patches_BNC),
        )

    def _embed_regions(
        self,
        features: ImageFeatures,
        pooler: Pooler | None,
        patches_BYXC: Tensor,
        states_BKC: Tensor,
        boxes_BK4: Tensor,
    ) -> RegionEmbeddings:
        patches_BNC, coverage_BKN = patches_BYXC.flatten(1, 2), compute_coverage(boxes_BK4, patches_BYXC.shape[1:3])
        logits_BKN = self.classifier.compute_pooling_logits(coverage_BKN, states_BKC, patches_BNC)
        if self.alignment is None:
            assert pooler is not None and self._aligned_head is not None
            # The added row of zeros pools the whole image.
            aligned_BNE, with_image_BKN = (
                features.patches[self._aligned_head].flatten(1, 2),
                F.pad(logits_BKN, (0, 0, 1, 0)),
            )
            vectors_BKE = pooler.pool_regions(aligned_BNE, with_image_BKN, _POOLING_SHARPNESS)
            patches_BNE = features.embeddings_BNE
        else:
            vectors_BKE = self.alignment(torch.cat([patches_BNC.mean(1, keepdim=True), states_BKC], dim=1)).float()
            patches_BNE = F.normalize(self.alignment(patches_BNC), dim=2) if self.config.embeds_patches else None
        vectors_BKE = F.normalize(vectors_BKE, dim=2)
        normalizers_BK = self.classifier.compute_normalizers(vectors_BKE)
        return RegionEmbeddings(vectors_BKE, normalizers_BK, patches_BNE, logits_BKN.softmax(2), coverage_BKN)

    def decode_queries(
        self, encoded: EncodedImages, text: TextFeatures, fused_BTD: Tensor, is_literal_BQ: Tensor
    ) -> Candidates:
        assert text.embeddings_BQE is not None
        regions: Regions = encoded.head_state
        tokens_BTC, states_BKC = self.dropout(self.token_projection(fused_BTD)), self.dropout(regions.states_BKC)
        embeddings_BQE = self.dropout(self.classifier.center_embeddings(text.embeddings_BQE))
        queries_BQC = self.query(torch.cat([text.pool_queries(tokens_BTC), embeddings_BQE], dim=2))
        class_scores = self.classifier(text.embeddings_BQE, regions)
        class_logits_BQK = class_scores.logits_BQK
        if self.literal_embedding is not None and self.class_gate is not None:
            # In a referring sentence "red shirt" means its wearer, so the query may discount the class logits.
            gate_BQ1 = self.class_gate(queries_BQC).float().masked_fill(is_literal_BQ[..., None], 0)
            class_logits_BQK = class_logits_BQK * 2 * gate_BQ1.sigmoid()
            queries_BQC = queries_BQC + is_literal_BQ[..., None] * self.literal_embedding
        selection_BQK = self.selection(queries_BQC) @ states_BKC.mT * queries_BQC.shape[2] ** -0.5
        first_BQK = class_logits_BQK + selection_BQK.float()
        logits_BQK = self.suppress_duplicates(regions, first_BQK)

        top_BQS, index_BQS = logits_BQK.detach().topk(min(self.config.shortlist, logits_BQK.shape[2]), dim=2)
        boxes_BQS4 = gather_rows(regions.boxes_BK4, index_BQS)
        # The reranker also reads each first-stage logit and its margin below the best, scaled to about unit variance.
        rank_BQS2 = torch.stack([top_BQS / 3 + 1, (top_BQS - top_BQS[..., :1]) / 3], dim=3).clamp(min=-4)
        similarity_BQSF = class_scores.features_BQKF.detach().take_along_dim(index_BQS[..., None], dim=2)
        x_BQSC = self.reranker.embed_regions(
            gather_rows(states_BKC, index_BQS), boxes_BQS4, torch.cat([similarity_BQSF, rank_BQS2], dim=3), queries_BQC
        )
        token_pattern = TokenAndRegionAttention(text.get_token_mask(), top_BQS > MASKED_LOGIT / 2)
        patch_pattern = LocalPatchAttention(boxes_BQS4, regions.patches_BYXC.shape[1:3])
        residual_BQS = self.reranker(x_BQSC, tokens_BTC, token_pattern, regions.patch_contexts, patch_pattern)
        return Candidates(
            logits_BQK.scatter_add(2, index_BQS, residual_BQS),
            self.select_boxes(regions, first_BQK),
            RegionScores(first_BQK, class_scores.prior_logits_BQK, index_BQS),
        )

    def suppress_duplicates(self, regions: Regions, logits_BQK: Tensor) -> Tensor:
        """Return the logits with `MASKED_LOGIT` for each region that overlaps a higher-scoring one."""
        is_duplicate_BQK = find_duplicates(logits_BQK.detach(), regions.overlaps_BKK[:, None] > 0)
        return logits_BQK.masked_fill(is_duplicate_BQK, MASKED_LOGIT)

    def select_boxes(self, regions: Regions, logits_BQK: Tensor) -> Tensor:
        """Return each query's boxes (B, Q, K, 4). Box voting averages those on one object, weighted by odds and IoU."""
        if self.training or not self.config.fuses_boxes:
            return regions.boxes_BK4[:, None].expand(-1, logits_BQK.shape[1], -1, -1)
        with torch.autocast(logits_BQK.device.type, enabled=False):
            odds_BQK = logits_BQK.clamp(-_MAX_FUSION_LOGIT, _MAX_FUSION_LOGIT).exp()
            sums = [(odds_BQK * edge_BK[:, None]) @ regions.overlaps_BKK for edge_BK in regions.boxes_BK4.unbind(2)]
            return torch.stack(sums, dim=3) / (odds_BQK @ regions.overlaps_BKK)[..., None]

    def describe_boxes(self, encoded: EncodedImages, boxes_BK4: Tensor) -> Tensor:
        """Return the exemplar descriptor of each box, of shape (B, K, D). It needs `head.exemplars`."""
        assert self.exemplar_matcher is not None
        with torch.no_grad():
            standardized = self.neck.standardize_features(encoded.features.patches)
        return self.exemplar_matcher.describe_boxes(standardized, encoded.head_state, boxes_BK4)

    def get_mask_inputs(
        self, encoded: EncodedImages, candidates: Candidates, query_BS: Tensor, candidate_BS: Tensor
    ) -> tuple[Tensor, Tensor]:
        return encoded.head_state.patches_BYXC, gather_rows(encoded.head_state.states_BKC, candidate_BS)

    def compute_heat_maps(self, encoded: EncodedImages, candidates: Candidates) -> Tensor:
        coverage_BKN = encoded.head_state.embeddings.coverage_BKN
        return (candidates.logits_BQK.sigmoid().square() @ coverage_BKN).sqrt().clamp(max=1)

    def compute_losses(
        self, encoded: EncodedImages, candidates: Candidates, targets: Targets
    ) -> tuple[dict[str, Tensor], Matches]:
        regions: Regions = encoded.head_state
        terms, matches = losses.compute_query_losses(regions, candidates, targets)
        terms["proposal"] = losses.compute_proposal_loss(regions.anchors, targets.objects)
        terms["refinement"] = losses.compute_refinement_loss(regions, targets.objects)
        if targets.classes is not None and targets.class_embeddings_BVE is not None:
            assignment = assign_targets(regions.boxes_BK4, targets.classes, targets.objects)
            scores = self.classifier(targets.class_embeddings_BVE, regions)
            words_1VE = self.classifier.vocabulary[None, ::_REGULARIZED_WORD_STRIDE]
            residual_BVK = self.classifier.compute_residual(words_1VE, regions.states_BKC)
            terms["naming"] = losses.compute_classification_loss(scores, residual_BVK, assignment)
            if self.exemplar_matcher is not None and targets.exemplars is not None:
                logits_BXK = self._score_training_exemplars(encoded, targets.exemplars)
                terms["exemplar"] = losses.compute_exemplar_loss(logits_BXK, assignment, targets.exemplars.class_BX)
        return terms, matches

    def _score_training_exemplars(self, encoded: EncodedImages, exemplars: ExemplarTargets) -> Tensor:
        assert self.exemplar_matcher is not None
        regions, count = encoded.head_state, exemplars.boxes_BE4.shape[1]
        descriptors_BKD = self.describe_boxes(encoded, torch.cat([exemplars.boxes_BE4, regions.boxes_BK4], dim=1))
        with torch.autocast(descriptors_BKD.device.type, enabled=False):
            prototypes_BXD = exemplars.weights_BXP @ descriptors_BKD[:, :count].flatten(0, 1)
        return self.exemplar_matcher(prototypes_BXD, descriptors_BKD[:, count:], regions)
