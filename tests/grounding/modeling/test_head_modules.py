"""The heads' geometry, refiner and score features, against plain loops."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from deixis_grounding.box_ops import compute_generalized_iou, compute_pairwise_iou
from deixis_grounding.modeling.box_refiner import VotingRefiner
from deixis_grounding.modeling.class_prototypes import ClassPrototypes, compute_conflict_penalty
from deixis_grounding.modeling.classifier import _compute_patch_features
from deixis_grounding.modeling.geometry import compute_coverage, find_duplicates
from deixis_grounding.modeling.outputs import RegionEmbeddings

SEEDS = st.integers(0, 1000)


def sample_boxes(seed, count):
    corners = torch.rand(count, 2, 2, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return corners.sort(dim=1).values.flatten(1)


@given(SEEDS)
def test_box_arithmetic_equals_torchvision(seed):
    boxes, scores = sample_boxes(seed, 12), torch.arange(12) * 7 % 5
    torch.testing.assert_close(compute_pairwise_iou(boxes, boxes), ops.box_iou(boxes, boxes))
    actual = compute_generalized_iou(boxes[:, None], boxes[None])
    torch.testing.assert_close(actual, ops.generalized_box_iou(boxes, boxes), atol=1e-5, rtol=0)
    overlaps = ops.box_iou(boxes, boxes) > 0.3
    expected = [any(overlaps[i, j] and (scores[j], -j) > (scores[i], -i) for j in range(12)) for i in range(12)]
    assert find_duplicates(scores, overlaps).tolist() == expected


@given(SEEDS, st.integers(1, 6), st.integers(1, 6))
def test_coverage_is_the_fraction_of_each_patch_inside_the_box(seed, rows, columns):
    (box,) = sample_boxes(seed, 1).tolist()
    expected = [
        max(0, min(box[2] * columns, x + 1) - max(box[0] * columns, x))
        * max(0, min(box[3] * rows, y + 1) - max(box[1] * rows, y))
        for y in range(rows)
        for x in range(columns)
    ]
    assert compute_coverage(torch.tensor([[box]]), (rows, columns))[0, 0].tolist() == pytest.approx(expected, abs=1e-5)


@given(SEEDS, st.integers(1, 5), st.integers(1, 5))
@torch.no_grad()
def test_edge_moves_to_the_weighted_mean_of_nearby_patches(seed, rows, columns):
    torch.manual_seed(seed)
    refiner = VotingRefiner(8)
    # Each patch then votes for its own center, and the gates are fully open.
    refiner.voters[-1].weight.zero_()
    refiner.shift.bias[:4] = 50
    box = (torch.rand(2, 2).sort(dim=0).values + torch.tensor([[0], [0.01]])).flatten().tolist()
    _, refined = refiner(torch.randn(1, 1, 8), torch.tensor([[box]]), torch.randn(1, rows, columns, 8), None)
    cells, sides = (1 / columns, 1 / rows), (box[2] - box[0], box[3] - box[1])
    centers = [((x + 0.5) / columns, (y + 0.5) / rows) for y in range(rows) for x in range(columns)]
    for edge, position in enumerate(box):
        axis, other = edge % 2, 1 - edge % 2
        weights = [
            math.exp(
                -abs(center[axis] - position) / (0.15 * sides[axis] + 0.6 * cells[axis])
                - max(0, box[other] - center[other], center[other] - box[other + 2])
                / (0.1 * sides[other] + 0.4 * cells[other])
            )
            for center in centers
        ]
        expected = sum(weight * center[axis] for weight, center in zip(weights, centers)) / sum(weights)
        assert float(refined[0, 0, edge]) == pytest.approx(expected, abs=1e-4)


@given(SEEDS)
def test_patch_score_features(seed):
    torch.manual_seed(seed)
    text, patches, coverage = 0.1 * torch.randn(4), 0.1 * torch.randn(6, 4), torch.rand(3, 6) + 0.01
    weights, normalizers = torch.randn(3, 6).softmax(1), torch.randn(4)
    embeddings = RegionEmbeddings(None, normalizers[None], patches[None], weights[None], coverage[None])
    features = _compute_patch_features(text[None, None], patches[None], embeddings)
    scores = (100 * patches.double() @ text.double()).tolist()
    peaks = [math.log(sum(weight * math.exp(score) for weight, score in zip(row, scores))) for row in weights.tolist()]
    heat = [math.exp((score - max(scores)) / 2) for score in scores]
    for region, peak in enumerate(peaks):
        inside = sum(fraction * value for fraction, value in zip(coverage[region].tolist(), heat))
        expected = [
            (peak - float(normalizers[1 + region])) / 4 + 0.5,
            (peak - max(peaks)) / 4,
            (peak - max(scores)) / 4 + 1,
            (sum(weight * score for weight, score in zip(weights[region].tolist(), scores)) - max(scores)) / 4 + 2,
            math.log(inside / sum(heat)) / 2 + 1,
            math.log(inside / float(coverage[region].sum())) / 2 + 1,
        ]
        assert [float(each[0, 0, region]) for each in features] == pytest.approx(expected, abs=1e-3)


def test_only_a_clear_member_of_another_head_sets_class_is_penalized():
    own, other = ClassPrototypes(torch.tensor([[0.9, 0, 0]])), ClassPrototypes(torch.tensor([[0, 0.9, 0]]))
    descriptors = torch.tensor([[[1, 0, 0], [0, 1, 0], [0.7, 0.71, 0], [0, 0.5, 0.87]]])
    assert compute_conflict_penalty(descriptors, own, [other])[0].tolist() == pytest.approx([0, 90, 0, 0], abs=1e-3)
