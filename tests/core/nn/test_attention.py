import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis_core.nn.attention import DenseAttention, SegmentAttention
from deixis_core.nn.kernels import batched_attention, flash_attention
from deixis_core.nn.layers.linear import HAS_ONEDNN

CPU = torch.device("cpu")
LENGTHS = st.lists(st.integers(1, 6), min_size=1, max_size=4)


def compute_scores(q, k, mask):
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) / q.shape[-1] ** 0.5
    return scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask


def compute_reference(q, k, v, sinks, mask):
    weights = compute_scores(q, k, mask).exp()
    denominator = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("...hqk,...khd->...qhd", weights / denominator, v)


def make_segment_case(lengths, device=CPU):
    return SegmentAttention(lengths, device), torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool()


def make_dense_case(mask_shape, is_boolean, device=CPU):
    if mask_shape is None:
        return DenseAttention(), torch.zeros(3, 2, 5, 7)
    mask = torch.randn(mask_shape)
    mask[..., 0] = 1
    mask = mask > 0 if is_boolean else mask
    return DenseAttention(mask.to(device)), mask.expand(3, 2, 5, 7)


def assert_matches_reference(pattern, mask, has_sinks, dtype=torch.float32, device=CPU, tolerance=1e-5):
    lengths = mask.shape[-2], mask.shape[-1], mask.shape[-1]
    shapes = [*((*mask.shape[:-3], length, 2, 16) for length in lengths), (2,)][: 3 + has_sinks]
    exact = [torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes]
    inputs = [x.detach().to(device, dtype if x.dim() > 1 else torch.float32).requires_grad_() for x in exact]
    expected = compute_reference(*[*exact, None][:4], mask)
    actual = pattern.attend(*[*inputs, None][:4])
    output_grad = torch.randn_like(expected)
    expected.backward(output_grad)
    actual.backward(output_grad.to(actual))
    for a, b in zip([actual, *(x.grad for x in inputs)], [expected, *(x.grad for x in exact)]):
        torch.testing.assert_close(a.double().cpu(), b, atol=tolerance, rtol=tolerance)


@given(LENGTHS, st.booleans())
def test_segments_match_block_diagonal_mask(lengths, has_sinks):
    assert_matches_reference(*make_segment_case(lengths), has_sinks)


@pytest.mark.parametrize("uses_gpu_kernel", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (7,), (5, 7), (3, 1, 1, 7), (3, 2, 5, 7), (2, 5, 1)])
def test_dense_attention_matches_reference(mask_shape, uses_gpu_kernel, monkeypatch):
    if uses_gpu_kernel:
        monkeypatch.setattr(batched_attention._CpuSinkAttention, "apply", batched_attention._run_fused_kernel)
    for is_boolean, has_sinks in ((False, False), (False, True), (True, False), (True, True)):
        assert_matches_reference(*make_dense_case(mask_shape, is_boolean), has_sinks)


def test_learned_bias_gets_gradient_and_fully_masked_query_is_finite():
    (q, k, v), sinks, bias = torch.randn(3, 2, 4, 2, 16), torch.randn(2), torch.randn(2, 4, 4, requires_grad=True)
    outputs = DenseAttention(bias).attend(q, k, v, sinks), compute_reference(q, k, v, sinks, bias)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), bias) for output in outputs))
    pattern = DenseAttention(torch.zeros(4, 4, dtype=torch.bool))
    assert pattern.attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), None).isfinite().all()


@pytest.mark.parametrize("has_sinks", [False, True])
def test_bfloat16_kernel(has_sinks):
    for case in (make_segment_case([5, 5, 3]), make_dense_case((3, 1, 1, 7), True)):
        assert_matches_reference(*case, has_sinks, torch.bfloat16, tolerance=0.1)


@pytest.mark.parametrize("has_sinks", [False, True])
@torch.no_grad()
def test_per_head_kernel_on_long_segments(has_sinks, monkeypatch):
    monkeypatch.setattr(batched_attention, "USES_ONEDNN", HAS_ONEDNN)
    pattern, mask = make_segment_case([170, 170, 7, 831])
    (q, k, v), sinks = torch.randn(3, len(mask), 2, 16), torch.randn(2) if has_sinks else None
    torch.testing.assert_close(pattern.attend(q, k, v, sinks), compute_reference(q, k, v, sinks, mask))


def simulate_flash_forward(q, k, v, segments):
    scores = compute_scores(q, k, segments.row_index[:, None] == segments.row_index)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1), None


def simulate_flash_backward(grad, q, k, v, output, lse, segments, state):
    weights = (compute_scores(q, k, segments.row_index[:, None] == segments.row_index) - lse[..., None]).exp()
    grad_scores = weights * (torch.einsum("qhd,khd->hqk", grad, v) - (grad * output).sum(-1).T[..., None])
    grad_scores = grad_scores / q.shape[-1] ** 0.5
    grad_q, grad_k = torch.einsum("hqk,khd->qhd", grad_scores, k), torch.einsum("hqk,qhd->khd", grad_scores, q)
    return grad_q, grad_k, torch.einsum("hqk,qhd->khd", weights, grad)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_flash_wrapper_matches_reference(has_sinks, monkeypatch):
    case = make_segment_case([13, 7, 20])
    monkeypatch.setattr(flash_attention, "is_supported", lambda q: True)
    monkeypatch.setattr(flash_attention, "run_forward_kernel", simulate_flash_forward)
    monkeypatch.setattr(flash_attention, "run_backward_kernel", simulate_flash_backward)
    assert_matches_reference(*case, has_sinks)
    pattern, mask = case
    (q, k, v), sinks = (torch.randn(n, 2, 16) for n in (*mask.shape, mask.shape[1])), torch.randn(2)
    with torch.no_grad():
        torch.testing.assert_close(pattern.attend(q, k, v, sinks), compute_reference(q, k, v, sinks, mask))


@pytest.mark.gpu
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.08), (torch.float16, 0.02)])
def test_gpu_kernels_match_reference(has_sinks, dtype, tolerance):
    cuda = torch.device("cuda")
    cases = [make_segment_case([130, 7, 600], cuda)]
    cases += [make_dense_case(shape, True, cuda) for shape in (None, (3, 1, 1, 7), (3, 1, 5, 7))]
    for case in cases:
        assert_matches_reference(*case, has_sinks, dtype, cuda, tolerance)
