"""Image decoding. Every input becomes an 8-bit RGB image with its EXIF orientation applied."""

import io
import math
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from deixis_core.data.config import Resolution
from deixis_core.data.pixel_arrays import is_tensor, scale_to_uint8, to_hwc_array
from deixis_core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ImageBytes:
    """An encoded image in memory, such as a member of a shard."""

    name: str
    content: bytes


type ImageSource = str | Path | bytes | IO[bytes] | ImageBytes | Image.Image | np.ndarray | Tensor
Size = tuple[int, int]
"""Width and height in pixels."""
Grid = tuple[int, int]
"""Rows and columns of patches."""

MAX_PIXELS = 150_000_000
# An allowlist, because Pillow passes PostScript to Ghostscript whatever the file's extension is.
_PILLOW_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"]
# EXIF orientations that swap the axes, and those that reverse the upright image's x or y axis.
_TRANSPOSED, _X_REVERSED, _Y_REVERSED = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)
_16_BIT_COLOR_MODE = re.compile(r"RGBA?;16[BLN]")

# A caller's PIL image or file object is read lazily, and may occur twice in a list that several threads decode.
_CALLER_OBJECT_LOCK = threading.Lock()


@dataclass(frozen=True)
class DecodedImage:
    """A decoded image, its target patch grid, and the size of the upright original."""

    image: Image.Image
    grid: Grid
    original_size: Size

    def to_pixels(self, patch_size: int) -> np.ndarray:
        """Return the image resized to its grid, as uint8 of shape (rows * patch_size, columns * patch_size, 3)."""
        rows, columns = self.grid
        return np.asarray(self.image.resize((columns * patch_size, rows * patch_size), Image.Resampling.BICUBIC))


class ReducedImage(NamedTuple):
    """An image that was decoded at a fraction of its size."""

    image: Image.Image
    box: tuple[float, float, float, float]
    """The xyxy region of `image` that covers the original exactly. The decoder rounds the reduced size up."""
    original_size: Size
    is_lossless: bool


