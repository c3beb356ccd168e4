import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deixis_core.training import muon


def orthogonalize_by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values[..., None, :] @ right


@pytest.mark.parametrize("shape", [(24, 24), (24, 30), (30, 24), (16, 64), (64, 16), (3, 40, 16)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08), (torch.float16, 0.02)])
def test_steps_match_float64_definition(shape, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(muon, "get_fast_dtype", lambda _: dtype)
    monkeypatch.setattr(muon, "_MAX_BATCH_ELEMENTS", 1500)
    initial, *gradients = torch.randn(4, 3, *shape)
    rates = torch.tensor([0.1, 0.2, 0.05]).view(3, *[1] * len(shape))
    weights, expected, momentum = [torch.nn.Parameter(x.clone()) for x in initial], initial.double(), 0
    optimizer = muon.Muon([{"params": [x], "lr": float(lr), "weight_decay": 0.5} for x, lr in zip(weights, rates)])
    for gradient in gradients:
        for weight, weight_gradient in zip(weights, gradient):
            weight.grad = 1e-8 * weight_gradient
        optimizer.step()
        momentum = 0.9 * momentum + 0.1 * gradient
        direction = orthogonalize_by_svd(0.9 * momentum + 0.1 * gradient)
        expected = (1 - 0.5 * rates) * expected - 0.2 * rates * max(shape[-2:]) ** 0.5 * direction
    assert (torch.stack(weights) - expected).norm() < tolerance * (expected - (1 - 0.5 * rates) ** 3 * initial).norm()


def test_operator_count_is_independent_of_parameter_count_and_no_value_is_read():
    class CountOperators(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += 1
            return operator(*args, **kwargs or {})

    counts = []
    for parameter_count in (2, 20):
        weights = [torch.nn.Parameter(torch.empty(16, 64, device="meta")) for _ in range(parameter_count)]
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        optimizer = muon.Muon([{"params": weights, "lr": 0.1, "weight_decay": 0.5}])
        optimizer.step()
        with CountOperators() as counter:
            optimizer.step()
        counts.append(counter.count)
    assert counts[0] == counts[1]
