import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from deixis_core.quantization import quantize_int8


@given(arrays(np.float32, (3, 5), elements=st.floats(-1e4, 1e4, width=32)), st.sampled_from([0, -1]))
def test_numpy_and_torch_agree_and_error_is_at_most_half_a_scale(values, axis):
    quantized, scales = quantize_int8(values, axis)
    assert (quantized.dtype, scales.dtype, scales.shape[axis]) == (np.int8, np.float32, 1)
    assert (np.abs(quantized * scales.astype(np.float64) - values) <= 0.5001 * scales).all()
    for actual, expected in zip(quantize_int8(torch.from_numpy(values), axis), (quantized, scales)):
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)
