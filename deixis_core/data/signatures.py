"""Image signatures: small summaries from which a resized or re-encoded copy of an image can be recognized.

A signature has two parts. The perceptual hash is 16 random projections of a contrast-normalized 32 x 32 thumbnail. It
finds similar images, but cannot separate the frames of a fixed camera. The sketch can: it is a count sketch of a YCbCr
thumbnail, in which each bucket holds a signed sum of cells modulo 256. A small local change shifts a few buckets a lot,
whereas compression noise shifts all of them a little. The modulus discards the image content and keeps the differences.

Models store signatures (see `training_record`), so a change to any constant here needs a new record format.
"""

import hashlib
import math
import zlib
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from deixis_core.data.images import ImageBytes, Size, load_reduced
from deixis_core.errors import UserError

HASH_SIZE = 16
_HASH_GRID = 32
_SKETCH_STEPS_PER_LEVEL = 8
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32)
# From its high bits down, a size code holds 7 bits of log area, an 8-bit hash of the size, and a "lossless" flag.
_AREA_SHIFT, _AREA_STEPS_PER_DOUBLING = 9, 4


class _SketchLevel(NamedTuple):
    grid: int
    """Side of the luma thumbnail. The chroma thumbnails have half that side."""
    min_decoded_side: int
    error_limits: tuple[float, float]
    """Bounds on the largest bucket error of a copy, in units of the expected noise."""


# By bucket count. The limits and the noise model in `is_copy` were fitted on resized and recompressed photographs.
_SKETCH_LEVELS = {
    8: _SketchLevel(16, 64, (3, 3)),
    96: _SketchLevel(32, 256, (3.5, 4.5)),
    384: _SketchLevel(32, 256, (4, 7)),
    1536: _SketchLevel(64, 512, (4, 9)),
}
SKETCH_SIZES = tuple(_SKETCH_LEVELS)
MIN_SKETCH_SIZE, MAX_SKETCH_SIZE = min(SKETCH_SIZES), max(SKETCH_SIZES)
MIN_PRECISE_SKETCH_SIZE = 384
"""The smallest sketch that detects a faint stain."""
# Within a level's limits, the largest error of a copy is at most this multiple of the RMS error.
_MAX_PEAK_TO_RMS = 6.5
_SMOOTHED_ERROR_LIMITS = (3.25, 9)
_LOSSLESS_ERROR_LIMIT = 1.5
_MAX_MEAN_COLOR_ERROR = 4


@cache
def get_signature_dtype(sketch_size: int) -> np.dtype:
    """Return the structured dtype of signatures whose sketch has `sketch_size` buckets."""
    return np.dtype(
        [
            ("digest", "<u8"),  # Of the file's bytes; 0 if it cannot be read.
            ("size", "<u4", 2),  # Upright width and height; 0 if the image cannot be decoded.
            ("size_code", "<u2"),
            ("contrast", "<f4"),
            ("hash", "<f4", HASH_SIZE),
            ("mean_color", "u1", 3),
            ("sketch", "u1", (sketch_size,)),
            ("texture", "u1", (sketch_size,)),  # The standard deviation of the pixels within each bucket's cells.
        ]
    )


