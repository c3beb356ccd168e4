import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis_core.nn.ragged import Ragged
from deixis_distill import losses
from deixis_distill.moments import RunningMoments
from deixis_distill.phi_s import PhiS, build_hadamard


def make_pair(*shape):
    tensors = torch.randn(2, *shape)
    return (*tensors, *tensors.double().numpy())


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_patch_loss_weights_images_equally(lengths):
    student, teacher, s, t = make_pair(sum(lengths), 6)
    expected = [np.mean(part**2) for part in np.split(s - t, np.cumsum(lengths)[:-1])]
    np.testing.assert_allclose(
        losses.compute_patch_loss(student, teacher, Ragged(lengths, student.device)), expected, rtol=1e-5
    )


def test_summary_and_register_losses():
    student, teacher, s, t = make_pair(5, 7)
    cosines = (s * t).sum(1) / np.linalg.norm(s, axis=1) / np.linalg.norm(t, axis=1)
    np.testing.assert_allclose(losses.compute_summary_loss(student, teacher), 1 - cosines, rtol=1e-5)
    student, teacher, s, t = make_pair(5, 4, 7)
    np.testing.assert_allclose(
        losses.compute_register_loss(student, teacher), [np.mean(x**2) for x in s - t], rtol=1e-5
    )


@given(st.integers(2, 9), st.booleans(), st.sampled_from([0.3, 1, 4]))
def test_relational_losses_match_float64_reference(count, asymmetric, scale):
    student, teacher, s, t = make_pair(count, 5)
    ordered_pairs = list(itertools.permutations(range(count), 2))
    d_s, d_t = (np.array([np.linalg.norm(x[i] - x[j]) for i, j in ordered_pairs]) for x in (s * scale, t))
    d_s, d_t = d_s / (d_t if asymmetric else d_s).mean(), d_t / d_t.mean()
    errors = np.maximum(np.where(d_t < np.median(d_t), d_s - d_t, d_t - d_s), 0) if asymmetric else abs(d_s - d_t)
    expected = np.where(errors < 1, errors**2 / 2, errors - 0.5).mean()
    assert losses.compute_relational_loss(student * scale, teacher, asymmetric=asymmetric) == pytest.approx(
        expected, abs=1e-5
    )


def test_relational_gradient_matches_pdist_for_vectors_far_from_the_origin():
    student, teacher = 20 + torch.randn(2, 12, 16)
    loss = losses.compute_relational_loss(student.requires_grad_(), teacher, asymmetric=False)
    distances = [torch.pdist(x.double()) for x in (student, teacher)]
    expected = torch.nn.functional.smooth_l1_loss(*(x / x.mean() for x in distances))
    torch.testing.assert_close(*(torch.autograd.grad(x, student) for x in (loss, expected)), atol=1e-7, rtol=1e-3)


def test_arkd_known_value_and_degenerate_batches():
    teacher, student = torch.tensor([[0.0], [1], [3]]), torch.tensor([[0.0], [2], [2]], requires_grad=True)
    loss = losses.compute_relational_loss(student, teacher, asymmetric=True)
    loss.backward()
    assert loss == 0.25
    assert student.grad.isfinite().all()
    assert losses.compute_relational_loss(student[:1], teacher[:1], asymmetric=True) == 0


@pytest.mark.parametrize("width", [384, 768, 1024, 1152, 1280, 50])
def test_phi_s_gives_unit_variance_and_inverts(width):
    features = torch.randn(2000, width) * torch.logspace(-2, 1, width) @ torch.randn(width, width) + 5
    moments, phi_s = RunningMoments(width, features.device), PhiS(width)
    for batch in features.split(700):
        moments.add_rows(batch)
    phi_s.fit_statistics(*moments.compute_statistics()[:2])
    standard = phi_s(features)
    torch.testing.assert_close(standard.var(0), torch.ones(width), atol=1e-3, rtol=0)
    torch.testing.assert_close(standard.mean(0), torch.zeros(width), atol=1e-3, rtol=0)
    weight, bias = phi_s.fold_inverse(torch.eye(width), torch.zeros(width))
    assert (standard @ weight.T + bias - features).abs().max() < 1e-4 * features.abs().max()


@pytest.mark.parametrize("order", [12, 20, 36, 384, 1152])
def test_hadamard_matrices_are_orthogonal(order):
    matrix = build_hadamard(order)
    assert matrix.abs().eq(1).all()
    assert torch.equal(matrix @ matrix.T, order * torch.eye(order, dtype=torch.float64))
