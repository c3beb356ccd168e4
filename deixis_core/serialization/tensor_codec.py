"""Encodes a tensor as its difference from a base tensor, either losslessly or rounded to a uniform grid.

Both forms produce integers, which are zigzag-encoded, split into byte planes and Huffman-coded by zlib. With entropy
coding, one uniform step per tensor minimizes the squared error at a given size.
"""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

MIN_ERROR_BOUND, MAX_ERROR_BOUND = 0.001, 0.25

_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Steps have a 4-bit significand. That makes `quantized * step` exact, and few enough candidates for `find_step`.
_STEPS = np.array([significand * 2.0**exponent for exponent in range(40, -80, -1) for significand in range(15, 7, -1)])
_MEDIAN_TO_STD = 1.4826


def view_as_integers(tensor: Tensor) -> np.ndarray:
    """Return the flattened bits of a CPU tensor as signed integers of the same width."""
    return tensor.contiguous().view(-1).view(_INTEGER_DTYPES[tensor.element_size()]).numpy()


def sample_values(tensor: Tensor, count: int = 1024) -> Tensor:
    """Return about `count` evenly spaced values. The stride is odd, so that they do not come from one column."""
    return tensor.flatten()[:: tensor.numel() // count | 1]


def choose_step(tensor: Tensor, base: Tensor, max_error: float) -> float | None:
    """Return a grid step at which the rounding error's norm is at most `max_error` times the norm of `tensor`.

    Returns None if no step is suitable, as for a tensor with non-finite values.
    """
    values, base_values = _flatten_to_numpy(tensor), _flatten_to_numpy(base)
    # Rounding to a step adds uniform noise with a standard deviation of step / sqrt(12).
    max_step = math.sqrt(12) * max_error * _estimate_magnitude(tensor)
    max_norm = max_error * _compute_norm(values)
    for step in _STEPS[max_step >= _STEPS][:16].tolist() if math.isfinite(max_norm) else ():
        if _compute_norm(_round_to_grid(values, base_values, step) - values) <= max_norm:
            return step
    return None


def find_step(tensor: Tensor, base: Tensor) -> float | None:
    """Return the step of a grid around `base` that reproduces a float32 tensor exactly, or None if there is none.

    This recognizes a tensor that was decoded earlier, so that encoding it again adds no error.
    """
    values, base_values, magnitude = _flatten_to_numpy(tensor), _flatten_to_numpy(base), _estimate_magnitude(tensor)
    steps = _STEPS[(4 * magnitude >= _STEPS) & (magnitude * MIN_ERROR_BOUND / 4 <= _STEPS)].astype(np.float32)
    indices = np.arange(0, len(values), len(values) // 64 | 1)
    while True:
        matches = _round_to_grid(values[indices], base_values[indices], steps[:, None]) == values[indices]
        steps = steps[matches.all(1)]
        if not len(steps):
            return None
        indices = np.flatnonzero(_round_to_grid(values, base_values, steps[0]) != values)[:256]
        if not len(indices):
            return float(steps[0])


def encode_tensor(tensor: Tensor, base: Tensor, step: float | None) -> bytes:
    """Compress `tensor - base`, rounded to multiples of `step` or, if that is None, bit for bit. Zero is empty."""
    if step is None:
        integers = view_as_integers(tensor) - view_as_integers(base)
    else:
        integers = _quantize_difference(_flatten_to_numpy(tensor), _flatten_to_numpy(base), step).astype(np.int32)
    if not integers.any():
        return b""
    zigzag = ((integers << 1) ^ (integers >> (8 * integers.itemsize - 1))).view(f"u{integers.itemsize}")
    plane_count = (int(zigzag.max()).bit_length() + 7) // 8
    planes = zigzag.view(np.uint8).reshape(-1, integers.itemsize).T[:plane_count]
    # The values are noise, so searching for matches other than runs would only take time.
    compressor = zlib.compressobj(memLevel=9, strategy=zlib.Z_RLE)
    return compressor.compress(planes.tobytes()) + compressor.flush()


def decode_tensor(content: bytes, base: Tensor, step: float | None) -> Tensor:
    """Invert `encode_tensor`. Raises ValueError if `content` is corrupt."""
    if not content:
        return base
    count, width = base.numel(), base.element_size()
    decompressor = zlib.decompressobj()
    try:
        planes = np.frombuffer(decompressor.decompress(content, count * width + 1), np.uint8).reshape(-1, count)
    except zlib.error as error:
        raise ValueError(error) from None
    if not decompressor.eof:
        raise ValueError("the compressed stream is incomplete")
    zigzag = np.zeros(count, f"u{width}")
    zigzag.view(np.uint8).reshape(count, width).T[: len(planes)] = planes
    integers = ((zigzag >> 1) ^ -(zigzag & 1)).view(f"i{width}")
    if step is None:
        return torch.from_numpy(view_as_integers(base) + integers).view(base.dtype).view(base.shape)
    return torch.from_numpy(_add_difference(integers.astype(np.float32), _flatten_to_numpy(base), step)).view(
        base.shape
    )


def _flatten_to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.reshape(-1).numpy()


def _estimate_magnitude(tensor: Tensor) -> float:
    """Estimate the typical value's magnitude. A few outlier channels must not coarsen the grid for all others."""
    magnitudes = sample_values(tensor, 8192).abs().double()
    typical = _MEDIAN_TO_STD * float(magnitudes[magnitudes > 0].median().nan_to_num())
    # The lower limit keeps quantized values within the integers that float32 represents exactly.
    return max(min(typical, float(magnitudes.square().mean().sqrt())), float(tensor.abs().max()) * 2**-10)


def _compute_norm(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum(dtype=np.float64))


def _quantize_difference(values: np.ndarray, base_values: np.ndarray, step: float | np.ndarray) -> np.ndarray:
    return np.rint((values - base_values) / step)


def _add_difference(quantized: np.ndarray, base_values: np.ndarray, step: float | np.ndarray) -> np.ndarray:
    return base_values + quantized * step


def _round_to_grid(values: np.ndarray, base_values: np.ndarray, step: float | np.ndarray) -> np.ndarray:
    return _add_difference(_quantize_difference(values, base_values, step), base_values, step)
