import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis_core.serialization import tensor_codec as codec

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8]


@given(st.sampled_from(DTYPES), st.binary(min_size=128, max_size=128))
def test_lossless_encoding_preserves_every_bit(dtype, content):
    tensor, base = torch.frombuffer(bytearray(content), dtype=dtype).view(2, 2, -1)
    decoded = codec.decode_tensor(codec.encode_tensor(tensor, base, None), base, None)
    assert (decoded.dtype, decoded.shape) == (dtype, tensor.shape)
    assert decoded.view(torch.uint8).equal(tensor.view(torch.uint8))


@given(
    seed=st.integers(0, 100),
    max_error=st.floats(codec.MIN_ERROR_BOUND, codec.MAX_ERROR_BOUND),
    base_scale=st.sampled_from([0, 1e-6, 0.02, 300]),
    change=st.sampled_from([1e-3, 0.2, 1]),
    outlier=st.sampled_from([1, 1e3, 1e7]),
    density=st.sampled_from([1, 0.01]),
)
def test_rounding_meets_its_bound_and_is_idempotent(seed, max_error, base_scale, change, outlier, density):
    base, noise, selector = torch.randn(3, 64, 128, generator=torch.Generator().manual_seed(seed))
    base = base * base_scale
    tensor = base + noise * change * (base_scale or 1) * (selector.abs() < 10 * density)
    tensor[3, 5] *= outlier
    step = codec.choose_step(tensor, base, max_error)
    decoded = codec.decode_tensor(codec.encode_tensor(tensor, base, step), base, step)
    assert (decoded.double() - tensor.double()).norm() <= 1.0001 * max_error * tensor.double().norm()
    found_step = codec.find_step(decoded, base)
    assert found_step is not None
    assert codec.decode_tensor(codec.encode_tensor(decoded, base, found_step), base, found_step).equal(decoded)


@pytest.mark.parametrize("change", [0.1, 0.25, 1])
def test_size_is_near_the_entropy_of_a_quantized_gaussian(change):
    base, noise = torch.randn(2, 256, 256)
    tensor = base + change * noise
    step = codec.choose_step(tensor, base, 0.02)
    assert codec.find_step(tensor, base) is None
    assert step > 0.85 * 0.02 * math.sqrt(12) * tensor.std()
    entropy_bits = math.log2(math.sqrt(2 * math.pi * math.e * (change**2 / step**2 + 1 / 12)))
    assert 8 * len(codec.encode_tensor(tensor, base, step)) / tensor.numel() < entropy_bits + 0.15


def test_non_finite_tensor_is_not_rounded():
    assert codec.choose_step(torch.tensor([1, math.inf]), torch.zeros(2), 0.01) is None


def test_truncated_content_is_rejected():
    tensor, base = torch.randn(2, 100)
    with pytest.raises(ValueError):
        codec.decode_tensor(codec.encode_tensor(tensor, base, None)[:-10], base, None)