def is_image_batch(value: object) -> bool:
    """Return whether `value` holds several images: an NCHW or NHWC array or tensor, or an iterable of images."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return np.ndim(value) == 4  # type: ignore[arg-type]
    is_encoded_image = isinstance(value, str | bytes | bytearray | memoryview) or hasattr(value, "read")
    return isinstance(value, Iterable) and not is_encoded_image


def normalize_image_source(source: Any) -> str | Path | ImageBytes | Image.Image | np.ndarray:
    """Return `source` in a form that can be decoded repeatedly.

    A file object is read from its start, so it may be closed afterwards. A tensor becomes an HWC array on the host.
    """
    if isinstance(source, str | Path | ImageBytes | Image.Image):
        return source
    if isinstance(source, os.PathLike):
        return Path(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return ImageBytes("The image", bytes(source))
    if not hasattr(source, "read"):
        return to_hwc_array(source)
    name = source.name if isinstance(getattr(source, "name", None), str) else "The image"
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        raise UserError(f"{name} is closed or was opened in text mode. Open it with mode 'rb'.")
    with _CALLER_OBJECT_LOCK:
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        return ImageBytes(name, source.read())


def compute_patch_grid(size: Size, patch_size: int, resolution: Resolution) -> Grid:
    """Return the patch grid for an image of `size` pixels, by SigLino's rule.

    Each side is rounded to whole patches. An image above `max_pixels` is scaled down and its sides are rounded down;
    an image below `min_pixels` is scaled up and its sides are rounded up.
    """
    if resolution.square:
        side = max(1, round(math.sqrt(resolution.max_pixels) / patch_size))
        return side, side
    width, height = size
    rows, columns = max(1, round(height / patch_size)), max(1, round(width / patch_size))
    round_side: Callable[[float], int]
    if rows * columns * patch_size**2 > resolution.max_pixels:
        area, round_side = resolution.max_pixels, math.floor
    elif rows * columns * patch_size**2 < resolution.min_pixels:
        area, round_side = resolution.min_pixels, math.ceil
    else:
        return rows, columns
    divisor = math.sqrt(width * height / area)
    # The short side has at least one patch, so an extreme aspect ratio could otherwise exceed the area.
    max_side = max(1, round_side(area / patch_size**2))
    rows, columns = (min(max(1, round_side(side / divisor / patch_size)), max_side) for side in (height, width))
    return rows, columns


def load_image(source: ImageSource) -> Image.Image:
    """Decode an image at its full size. Raises UserError if it is missing, corrupt or too large."""
    with _open_image(source) as image:
        return _to_upright_rgb(image)


def load_for_resolution(source: ImageSource, patch_size: int, resolution: Resolution) -> DecodedImage:
    """Decode an image at a size that suffices for its patch grid under `resolution`."""
    with _open_image(source) as image:
        size = _get_upright_size(image)
        grid = compute_patch_grid(size, patch_size, resolution)
        # At twice the target size, reduced decoding has no measurable effect on the resized pixels.
        _request_scale(image, source, 2 * patch_size * max(grid[0] / size[1], grid[1] / size[0]))
        return DecodedImage(_to_upright_rgb(image), grid, size)


def load_preview(source: ImageSource, longest_side: int) -> Image.Image:
    """Decode an image for display, with its longer side between `longest_side / 2` and `longest_side` pixels."""
    with _open_image(source) as image:
        size = _get_upright_size(image)
        scale = min(max(*size, longest_side / 2), longest_side) / max(size)
        _request_scale(image, source, scale)
        return _to_upright_rgb(image).resize((max(1, round(size[0] * scale)), max(1, round(size[1] * scale))))


def load_reduced(source: ImageSource, min_side: int) -> ReducedImage:
    """Decode an image at a reduced size, but with each side at least `min_side` pixels if the original's is."""
    with _open_image(source) as image:
        size, orientation = _get_upright_size(image), _get_orientation(image)
        is_lossy_tiff = "jpeg" in str(image.info.get("compression"))
        is_lossless = image.format in ("PNG", "BMP", "TIFF") and image.mode != "P" and not is_lossy_tiff
        scale = _request_scale(image, source, min_side / min(size))
        upright = _to_upright_rgb(image)
        width, height = min(size[0] * scale, upright.width), min(size[1] * scale, upright.height)
        left = upright.width - width if orientation in _X_REVERSED else 0
        top = upright.height - height if orientation in _Y_REVERSED else 0
        # Only JPEG decodes at a reduced size. Other formats, and very large JPEGs, are reduced by averaging.
        x_factor, y_factor = (max(1, side // (2 * min_side)) for side in upright.size)
        box = left / x_factor, top / y_factor, (left + width) / x_factor, (top + height) / y_factor
        reduced = upright.reduce((x_factor, y_factor)) if x_factor * y_factor > 1 else upright
        return ReducedImage(reduced, box, size, is_lossless)


def read_image_size(source: ImageSource) -> Size:
    """Return the size of the upright image. Only the header is read where the format allows it."""
    with _open_image(source) as image:
        return _get_upright_size(image)


def _request_scale(image: Image.Image, source: ImageSource, min_scale: float) -> float:
    """Let a JPEG decode at a fraction of its size, which is several times faster. Returns that fraction."""
    width = image.width
    min_size = math.ceil(width * min_scale), math.ceil(image.height * min_scale)
    # `draft` modifies the image, so it is not applied to the caller's own.
    draft = None if image is source else image.draft("RGB", min_size)
    return draft[1][2] / width if draft else 1


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    source = normalize_image_source(source)
    name = source if isinstance(source, str | Path) else getattr(source, "name", "The image")
    too_large_message = f"{name} has more than {MAX_PIXELS:,} pixels. Downscale it first."
    try:
        if isinstance(source, np.ndarray):
            image = Image.fromarray(scale_to_uint8(source))
        else:
            image = source if isinstance(source, Image.Image) else _open_encoded(source)
        with nullcontext() if image is source else image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(too_large_message)
            if not image.width or not image.height:
                raise UserError(f"{name} has no pixels.")
            if isinstance(source, Image.Image):
                with _CALLER_OBJECT_LOCK:
                    image.load()
                    image.getexif()
            elif not isinstance(source, np.ndarray):
                _rescale_16_bit_color(image, source)
            yield image
    except Image.DecompressionBombError:
        raise UserError(too_large_message) from None
    except FileNotFoundError:
        raise UserError(f"No image at {name}. Check the path.") from None
    except UnidentifiedImageError:
        raise UserError(f"{name} is not an image. Supported formats: {', '.join(_PILLOW_FORMATS)}, HEIC.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(f"{name} cannot be decoded ({str(error).strip()}). Copy or save it again.") from None


def _open_encoded(source: str | Path | ImageBytes) -> ImageFile.ImageFile:
    file = io.BytesIO(source.content) if isinstance(source, ImageBytes) else source
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            return Image.open(file, formats=_PILLOW_FORMATS)
        except UnidentifiedImageError:
            import pi_heif

            pi_heif.register_heif_opener()
            return Image.open(file, formats=["HEIF"])


def _rescale_16_bit_color(image: Any, source: str | Path | ImageBytes) -> None:
    """Pillow keeps only the high byte of 16-bit color, so decode again with swapped byte order for the low byte."""
    arguments = image.tile[0].args if image.format in ("PNG", "TIFF") and image.tile else ""
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    if not _16_BIT_COLOR_MODE.fullmatch(raw_mode):
        return
    swapped_mode = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
    swapped_arguments = swapped_mode if isinstance(arguments, str) else (swapped_mode, *arguments[1:])
    with _open_encoded(source) as swapped:
        swapped.tile = [tile._replace(args=swapped_arguments) for tile in swapped.tile]
        pixels = np.asarray(image).astype(np.uint16) << 8 | np.asarray(swapped)
    image.frombytes(scale_to_uint8(pixels).tobytes())


def _get_orientation(image: Image.Image) -> int | None:
    # Pillow's TIFF reader applies the orientation itself.
    return None if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)


def _get_upright_size(image: Image.Image) -> Size:
    return (image.height, image.width) if _get_orientation(image) in _TRANSPOSED else image.size


def _to_upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        image = Image.fromarray(scale_to_uint8(np.asarray(image.convert("I;16") if image.mode == "I" else image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
