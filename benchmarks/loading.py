"""Decoding and resizing 12-megapixel JPEGs on one thread, against Pillow's open and resize."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.synthetic import write_images
from benchmarks.timing import compare_timings, require_close
from deixis_core.data.config import Resolution
from deixis_core.data.images import load_for_resolution
from deixis_core.reporting.console import print_tables


def load_with_deixis(paths: list[Path], side: int) -> list[np.ndarray]:
    return [load_for_resolution(path, 16, Resolution(max_pixels=side**2)).to_pixels(16) for path in paths]


def load_with_pillow(paths: list[Path], expected: list[np.ndarray]) -> list[np.ndarray]:
    return [np.asarray(Image.open(path).resize(pixels.shape[1::-1])) for path, pixels in zip(paths, expected)]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        paths, rows = sorted(write_images(Path(scratch, "images"), 6, 3464).iterdir()), []
        megabytes = np.mean([path.stat().st_size for path in paths]) / 1e6
        for side in (256, 512, 768):
            jobs = {
                "deixis": partial(load_with_deixis, paths, side),
                "pillow": partial(load_with_pillow, paths, load_with_deixis(paths, side)),
            }
            require_close(*(torch.tensor(np.concatenate(job(), axis=None)) for job in jobs.values()), 0.01)
            times = compare_timings(jobs, 3)
            rows.append(
                [
                    f"{side}²",
                    *(f"{1000 * t / len(paths):.0f}" for t in times.values()),
                    f"{times['pillow'] / times['deixis']:.2f}",
                ]
            )
    print_tables([[[f"{megabytes:.1f} MB files, to", "Deixis, ms", "Pillow, ms", "ratio"], *rows]])


if __name__ == "__main__":
    main()
