"""Summarizes the training data before a run, so that a misread dataset is noticed early."""

import math
import os
import random
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from deixis_core.data.images import load_preview
from deixis_core.reporting.console import log_info
from deixis_core.serialization.files import write_atomically
from deixis_grounding.data import masks
from deixis_grounding.data.load_warnings import format_examples
from deixis_grounding.data.records import Dataset, Expression, ImageRecord
from deixis_grounding.expressions.config import ExpressionsConfig
from deixis_grounding.expressions.generator import ExpressionGenerator
from deixis_grounding.inference.visualization import Shape, draw_shapes

_SAMPLE_COUNT, _PRINTED_SAMPLE_COUNT, _COLUMN_COUNT = 12, 8, 4
_CELL_SIDE, _CAPTION_HEIGHT, _GAP = 320, 24, 8
_MAX_CAPTION_LENGTH, _LINE_LENGTH, _MAX_CLASSES_SHOWN = 44, 116, 100


def describe_dataset(dataset: Dataset, training_records: Sequence[ImageRecord]) -> str:
    """Return a multi-line summary of `dataset`, of which `training_records` are not held out."""
    wrapper = textwrap.TextWrapper(_LINE_LENGTH, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(
        [f"{dataset.path}: {dataset.format}", *map(wrapper.fill, _iterate_facts(dataset, training_records))]
    )


def _iterate_facts(dataset: Dataset, records: Sequence[ImageRecord]) -> Iterator[str]:
    if dataset.files != (dataset.path,):
        yield f"files: {', '.join(os.path.relpath(file, dataset.path) for file in dataset.files[:6])}"
    if directories := {os.path.dirname(record.file) for record in records}:  # noqa: PTH120 (`parent` is slow)
        yield f"images in {os.path.commonpath([Path(directory).absolute() for directory in directories])}"
    splits = Counter(split for record in dataset.records for split in record.splits)
    yield f"images by split: {', '.join(f'{split} {count:,}' for split, count in splits.most_common())}"
    if not records:
        yield "all of it is held out of training"
    if with_objects := [record for record in records if record.objects is not None]:
        objects = [annotation for record in with_objects for annotation in record.objects or []]
        counts = Counter(each.category for each in objects if not each.is_crowd)
        mask_count = sum(1 for each in objects if each.target.mask and not each.is_crowd)
        yield f"objects: {counts.total():,}, with masks: {mask_count:,}, crowds: {len(objects) - counts.total():,}"
        classes = [f"{name} {counts[name]:,}" for name in dict.fromkeys([*with_objects[0].categories, *counts])]
        yield f"classes: {format_examples(classes, _MAX_CLASSES_SHOWN, ', ')}"
        empty_count = sum(not record.objects for record in with_objects)
        advice = " They are negatives for every class. If they are unlabeled, set labels.empty_photos=skip."
        yield f"images without objects: {empty_count:,} of {len(with_objects):,}.{advice if empty_count else ''}"
    if region_count := sum(len(record.regions or ()) for record in records):
        yield f"non-exhaustive objects: {region_count:,}"
    if sentences := [expression for record in records for expression in record.expressions]:
        yield f"sentences: {len(sentences):,}, with no target: {sum(not each.targets for each in sentences):,}"


def show_samples(sets: Sequence[Sequence[ImageRecord]], config: ExpressionsConfig, sheet: Path | None) -> None:
    """Log sample expressions from each of `sets`, and draw them with their targets to the JPEG file `sheet`."""
    rng, sets = random.Random(0), [records for records in sets if records]
    chosen = [
        r for records in sets for r in rng.sample(records, min(len(records), math.ceil(_SAMPLE_COUNT / len(sets))))
    ]
    rng.shuffle(chosen)
    samples = [(r, expression) for r in chosen[:_SAMPLE_COUNT] if (expression := _sample_expression(r, config, rng))]
    captions = [f'"{expression.text}" ({len(expression.targets) or "no target"})' for _, expression in samples]
    log_info(f"Samples: {'; '.join(captions[:_PRINTED_SAMPLE_COUNT])}")
    if sheet is not None:
        with write_atomically(sheet) as temporary_path:
            _draw_sheet(samples).save(temporary_path, "JPEG", quality=90)
        log_info(f"Samples are drawn with their targets in {sheet}.")


def _sample_expression(record: ImageRecord, config: ExpressionsConfig, rng: random.Random) -> Expression | None:
    """Prefer an expression with targets, since only those show whether the boxes are aligned."""
    expressions = record.expressions
    if record.objects is not None and (not expressions or rng.random() < 0.5):
        expressions = ExpressionGenerator(record, rng).generate(config.per_image, config.kinds) or expressions
    return rng.choice([each for each in expressions if each.targets] or expressions) if expressions else None


def _draw_sheet(samples: Sequence[tuple[ImageRecord, Expression]]) -> Image.Image:
    width, height = _CELL_SIDE + _GAP, _CELL_SIDE + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (_COLUMN_COUNT * width, max(1, math.ceil(len(samples) / _COLUMN_COUNT)) * height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for index, (record, expression) in enumerate(samples):
        shapes: list[Shape] = []
        for target in expression.targets:
            mask = masks.decode_mask(masks.to_rle(target.mask, record.image_size, "")) if target.mask else None
            shapes.append(Shape(target.box, mask, "", len(shapes)))
        image = ImageOps.contain(load_preview(record.file, _CELL_SIDE), (_CELL_SIDE, _CELL_SIDE))
        x, y = index % _COLUMN_COUNT * width + _GAP // 2, index // _COLUMN_COUNT * height
        sheet.paste(draw_shapes(image, shapes, record.size), (x, y + _CAPTION_HEIGHT))
        text = textwrap.shorten(expression.text, _MAX_CAPTION_LENGTH, placeholder="...")
        draw.text((x, y + 5), text + ("" if shapes else ": no target"), fill="black", font=font)
    return sheet
