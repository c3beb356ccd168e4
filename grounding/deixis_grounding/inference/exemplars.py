"""Scores regions against example boxes, optionally with a name, and lets several such queries sharpen one another."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_grounding.box_ops import compute_area, compute_intersection
from deixis_grounding.modeling.geometry import find_duplicates
from deixis_grounding.modeling.outputs import Regions
from deixis_grounding.modeling.region_head import RegionHead


class ExemplarSettings(NamedTuple):
    """How the evidence is combined. `benchmarks/exemplars.py` tunes these.

    Attributes:
        name_weight: A name's logit above `name_floor` is added with this weight. A name that the model does not know,
            such as "part 7", stays below the floor and so changes nothing.
        name_floor: See `name_weight`.
        sharing: Each query's logit moves this fraction of the way to the best query's, since similar classes are
            evidence for the same object.
        ridge: The regularization of the classifier between the queries, relative to the variance of their examples.
        sharpness: The inverse temperature of that classifier, whose log probability is added to the logit.
        logit_bias: Calibrates the scores to the model's threshold.
        background_prior: With N examples, the background is scaled by N / (N + this). The background of one image may
            consist of the very class that is sought.
        containment: Two boxes are nested if their intersection exceeds this fraction of the smaller one.
        part_penalty: This is subtracted from the lower logit of two nested boxes.
    """

    name_weight: float = 0.5
    name_floor: float = -5.0
    sharing: float = 0.5
    ridge: float = 0.2
    sharpness: float = 20.0
    logit_bias: float = 0.0
    background_prior: float = 3.0
    containment: float = 0.5
    part_penalty: float = 6.0


def score_exemplars(
    head: RegionHead,
    regions: Regions,
    region_descriptors_KD: Tensor,
    examples: Sequence[Tensor],
    name_logits_XK: Tensor,
    settings: ExemplarSettings = ExemplarSettings(),  # noqa: B008  # It is immutable.
) -> tuple[Tensor, Tensor]:
    """Return the logits (X, K) and boxes (X, K, 4) of X queries for the K regions of one image.

    Args:
        head: A head with an exemplar matcher.
        regions: Its proposals, with a batch size of 1.
        region_descriptors_KD: Their descriptors.
        examples: Each query's descriptors, of shape (examples, D).
        name_logits_XK: The logits of each query's name, or `MASKED_LOGIT` if it has none.
        settings: How they are combined.
    """
    matcher = head.exemplar_matcher
    assert matcher is not None
    features_XD, sizes_X2, background_XD = matcher.split_descriptors(torch.stack([each.mean(0) for each in examples]))
    # The images of all queries estimate the domain's background better than those of one class.
    example_count = sum(map(len, examples))
    background_D = background_XD.mean(0) * example_count / (example_count + settings.background_prior)
    prototypes_1XD = torch.cat([features_XD, sizes_X2, background_D.expand_as(background_XD)], dim=1)[None]
    logits_XK = matcher(prototypes_1XD, region_descriptors_KD[None], regions)[0] + settings.logit_bias
    logits_XK = logits_XK + settings.name_weight * (name_logits_XK - settings.name_floor).relu()
    if len(examples) > 1:
        regions_KD, *classes = (matcher.split_descriptors(x)[0] for x in (region_descriptors_KD, *examples))
        class_logits_XK = settings.sharpness * classify_regions(regions_KD, classes, settings.ridge)
        logits_XK = logits_XK.lerp(logits_XK.amax(0), settings.sharing) + class_logits_XK.log_softmax(0)
    boxes_XK4 = head.select_boxes(regions, logits_XK[None])[0]
    logits_XK = head.suppress_duplicates(regions, logits_XK[None])[0]
    return _suppress_parts(logits_XK, regions.boxes_BK4[0], settings), boxes_XK4


def _suppress_parts(logits_XK: Tensor, boxes_K4: Tensor, settings: ExemplarSettings) -> Tensor:
    """Lower the logit of a box that mostly overlaps a higher-scoring one. A part has the features of the whole."""
    areas_K = compute_area(boxes_K4)
    intersection_KK = compute_intersection(boxes_K4[:, None], boxes_K4[None])
    is_nested_KK = intersection_KK > settings.containment * torch.minimum(areas_K[:, None], areas_K[None])
    return logits_XK - settings.part_penalty * find_duplicates(logits_XK, is_nested_KK)


def classify_regions(descriptors_KD: Tensor, examples: Sequence[Tensor], ridge: float) -> Tensor:
    """Return ridge regression scores (X, K). Unlike a cosine, they ignore what all the examples have in common."""
    with torch.autocast(descriptors_KD.device.type, enabled=False):
        examples_ED = torch.cat(list(examples))
        targets_EX = torch.block_diag(*(each.new_ones(len(each), 1) for each in examples))
        center_D = examples_ED.mean(0)
        examples_ED, regions_KD = (F.normalize(x - center_D, dim=1) for x in (examples_ED, descriptors_KD))
        gram_EE = examples_ED @ examples_ED.T + ridge * torch.eye(len(examples_ED), device=examples_ED.device)
        return torch.linalg.solve(gram_EE, targets_EX).T @ examples_ED @ regions_KD.T
