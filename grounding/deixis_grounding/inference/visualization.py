"""Draws boxes, masks and labels on an image."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from deixis_core.data.images import Size
from deixis_grounding.box_ops import compute_intersection
from deixis_grounding.data.records import Box

_COLORS = ("#00d0ff", "#ff4fa3", "#7dff5a", "#ffc400", "#b78cff", "#ff7a33", "#2dffd2", "#f4f4f4")
_MASK_OPACITY = 120
# Pillow's own font covers little beyond ASCII. It searches the fonts of Linux, macOS and Windows for these.
_SYSTEM_FONTS = ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc")
_NONCHARACTER = "\uffff"
# A label's candidate offsets from its position above the box, in label heights. They are tried in this order.
_LABEL_ROW_OFFSETS = np.array([0, 1, -1, 2, 3, -2, 4, -3, 5, -4, 6, -5, 7, -6, -7, -8])

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


class Shape(NamedTuple):
    """A box to draw, with an optional boolean mask of any size and a label that may be empty."""

    box: Box
    mask: np.ndarray | None
    label: str
    color_index: int


def get_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def draw_shapes(image: Image.Image, shapes: Iterable[Shape], size: Size | None = None) -> Image.Image:
    """Return a copy of `image` with `shapes`, whose boxes refer to an image of `size`, by default this one's."""
    canvas, scale = image.copy(), max(image.size) / max(size or image.size)
    outlines = []
    # Each mask is released once it is drawn, because a hundred masks of a large image would fill the memory.
    for box, mask, label, color_index in shapes:
        if mask is not None:
            alpha = Image.fromarray(mask.view(np.uint8) * np.uint8(_MASK_OPACITY))
            alpha = alpha.resize(canvas.size, Image.Resampling.NEAREST)
            if bounds := alpha.getbbox():
                canvas.paste(get_color(color_index), bounds, alpha.crop(bounds))
        x1, y1, x2, y2 = (value * scale for value in box)
        outlines.append(Shape((x1, y1, x2, y2), None, " ".join(label.split()), color_index))
    draw, unit = ImageDraw.Draw(canvas), max(canvas.size) / 400
    for shape in outlines:
        draw.rectangle(shape.box, outline=get_color(shape.color_index), width=max(1, round(1.6 * unit)))
    occupied: list[Box] = []
    for box, _, label, color_index in (shape for shape in outlines if shape.label):
        text, font = _choose_font(label, f"#{color_index + 1}", max(9, round(10 * unit)))
        _, _, width, height = draw.textbbox((2, 2), text + " ", font=font)
        if label_box := find_label_position(box, width + 1, height + 1, canvas.size, occupied):
            occupied.append(label_box)
            x, y = label_box[:2]
            draw.rectangle((x, y, x + width, y + height), fill=get_color(color_index))
            draw.text((x + 2, y), text, fill="black", font=font)
    return canvas


def find_label_position(
    box: Box, width: float, height: float, canvas_size: Size, occupied: Sequence[Box]
) -> Box | None:
    """Return a position near the top of `box` that overlaps no `occupied` one, or None if there is none."""
    xs = np.array([box[0], box[2] - width, box[2]]).clip(0, max(0, canvas_size[0] - width))
    ys = (max(0, box[1] - height) + height * _LABEL_ROW_OFFSETS).clip(0, max(0, canvas_size[1] - height))
    # Moving to the next x position costs as much as moving by two rows.
    costs = np.add.outer(np.arange(len(ys)), 2.5 * np.arange(len(xs)))
    corners_C2 = np.stack(np.meshgrid(xs, ys), axis=2).reshape(-1, 2)[costs.argsort(axis=None, kind="stable")]
    candidates_C4 = np.hstack([corners_C2, corners_C2 + (width, height)])  # noqa: RUF005  # An array addition.
    overlaps_CN = compute_intersection(candidates_C4[:, None], np.array(occupied).reshape(-1, 4))
    free = candidates_C4[(overlaps_CN < 1e-6).all(1)].tolist()
    return tuple(free[0]) if free else None


def _choose_font(label: str, placeholder: str, size: int) -> tuple[str, Font]:
    """Return the label and a font with all its characters. If there is none, `placeholder` replaces non-ASCII words."""
    default_font, *system_fonts = _load_fonts(size)
    if label.isascii():
        return label, default_font
    for font in system_fonts:
        missing_glyph = bytes(font.getmask(_NONCHARACTER))
        if all(character.isascii() or bytes(font.getmask(character)) != missing_glyph for character in label):
            return label, font
    return " ".join([placeholder, *filter(str.isascii, label.split())]), default_font


@lru_cache(maxsize=8)
def _load_fonts(size: int) -> list[Font]:
    fonts = [ImageFont.load_default(size)]
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return fonts
