"""Error rates of near-duplicate detection for each sketch size, on a directory of photographs."""

import argparse
import io
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw

from deixis_core.data.discovery import find_images
from deixis_core.data.images import ImageBytes, load_image
from deixis_core.data.training_record import TrainingImageRecord
from deixis_core.reporting.console import print_tables

# Training set sizes that select each of the four sketch sizes. Held-out detection uses the largest sketch.
TRAINING_SET_SIZES = (2_000, 9_000, 30_000, 112_000)
RNG = random.Random(0)


def encode_image(image: Image.Image, quality: int = 90, image_format: str = "JPEG") -> ImageBytes:
    image.save(content := io.BytesIO(), image_format, quality=quality)
    return ImageBytes("image", content.getvalue())


def sample_box(image: Image.Image, side: int) -> tuple[int, int, int, int]:
    x, y = RNG.randrange(image.width - side), RNG.randrange(image.height - side)
    return x, y, x + side, y + side


def add_object(image: Image.Image) -> Image.Image:
    image = image.copy()
    image.paste(tuple(RNG.randbytes(3)), sample_box(image, 24))
    return image


def add_stain(image: Image.Image) -> Image.Image:
    box, stain = sample_box(image, 32), Image.new("RGB", image.size)
    ImageDraw.Draw(stain).ellipse(box, fill=(10, 10, 10))
    return (ImageChops.subtract if np.asarray(image.crop(box)).mean() > 127 else ImageChops.add)(image, stain)


def rotate_hue(image: Image.Image) -> Image.Image:
    luma, blue, red = image.convert("YCbCr").split()
    return Image.merge("YCbCr", (luma, red, blue)).convert("RGB")


EDITS: dict[str, Callable[[Image.Image], ImageBytes]] = {
    "copy: JPEG quality 50": lambda image: encode_image(image, 50),
    "copy: WebP quality 50": lambda image: encode_image(image, 50, "WEBP"),
    "copy: a quarter of the side, quality 75": lambda image: encode_image(
        image.resize((image.width // 4, image.height // 4)), 75
    ),
    "copy: stretched to 256 x 256": lambda image: encode_image(image.resize((256, 256)), 75),
    "copy: 224 x 224, nearest neighbor": lambda image: encode_image(image.resize((224, 224), Image.Resampling.NEAREST)),
    "distinct: 24-pixel object": lambda image: encode_image(add_object(image)),
    "distinct: 32-pixel stain of 10 levels": lambda image: encode_image(add_stain(image)),
    "distinct: other hue": lambda image: encode_image(rotate_hue(image)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    paths = RNG.sample(find_images(arguments.directory), arguments.count)
    records = {size: TrainingImageRecord.from_images(paths, size) for size in TRAINING_SET_SIZES}
    match_counts = Counter[tuple[str, int]]()
    for name, edit in EDITS.items():
        queries = [edit(load_image(path)) for path in paths]
        for size, record in records.items():
            match_counts[name, size] = sum(map(bool, record.find_matches(queries)))
    rows = [[name, *(f"{100 * match_counts[name, size] / len(paths):.1f}" for size in records)] for name in EDITS]
    print_tables([[["% matched, by training set size", *(f"{size:,}" for size in records)], *rows]])


if __name__ == "__main__":
    main()
