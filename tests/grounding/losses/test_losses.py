"""Each loss and the matcher, against plain loops over Python floats."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis_grounding.config import MASKED_LOGIT, LossConfig
from deixis_grounding.losses import region
from deixis_grounding.losses.criterion import Criterion
from deixis_grounding.losses.gram import compute_gram_losses
from deixis_grounding.losses.instance import compute_mask_loss
from deixis_grounding.losses.matcher import assign_targets
from deixis_grounding.losses.targets import ObjectTargets, Targets, pad_rows
from deixis_grounding.losses.voting import compute_voting_losses
from deixis_grounding.modeling.outputs import Anchors, Candidates, PatchVotes, RegionScores

SEEDS, COUNTS = st.integers(0, 1000), st.lists(st.integers(0, 3), min_size=1, max_size=3)
CANDIDATE_COUNT = 8


def compute_area(box):
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def compute_union(a, b):
    return compute_area(a) + compute_area(b) - compute_area([*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])])


def compute_iou(a, b):
    return (compute_area(a) + compute_area(b)) / compute_union(a, b) - 1


def compute_box_loss(a, b):
    hull = compute_area([*map(min, a[:2], b[:2]), *map(max, a[2:], b[2:])])
    return sum(abs(x - y) for x, y in zip(a, b)) + 2 - compute_iou(a, b) - compute_union(a, b) / hull


def compute_cross_entropy(logit, label):
    return np.logaddexp(0, logit) - logit * label


def compute_sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


def compute_normalizer(weights):
    return 2 * math.sqrt(max(1, sum(weights)))


def to_tensor(values):
    return torch.tensor(values, dtype=torch.float32)


class RandomCase:
    """Groups of target boxes, and predictions whose IoU with them ranges from about 0 to about 1."""

    def __init__(self, seed, counts):
        self.rng = random.Random(seed)
        self.targets = [self.sample_boxes(count) for count in counts]
        self.weights = [[self.rng.choice((1, 0.5)) for _ in range(count)] for count in counts]
        self.is_exhaustive = [self.rng.random() < 0.5 for _ in counts]
        self.negative_weights = [1 if flag else 0.3 for flag in self.is_exhaustive]

    def sample_boxes(self, count):
        uniform = self.rng.uniform
        return [[uniform(0, 0.45), uniform(0, 0.45), uniform(0.55, 1), uniform(0.55, 1)] for _ in range(count)]

    def sample_predictions(self, count=CANDIDATE_COUNT):
        return [self.sample_boxes(count) for _ in self.targets]

    def sample_logits(self, count=CANDIDATE_COUNT):
        return [[self.rng.gauss(0, 2) for _ in range(count)] for _ in self.targets]

    def make_objects(self):
        """Each group is an image."""
        boxes = pad_rows([np.float32(each).reshape(-1, 4) for each in self.targets], 4)
        return ObjectTargets(
            boxes, pad_rows([np.float32(each) for each in self.weights], 4), torch.tensor(self.is_exhaustive)
        )


@given(SEEDS, COUNTS)
def test_region_query_losses(seed, counts):
    case = RandomCase(seed, counts)
    boxes, first, final, top = case.sample_boxes(CANDIDATE_COUNT), case.sample_logits(), case.sample_logits(), [5, 0, 2]
    final[0][2] = MASKED_LOGIT
    targets = Targets.from_boxes([case.targets])
    queries = targets.queries._replace(is_exhaustive_BQ=torch.tensor([case.is_exhaustive]))
    targets = Targets(queries, targets.objects._replace(weights_BM=0 * targets.objects.weights_BM))
    scores = RegionScores(to_tensor([first]), None, torch.tensor([[top] * len(counts)]))
    regions = SimpleNamespace(boxes_BK4=to_tensor([boxes]))
    terms, matches = region.compute_query_losses(regions, Candidates(to_tensor([final]), None, scores), targets)

    def compute_label(index, target):
        return min(1, max(0, 2 * compute_iou(boxes[index], target) - 0.7))

    def assign_one_to_many(query):
        labels = [max((compute_label(k, t) for t in case.targets[query]), default=0) for k in range(CANDIDATE_COUNT)]
        return list(zip(first[query], labels))

    def assign_one_to_one(query):
        labels = {k: 0 for k in top if final[query][k] != MASKED_LOGIT}
        for target in case.targets[query]:
            best = max(labels, key=lambda k: compute_label(k, target))
            labels[best] = max(labels[best], compute_label(best, target))
        return [(final[query][k], label) for k, label in labels.items()]

    def compute_loss(query, pairs, scale):
        negative_weight = case.negative_weights[query] * (counts[query] > 0 or case.is_exhaustive[query])
        near = dict(assign_one_to_many(query)) | dict(zip(final[query], dict(assign_one_to_many(query)).values()))
        total = sum(compute_cross_entropy(x, y) * (1 if near[x] else negative_weight) for x, y in pairs)
        total *= scale / math.sqrt(max(1, counts[query]))
        if best := max(label for _, label in pairs):
            credit = sum(math.exp(x) * (y / best) ** 2 for x, y in pairs) / sum(math.exp(x) for x, _ in pairs)
            total -= math.sqrt(best) * math.log(credit)
        return total

    indices = range(len(counts))
    assert terms["point"][0].tolist() == pytest.approx(
        [compute_loss(q, assign_one_to_many(q), 0.5) for q in indices], rel=1e-3
    )
    assert terms["score"][0].tolist() == pytest.approx(
        [compute_loss(q, assign_one_to_one(q), 1) for q in indices], rel=1e-3
    )
    expected = [max(compute_label(k, t) for k in range(CANDIDATE_COUNT)) for each in case.targets for t in each]
    assert matches.quality_BM[0].tolist() == pytest.approx(expected or [0], abs=1e-4)


def test_host_of_a_part_is_a_hard_negative_and_an_unchecked_class_has_only_labelled_negatives():
    person, shirt, background = [0.1, 0.1, 0.5, 0.9], [0.1, 0.2, 0.5, 0.7], [0.7, 0.1, 0.9, 0.3]
    queries = Targets.from_boxes([[[shirt], []]]).queries._replace(is_exhaustive_BQ=torch.tensor([[False, False]]))
    objects = ObjectTargets(to_tensor([[person, shirt]]), to_tensor([[1, 0.6]]), torch.tensor([False]))
    assignment = assign_targets(to_tensor([[person, [0.1, 0.22, 0.5, 0.68], background]]), queries, objects)
    assert assignment.labels_BQK[0].tolist() == [[0, 1, 0], [0, 0, 0]]
    np.testing.assert_allclose(assignment.weights_BQK[0], [[1, 1, 0.3], [1, 0.6, 0]])


@given(SEEDS, COUNTS)
def test_refinement_loss(seed, counts):
    case = RandomCase(seed, counts)
    before, after, quality, expected = case.sample_predictions(), case.sample_predictions(), case.sample_logits(), []
    for image, targets in enumerate(case.targets):
        total = 0
        for target, weight in zip(targets, case.weights[image]):
            own = [
                refined
                for box, refined in zip(before[image], after[image])
                if compute_iou(box, target) == max(compute_iou(box, other) for other in targets) > 0.3
            ]
            total += sum(weight * compute_box_loss(box, target) / len(own) for box in own)
        total /= compute_normalizer(case.weights[image])
        for box, logit in zip(after[image], quality[image]):
            iou = max((compute_iou(box, target) for target in targets), default=0)
            total += (
                compute_cross_entropy(logit, iou) * (1 if iou > 0.3 else case.negative_weights[image]) / CANDIDATE_COUNT
            )
        expected.append(total)
    regions = SimpleNamespace(
        refinements=[(to_tensor(before), to_tensor(after))], boxes_BK4=to_tensor(after), quality_BK=to_tensor(quality)
    )
    assert region.compute_refinement_loss(regions, case.make_objects()).tolist() == pytest.approx(expected, rel=1e-3)


def compute_anchor_fit(box, prior, target):
    distance = sum(
        abs(prior[i] + prior[i + 2] - target[i] - target[i + 2])
        / 2
        / (prior[i + 2] - prior[i] + target[i + 2] - target[i])
        for i in (0, 1)
    )
    return compute_iou(box, target) + compute_iou(prior, target) / 2 - distance


@given(SEEDS, COUNTS)
def test_proposal_loss(seed, counts):
    case = RandomCase(seed, counts)
    priors, boxes, logits, expected = case.sample_predictions(), case.sample_predictions(), case.sample_logits(), []
    for image, targets in enumerate(case.targets):
        assigned, total = [[] for _ in range(CANDIDATE_COUNT)], 0
        for target, weight in zip(targets, case.weights[image]):
            fits = [compute_anchor_fit(box, prior, target) for box, prior in zip(boxes[image], priors[image])]
            for index in np.argsort(fits)[-5:]:
                assigned[index].append((fits[index], target, weight))
        for box, logit, options in zip(boxes[image], logits[image], assigned):
            if options:
                _, target, weight = max(options)
                label = weight * (0.3 + 0.7 * compute_iou(box, target))
                total += weight * compute_box_loss(box, target) + 2 * label * compute_cross_entropy(logit, label)
            else:
                total += (
                    2 * case.negative_weights[image] * compute_cross_entropy(logit, 0) * compute_sigmoid(logit) ** 2
                )
        expected.append(total / 5 / compute_normalizer(case.weights[image]))
    actual = region.compute_proposal_loss(Anchors(*map(to_tensor, (priors, boxes, logits))), case.make_objects())
    assert actual.tolist() == pytest.approx(expected, rel=1e-3)


def render_gaussian(box, rows, columns):
    x1, y1, x2, y2 = box
    xs, ys = np.meshgrid((np.arange(columns) + 0.5) / columns, (np.arange(rows) + 0.5) / rows)
    x_std, y_std = max((x2 - x1) / 5, 0.4 / columns), max((y2 - y1) / 5, 0.4 / rows)
    heat = np.exp(-(((xs - (x1 + x2) / 2) / x_std) ** 2) / 2 - ((ys - (y1 + y2) / 2) / y_std) ** 2 / 2).flatten()
    return heat / heat.max()


@given(SEEDS, COUNTS)
def test_voting_losses(seed, counts):
    case, grid = RandomCase(seed, counts), (4, 5)
    patch_logits, patch_boxes, logits = case.sample_logits(20), case.sample_predictions(20), case.sample_logits()
    proposals, refined = case.sample_predictions(), case.sample_predictions()
    votes = PatchVotes(*(to_tensor([x]) for x in (patch_logits, patch_boxes, proposals)), None)
    candidates = Candidates(to_tensor([logits]), to_tensor([refined]), votes)
    terms, _ = compute_voting_losses(candidates, Targets.from_boxes([case.targets]).queries, grid)
    for query, targets in enumerate(case.targets):
        row, gaussians = np.array(patch_logits[query]), [render_gaussian(target, *grid) for target in targets]
        heat = np.minimum(sum(gaussians, np.zeros(20)), 1)
        point = (compute_cross_entropy(row, heat) * (compute_sigmoid(row) - heat) ** 2).sum() / max(heat.sum(), 4)
        if targets:
            distribution = np.mean([each / each.sum() for each in gaussians], axis=0)
            point += (distribution * (np.log(distribution) - row + np.logaddexp.reduce(row))).sum()
        box, labels = 0, np.zeros(CANDIDATE_COUNT)
        for target, weights in zip(targets, gaussians):
            nearest = np.argsort(-weights)[:16]
            box += np.average(
                [compute_box_loss(patch_boxes[query][n], target) for n in nearest], weights=weights[nearest]
            )
            ious = [compute_iou(proposal, target) for proposal in proposals[query]]
            best = max(range(CANDIDATE_COUNT), key=lambda k: min(ious[k], 0.65) - 0.01 * k)
            quality = np.clip((ious[best] - 0.2) / 0.45, 0, 1)
            box, labels[best] = (
                box + quality * compute_box_loss(refined[query][best], target),
                max(labels[best], quality),
            )
        row = np.array(logits[query])
        score = compute_cross_entropy(row, labels).sum() / math.sqrt(max(1, len(targets)))
        score -= (len(targets) == 1) * (labels * (row - np.logaddexp.reduce(row))).sum()
        actual = [float(terms[name][0, query]) for name in ("point", "box", "score")]
        assert actual == pytest.approx([point, box / max(1, len(targets)), score], rel=1e-3)


def test_mask_loss_counts_the_box_and_one_cell_around_it():
    logits, targets = torch.randn(1, 1, 10, 20), torch.rand(1, 1, 10, 20)
    x, y = (tensor[0, 0, 1:6, 9:17].double().numpy() for tensor in (logits, targets))
    dice = 1 - (2 * (compute_sigmoid(x) * y).sum() + 1) / (compute_sigmoid(x).sum() + y.sum() + 1)
    actual = compute_mask_loss(logits, targets, to_tensor([[[0.5, 0.2, 0.8, 0.5]]]))
    assert actual.item() == pytest.approx(compute_cross_entropy(x, y).mean() + dice, rel=1e-5)


@pytest.mark.parametrize("patch_count", [7, 40])
def test_gram_losses_and_their_gradients(patch_count):
    student, teacher = torch.randn(2, patch_count, 8, requires_grad=True), torch.randn(2, patch_count, 8)
    grams = [torch.cosine_similarity(x.double()[:, :, None], x.double()[:, None], dim=3) for x in (student, teacher)]
    expected = {
        "gram": (grams[0] - grams[1]).square().mean((1, 2)).float(),
        "feature": 1 - torch.cosine_similarity(student, teacher, dim=2).mean(1),
    }
    actual = compute_gram_losses(student, teacher)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses["gram"].sum(), student) for losses in (actual, expected)))


def test_criterion_averages_each_term_over_its_own_unit():
    targets = Targets.from_boxes([[[], [], []], [[]]])
    terms = {"score": to_tensor([[1, 2, 3], [2, 0, 0]]), "proposal": to_tensor([1, 4])}
    losses = Criterion(LossConfig(score=3, proposal=2))(terms, targets)
    assert {name: float(value) for name, value in losses.items()} == {"score": 2, "proposal": 2.5, "loss": 11}
