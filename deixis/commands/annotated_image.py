"""Saves the image of `predict --save`. It may replace an earlier one, which an EXIF tag marks, but no other file."""

from pathlib import Path

from PIL import ExifTags, Image

from deixis_core.errors import UserError
from deixis_core.serialization.files import write_atomically

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_SOFTWARE_TAG = "deixis predict"


def check_output_path(path: Path, source: Path) -> None:
    """Raise UserError unless the annotated copy of the image `source` may be written to `path`."""
    if path.suffix.lower() not in _FORMATS:
        raise UserError(f"{path} has no known image extension. End it in .png or .jpg.")
    if path.exists() and (path.samefile(source) or not _is_annotated_image(path)):
        raise UserError(f"--save would write over {path}. Choose another file, or remove it.")


def save_annotated_image(image: Image.Image, path: Path) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _SOFTWARE_TAG
    with write_atomically(path) as staging_path:
        image.save(staging_path, _FORMATS[path.suffix.lower()], exif=exif)


def _is_annotated_image(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.getexif().get(ExifTags.Base.Software) == _SOFTWARE_TAG
    except (OSError, Image.DecompressionBombError):
        return False
