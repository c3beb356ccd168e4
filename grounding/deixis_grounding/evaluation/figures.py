"""Draws predictions and ground truth on an image, as a figure of an HTML report."""

from collections.abc import Mapping, Sequence
from html import escape

from PIL import ImageDraw, ImageOps

from deixis_core.data.images import load_preview
from deixis_core.reporting import html
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.inference.visualization import Shape, draw_shapes, get_color

# Indices into the palette of `draw_shapes`.
OTHER_COLOR, WRONG_COLOR, TARGET_COLOR = 0, 1, 2
_IMAGE_SIDE, _TARGET_LINE_WIDTH = 560, 6


def render_figure(record: ImageRecord, shapes: Sequence[Shape], caption_html: str) -> str:
    """Return a figure of `shapes` on the record's image. Ground truth's wide line shows under a prediction."""
    image = ImageOps.contain(load_preview(record.file, _IMAGE_SIDE), (_IMAGE_SIDE, _IMAGE_SIDE))
    scale = max(image.size) / max(record.image_size)
    for box, _, _, color in shapes:
        if color == TARGET_COLOR:
            # Pillow widens a line inwards, where it would hide a small object.
            outline = [value * scale + sign * _TARGET_LINE_WIDTH / 2 for value, sign in zip(box, (-1, -1, 1, 1))]
            ImageDraw.Draw(image).rectangle(outline, outline=get_color(color), width=_TARGET_LINE_WIDTH)
    source = html.encode_data_uri(draw_shapes(image, shapes, record.size))
    caption_html += f"<br><small>{escape(record.name)}</small>"
    return f'<figure><img alt="" src="{source}"><figcaption>{caption_html}</figcaption></figure>'


def render_gallery(legend: Mapping[str, int], figures: Sequence[str]) -> str:
    """Return a grid of `figures` under a `legend`, which maps descriptions to colors."""
    marks = " ".join(f'<mark style="background:{get_color(color)}">{name}</mark>' for name, color in legend.items())
    style = "grid-template-columns:repeat(auto-fill,minmax(min(420px,100%),1fr))"
    return f'<p>{marks}</p><div class="figures" style="{style}">{"".join(figures)}</div>'
