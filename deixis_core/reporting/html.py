"""Building blocks of self-contained HTML reports."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

from PIL import Image

_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
body { overflow-wrap: anywhere; -webkit-text-size-adjust: 100% }
h1 { font-size: 1.6rem } small { color: #595959 } mark { padding: 0 .3em } pre { white-space: pre-wrap }
.table { overflow-x: auto; margin: 1rem 0 } table { border-collapse: collapse; overflow-wrap: normal }
td, th { padding: .25rem .5rem; text-align: right; border-bottom: 1px solid #ddd }
td:first-child, th:first-child { text-align: left }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(300px, 100%), 1fr)); gap: 1rem }
figure { margin: 0 } img { max-width: 100% }
"""


def render_page(title: str, markup: Iterable[str], style: str = "") -> str:
    """Return an HTML document. `title` is plain text, `markup` is the HTML body, and `style` is additional CSS."""
    head = '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    title = escape(title)
    return "\n".join([f"{head}<title>{title}</title><style>{_STYLE}{style}</style><h1>{title}</h1>", *markup])


def render_table(rows: Sequence[Sequence[str]]) -> str:
    """Return an HTML table of plain text whose first row is the header. A wide table scrolls horizontally."""
    tags = ["th"] + ["td"] * len(rows)
    lines = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows))
    return '<div class="table"><table>' + "".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def encode_data_uri(image: Image.Image) -> str:
    """Return an RGB image as a JPEG data URI."""
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
