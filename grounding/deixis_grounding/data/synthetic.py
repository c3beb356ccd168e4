"""Synthetic scenes of colored shapes, on which every training stage can run without a dataset."""

import json
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from deixis_core.serialization.files import write_atomically
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.expressions.config import ExpressionKind
from deixis_grounding.expressions.generator import ExpressionGenerator

COLORS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 90, 230),
    "yellow": (240, 215, 40),
    "purple": (150, 60, 200),
    "white": (245, 245, 245),
}
_CROSS_ARM = 1 / 3
_OUTLINES = {
    "circle": [(math.cos(math.tau * i / 24), math.sin(math.tau * i / 24)) for i in range(24)],
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
    "triangle": [(0, -1), (1, 1), (-1, 1)],
    "cross": [
        (x * c - y * s, x * s + y * c)
        for c, s in ((1, 0), (0, 1), (-1, 0), (0, -1))
        for x, y in ((1, -_CROSS_ARM), (1, _CROSS_ARM), (_CROSS_ARM, _CROSS_ARM))
    ],
}
SHAPES = tuple(_OUTLINES)
_IMAGE_SIZES = ((128, 128), (144, 112), (112, 144))
_SIDE_RANGE, _MIN_GAP, _MAX_ATTEMPTS = (22, 44), 4, 50
_SUPERSAMPLING = 3
_EXPRESSIONS_PER_SCENE = 6


def draw_scene(rng: random.Random) -> tuple[Image.Image, list[dict[str, Any]]]:
    """Return an image, and for each of its shapes a COCO annotation without `id` and `image_id`."""
    width, height = rng.choice(_IMAGE_SIZES)
    gray = rng.randint(15, 90)
    background = tuple(gray + rng.randint(-10, 10) for _ in "rgb")
    canvas = Image.new("RGB", (width * _SUPERSAMPLING, height * _SUPERSAMPLING), background)
    # A scene has few shapes and colors, so that one word is rarely enough to identify an object.
    shapes, colors = rng.sample(SHAPES, rng.randint(2, 3)), rng.sample(list(COLORS), rng.randint(2, 4))
    annotations: list[dict[str, Any]] = []
    count = rng.randint(2, 5)
    for _ in range(_MAX_ATTEMPTS):
        side = rng.uniform(*_SIDE_RANGE)
        x, y = rng.uniform(1, width - side - 1), rng.uniform(1, height - side - 1)
        gaps = (
            max(x - u - s, u - x - side, y - v - s, v - y - side) for u, v, s, _ in (a["bbox"] for a in annotations)
        )
        if len(annotations) == count or any(gap < _MIN_GAP for gap in gaps):
            continue
        shape, color = rng.choice(shapes), rng.choice(colors)
        outline = (np.array(_OUTLINES[shape]) + 1) * side / 2 + (x, y)
        fill = tuple(min(255, channel + rng.randint(-20, 20)) for channel in COLORS[color])
        ImageDraw.Draw(canvas).polygon((outline * _SUPERSAMPLING).flatten().tolist(), fill)
        geometry = {
            "bbox": np.round([x, y, side, side], 2).tolist(),
            "segmentation": [outline.round(2).ravel().tolist()],
        }
        annotations.append({"category_id": SHAPES.index(shape), "attributes": {"colour": color}} | geometry)
    return canvas.reduce(_SUPERSAMPLING), annotations


def write_scenes(directory: Path, train: int, test: int, kinds: Mapping[ExpressionKind, float]) -> None:
    """Write `train` scenes to train.json as COCO, and expressions of `kinds` about `test` others to test.jsonl."""
    with write_atomically(directory) as root:
        _write_coco(root, "train", train)
        test_labels = _write_coco(root, "test", test)
        rng, rows = random.Random(0), []
        for record in load_dataset(test_labels, None).records:
            for each in ExpressionGenerator(record, rng).generate(_EXPRESSIONS_PER_SCENE, kinds):
                targets = {"boxes": [t.box for t in each.targets], "masks": [t.mask for t in each.targets]}
                rows.append({"image": record.name, "text": each.text, **targets, "split": "test", "kind": each.kind})
        (root / "test.jsonl").write_text("".join(json.dumps(row, default=list) + "\n" for row in rows))
        test_labels.unlink()
        (root / "counts.json").write_text(json.dumps({"train": train, "test": test}))


def _write_coco(root: Path, split: str, count: int) -> Path:
    (root / split).mkdir(parents=True)
    images, annotations = [], list[dict[str, Any]]()
    for index in range(count):
        image, labels = draw_scene(random.Random(f"{split} {index}"))
        image.save(root / (name := f"{split}/{index:05d}.png"), compress_level=1)
        images.append({"id": index, "file_name": name, "width": image.width, "height": image.height})
        annotations += [each | {"image_id": index, "id": n} for n, each in enumerate(labels, len(annotations) + 1)]
    categories = [{"id": index, "name": shape} for index, shape in enumerate(SHAPES)]
    path = root / f"{split}.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path
