"""Symmetric int8 quantization, for NumPy arrays and torch tensors alike. Imports neither."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

MAX_INT8 = 127
MIN_MAGNITUDE = 1e-12


def quantize_int8[Array: (ndarray, Tensor)](values: Array, axis: int = -1) -> tuple[Array, Array]:
    """Quantize with one scale for each slice along `axis` (by default, for each row).

    Returns:
        int8 values of the input's shape, and float32 scales whose `axis` has size 1. `quantized * scales`
        dequantizes, with an error of at most half a scale.
    """
    array: Any = values
    if hasattr(array, "astype"):
        array = array.astype("float32", copy=False)
        scales = abs(array).max(axis, keepdims=True).clip(min=MIN_MAGNITUDE) / MAX_INT8
        return (array / scales).round().astype("int8"), scales
    array = array.float()
    scales = array.abs().amax(axis, keepdim=True).clamp(min=MIN_MAGNITUDE) / MAX_INT8
    return (array / scales).round().char(), scales
