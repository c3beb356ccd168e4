import pytest
import tiny
import torch
import torch.nn.functional as F

from deixis_core.nn.layers import linear
from deixis_core.nn.layers.linear import Linear, apply_linear_gelu, cast_linear_layers


@pytest.fixture(autouse=True)
def _enable_onednn(monkeypatch):
    monkeypatch.setattr(linear, "USES_ONEDNN", linear.HAS_ONEDNN)


def test_onednn_layer_matches_float64():
    layer, x = tiny.perturb_weights(Linear(256, 300)), torch.randn(3, 100, 256, requires_grad=True)
    actual, expected = layer(x), F.linear(x.double(), layer.weight.double(), layer.bias.double())
    output_grad, inputs = torch.randn_like(actual), (x, layer.weight, layer.bias)
    torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(output, inputs, output_grad.to(output)) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("approximation", ["none", "tanh"])
@pytest.mark.parametrize("shape", [(3, 256), (400, 256), (2, 200, 256)])
@torch.no_grad()
def test_fused_gelu_matches_float64(shape, approximation):
    layer, x = Linear(256, 256), 2 * torch.randn(shape)
    layer.bias.normal_()
    exact = F.gelu(F.linear(x.double(), layer.weight.double(), layer.bias.double()), approximate=approximation)
    torch.testing.assert_close(apply_linear_gelu(layer, x, approximation).double(), exact, atol=2e-5, rtol=0)


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_bfloat16_copy_matches_original_layer(bias):
    layer, x = Linear(256, 300, bias=bias), torch.randn(2, 50, 256)
    for weight in layer.parameters():
        weight.normal_(std=0.1)
    (frozen,) = cast_linear_layers(torch.nn.Sequential(layer), torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        output, activated = frozen(x), apply_linear_gelu(frozen, x, "tanh")
    torch.testing.assert_close(output.float(), layer(x), atol=0.05, rtol=0)
    torch.testing.assert_close(activated.float(), F.gelu(layer(x), approximate="tanh"), atol=0.05, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("is_enabled", [False, True])
@torch.no_grad()
def test_gpu_fused_gelu_matches_unfused(is_enabled):
    layer, x = tiny.perturb_weights(Linear(64, 96)).cuda(), torch.randn(2, 50, 64).cuda()
    with torch.autocast("cuda", torch.bfloat16, enabled=is_enabled):
        expected = F.gelu(layer(x), approximate="tanh")
        torch.testing.assert_close(apply_linear_gelu(layer, x, "tanh"), expected, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("has_bias", [False, True])
def test_few_rows_equal_float64(has_bias, monkeypatch):
    monkeypatch.setattr(linear, "USES_ONEDNN", False)
    x, weight, bias = (
        torch.randn(2, 10, 1024)[..., ::2],
        torch.randn(1024, 512),
        torch.randn(1024) if has_bias else None,
    )
    with torch.no_grad():
        actual = linear.apply_linear(x, weight, bias)
    expected = x.double() @ weight.double().T + (bias if has_bias else 0)
    torch.testing.assert_close(actual.double(), expected, atol=1e-3, rtol=0)
