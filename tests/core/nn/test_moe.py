import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from deixis_core.nn.config import ExpertsConfig
from deixis_core.nn.moe import Experts, update_balance


def make_experts(count=5, active=2):
    experts = tiny.perturb_weights(Experts(16, ExpertsConfig(count=count, active=active, width=8)), 0.3)
    experts.balance.normal_(std=0.1)
    experts.balance[0] = -10 if active < count else 0  # This expert gets no tokens.
    return experts


def compute_reference(experts, x):
    outputs, loads = [], torch.zeros_like(experts.load_E)
    for token in x:
        scores, total = torch.sigmoid(experts.router @ token), 0
        for expert in (scores + experts.balance).topk(experts.active).indices:
            gate, value = (experts.up[expert] @ token).chunk(2)
            total = total + scores[expert] * (experts.down[expert] @ (F.silu(gate) * value))
            loads[expert] += 1
        outputs.append(total)
    return torch.stack(outputs), loads


def assert_matches_reference(experts, token_count, tolerance, uses_bfloat16=False, device="cpu"):
    exact, (x, output_grad) = copy.deepcopy(experts).double(), torch.randn(2, token_count, 16)
    x64, x32 = x.double().requires_grad_(), x.to(device, copy=True).requires_grad_()
    with torch.autocast(device, dtype=torch.bfloat16, enabled=uses_bfloat16):
        actual = experts.to(device)(x32)
    expected, loads = compute_reference(exact, x64)
    actual.backward(output_grad.to(actual))
    expected.backward(output_grad.double())
    pairs = [(actual, expected), (x32.grad, x64.grad)]
    for a, b in pairs + [(p.grad, q.grad) for p, q in zip(experts.parameters(), exact.parameters())]:
        assert (a.cpu() - b).norm() <= tolerance * b.norm()
    assert experts.load_E.tolist() == loads.tolist()


@given(st.integers(1, 30), st.integers(1, 5), st.booleans())
def test_grouped_and_dense_paths_match_float64_loop(token_count, active, is_dense):
    experts = make_experts(active=active)
    if is_dense:
        experts._run_grouped = experts._run_dense
    assert_matches_reference(experts, token_count, 1e-5)


@given(st.floats(0.5, 50))
def test_norm_makes_output_independent_of_input_gain(gain):
    experts, x = make_experts(), torch.randn(20, 16)
    experts.norm = True
    expected, _ = compute_reference(copy.deepcopy(experts).double(), 4 * F.normalize(x.double()))
    torch.testing.assert_close(experts(gain * x).double(), expected, atol=1e-4, rtol=0)


def test_bfloat16_matches_float64_loop():
    assert_matches_reference(make_experts(), 100, 0.02, uses_bfloat16=True)


@pytest.mark.gpu
@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(("uses_bfloat16", "tolerance"), [(False, 1e-4), (True, 0.02)])
def test_gpu_paths_match_float64_loop(uses_bfloat16, tolerance, is_dense):
    experts = make_experts()
    experts._is_small = is_dense
    assert_matches_reference(experts, 300, tolerance, uses_bfloat16, "cuda")


def test_balance_updates_equalize_load():
    experts, x = make_experts(count=8), torch.randn(2000, 16) + 1
    experts.balance.zero_()
    max_loads = []
    for _ in range(200):
        experts(x)
        max_loads.append(update_balance([experts], experts.load_E[None], 0.004).max())
    assert max_loads[0] > 2
    assert max_loads[-1] < 1.2
    assert experts.balance.sum().abs() < 1e-4