def compute_signature(image: ImageBytes, sketch_size: int) -> np.ndarray:
    """Return a 0-d array of `get_signature_dtype(sketch_size)`. With a `sketch_size` of 0, only the digest is set."""
    signature = np.zeros((), get_signature_dtype(sketch_size))
    signature["digest"] = int.from_bytes(hashlib.sha256(image.content).digest()[:8])
    if not sketch_size:
        return signature
    grid, min_decoded_side, _ = _SKETCH_LEVELS[sketch_size]
    try:
        decoded, (left, top, right, bottom), size, is_lossless = load_reduced(image, min_decoded_side)
    except UserError:
        return signature

    def downsample(plane: np.ndarray, side: int) -> np.ndarray:
        rows = _get_resampling_matrix(decoded.height, top, bottom, side)
        return (rows @ plane @ _get_resampling_matrix(decoded.width, left, right, side).T).ravel()

    rgb = np.asarray(decoded).reshape(-1, 3).astype(np.float32)
    planes = (_RGB_TO_YCBCR @ rgb.T).reshape(3, decoded.height, decoded.width)
    sides = (grid, grid // 2, grid // 2)
    means = [downsample(plane, side) for plane, side in zip(planes, sides)]
    variances = [downsample(plane * plane, side) - mean * mean for plane, side, mean in zip(planes, sides, means)]
    mean_color = [mean.mean() for mean in means]
    cells = np.concatenate([mean - color for mean, color in zip(means, mean_color)])
    signs, buckets = _get_sketch_layout(len(cells), sketch_size)
    sums = (cells * signs)[buckets].sum(1) / math.sqrt(buckets.shape[1])
    thumbnail = downsample(planes[0], _HASH_GRID)
    contrast = thumbnail.std()

    signature["size"] = size
    signature["size_code"] = _encode_size(size, is_lossless)
    signature["contrast"] = contrast
    signature["hash"] = _get_hash_projections() @ (thumbnail - thumbnail.mean()) / (_HASH_GRID * max(contrast, 1))
    signature["mean_color"] = np.rint(np.add(mean_color, (0, 127.5, 127.5))).clip(0, 255)
    signature["sketch"] = np.rint(sums * _SKETCH_STEPS_PER_LEVEL).astype(np.int64) % 256
    signature["texture"] = np.rint(np.sqrt(np.concatenate(variances)[buckets].mean(1).clip(0)))
    return signature


def have_same_size(first: np.void, second: np.void) -> bool:
    return bool(first["size_code"] >> 1 == second["size_code"] >> 1)


def compute_sketch_distances(query: np.void, references: np.ndarray) -> np.ndarray:
    """Return the absolute difference in each bucket, as uint8 of shape (references, buckets)."""
    return np.abs((references["sketch"] - query["sketch"]).view(np.int8)).view(np.uint8)


def is_copy(query: np.void, reference: np.void) -> bool:
    """Return whether resizing and compression explain the difference between two signatures with equal sketch sizes.

    `reference` needs only the fields `size_code`, `mean_color` and `sketch`.
    """
    if np.abs(query["mean_color"].astype(int) - reference["mean_color"]).max() > _MAX_MEAN_COLOR_ERROR:
        return False
    grid, _, error_limits = _SKETCH_LEVELS[len(query["sketch"])]
    log_area = (int(min(query["size_code"], reference["size_code"])) >> _AREA_SHIFT) / _AREA_STEPS_PER_DOUBLING
    cells_per_pixel = grid / 2 ** (log_area / 2)
    is_resized = not have_same_size(query, reference)
    # Resizing without antialiasing disturbs single cells, and an object several adjacent ones. Only the larger sketches
    # have few enough cells per bucket to tell the two apart.
    is_smoothed = is_resized and len(query["sketch"]) >= MIN_PRECISE_SKETCH_SIZE
    # Compression noise grows as the cells get fewer pixels. Resampling adds noise in proportion to the texture.
    texture_weight = 0.25 if is_smoothed else 0.5 if is_resized else 0.15
    noise = np.hypot(0.4 + 2 * cells_per_pixel, texture_weight * cells_per_pixel * query["texture"])
    errors = (reference["sketch"] - query["sketch"]).view(np.int8) / (_SKETCH_STEPS_PER_LEVEL * noise)
    rms_error = np.sqrt(np.mean(errors**2))
    if is_smoothed:
        return bool(
            _compute_smoothed_peak(errors, grid) <= np.clip(_MAX_PEAK_TO_RMS * rms_error, *_SMOOTHED_ERROR_LIMITS)
        )
    if query["size_code"] == reference["size_code"] and query["size_code"] % 2:
        return bool(np.abs(errors).max() <= _LOSSLESS_ERROR_LIMIT)
    return bool(np.abs(errors).max() <= np.clip(_MAX_PEAK_TO_RMS * rms_error, *error_limits))


def _compute_smoothed_peak(errors: np.ndarray, grid: int) -> float:
    """Give each cell the error of its bucket, and return the largest mean over 2 x 2 adjacent cells."""
    signs, buckets = _get_sketch_layout(grid**2 * 3 // 2, len(errors))
    cells = np.empty(len(signs))
    cells[buckets] = errors[:, None]
    planes = (plane.reshape(grid, -1) for plane in np.split(cells * signs, [grid**2]))
    return max(np.abs(p[1:, 1:] + p[1:, :-1] + p[:-1, 1:] + p[:-1, :-1]).max() / 4 for p in planes)


def _encode_size(size: Size, is_lossless: bool) -> int:
    log_area = max(1, round(math.log2(math.prod(size)) * _AREA_STEPS_PER_DOUBLING))
    return log_area << _AREA_SHIFT | zlib.crc32(b"%d %d" % size) % 256 << 1 | is_lossless


@lru_cache(maxsize=256)
def _get_resampling_matrix(length: int, start: float, end: float, side: int) -> np.ndarray:
    """Return the (side, length) matrix of Pillow's antialiased bilinear filter for the pixels from `start` to `end`."""
    step = (end - start) / side
    offsets = np.arange(0.5, length) - (start + step * np.arange(0.5, side))[:, None]
    weights = (1 - np.abs(offsets) / max(step, 1)).clip(0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _generate_signs(seed: bytes, count: int) -> np.ndarray:
    # SHAKE gives the same bits in every release, which NumPy's generators do not guarantee.
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(seed).digest(count // 8), np.uint8))
    return bits.astype(np.float32) * 2 - 1


@cache
def _get_hash_projections() -> np.ndarray:
    return _generate_signs(b"deixis", HASH_SIZE * _HASH_GRID**2).reshape(HASH_SIZE, -1) / np.float32(HASH_SIZE**0.5)


@cache
def _get_sketch_layout(cell_count: int, sketch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's sign, and each bucket's cell indices as an array of shape (buckets, cells per bucket)."""
    sort_keys = np.frombuffer(hashlib.shake_128(b"buckets").digest(4 * cell_count), "<u4")
    return _generate_signs(b"signs", cell_count), np.argsort(sort_keys, kind="stable").reshape(sketch_size, -1)
