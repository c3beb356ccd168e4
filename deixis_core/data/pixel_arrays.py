"""Conversion of arrays and tensors to 8-bit HWC pixels. This module does not import torch."""

from typing import Any

import numpy as np

from deixis_core.errors import UserError

_MAX_CHANNELS = 4
# Interpolation leaves float pixels slightly outside [0, 1].
_FLOAT_TOLERANCE = 0.01
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
# The fraction of values at each end of the range that may be dead or hot pixels.
_OUTLIER_FRACTION = 5e-5
# 16-bit values that span less than this fraction of their bit depth's range are stretched.
_MIN_RANGE_FRACTION = 0.25


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def to_hwc_array(pixels: Any) -> np.ndarray:
    """Return an HW, HWC or CHW array or tensor as an HW or HWC array.

    Where both layouts fit the shape, a tensor is read as CHW and an array as HWC.
    """
    prefers_chw = is_tensor(pixels)
    if prefers_chw:
        pixels = pixels.detach().cpu()
        pixels = pixels.float() if pixels.is_floating_point() else pixels  # NumPy has no bfloat16.
    array = np.asarray(pixels)
    if array.dtype.kind not in "buif":
        raise UserError(
            f"An image is a path, bytes, a binary file, a PIL image, an array or a tensor, not {type(pixels).__name__}."
        )
    if array.ndim == 3 and len(array) in (1, 3, 4) and (prefers_chw or array.shape[2] > _MAX_CHANNELS):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] > _MAX_CHANNELS):
        raise UserError(
            "An image array has shape (height, width), (height, width, channels) or (channels, height, width), "
            f"not {array.shape}."
        )
    return array


def scale_to_uint8(array: np.ndarray) -> np.ndarray:
    """Scale HW or HWC pixels to uint8: floats from [0, 1], uint16 from its used range, other integers from [0, 255]."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.itemsize == 2:
        if array.ndim == 3 and array.shape[2] in (2, 4):
            return np.dstack([scale_to_uint8(array[..., :-1]), (array[..., -1] >> 8).astype(np.uint8)])
        low, high = _estimate_16_bit_range(array)
    else:
        low, high = 0, 1 if array.dtype.kind in "fb" else 255
        if not (array.min() >= -_FLOAT_TOLERANCE and array.max() <= high + _FLOAT_TOLERANCE):
            raise UserError(
                f"An image of {array.dtype} must lie between 0 and {high}, but its values range from {array.min():g} "
                f"to {array.max():g}. Undo any normalization, or convert it to uint8."
            )
    return np.rint((array.astype(np.float32) - low) * np.float32(255 / (high - low))).clip(0, 255).astype(np.uint8)


def _estimate_16_bit_range(array: np.ndarray) -> tuple[int, int]:
    """Return the values that map to black and to white. Sensors store 10 to 14 bits, or temperatures, in 16 bits."""
    if not (array % 257).any():  # An 8-bit image that was widened to 16 bits.
        return 0, 65535
    values, outlier_count = array.ravel(), int(array.size * _OUTLIER_FRACTION)
    ranks = [outlier_count, array.size - 1 - outlier_count]
    low, high = np.partition(values, ranks)[ranks].tolist()
    if low == high:
        low, high = int(values.min()), int(values.max())
    white = next(2**depth - 1 for depth in _SENSOR_BIT_DEPTHS if high < 2**depth)
    return (low, high) if 0 < high - low < _MIN_RANGE_FRACTION * white else (0, white)
