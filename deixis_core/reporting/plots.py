"""Charts for HTML reports, as inline SVG. matplotlib is imported only when a chart is drawn."""

import io
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Point = tuple[float, float]

LINE_COLORS = ("#1f6fd0", "#d1495b", "#2a9d62", "#b07800", "#8757c9", "#008b9a", "#555555")
BAR_COLORS = ("#aab4c2", *LINE_COLORS)
_MAX_MARKED_POINTS = 30


def render_line_chart(series: Mapping[str, Sequence[Point]], x_label: str, y_label: str) -> str:
    """Return an HTML figure with a line through each named series of (x, y) points. Non-finite points are omitted."""
    axes = create_axes(x_label, y_label)
    for points, color in zip(series.values(), cycle(LINE_COLORS)):
        finite_points = [point for point in points if math.isfinite(point[1])]
        axes.plot(*zip(*finite_points), color=color, marker="." if len(finite_points) <= _MAX_MARKED_POINTS else "")
    if all(x == int(x) for points in series.values() for x, _ in points):
        axes.locator_params("x", integer=True, min_n_ticks=1)
    return render_figure(axes, render_legend(series, LINE_COLORS))


def render_bar_chart(
    positions: Sequence[float], series: Mapping[str, Sequence[float]], x_label: str, y_label: str
) -> str:
    """Return an HTML figure with bars at evenly spaced integer `positions`. Later series cover earlier ones."""
    axes = create_axes(x_label, y_label)
    spacing = (positions[-1] - positions[0]) / (len(positions) - 1) if len(positions) > 1 else 1
    for heights, color in zip(series.values(), cycle(BAR_COLORS)):
        axes.bar(positions, heights, width=0.85 * spacing, color=color)
    axes.locator_params(integer=True, min_n_ticks=1)
    return render_figure(axes, render_legend(series, BAR_COLORS))


def create_axes(x_label: str, y_label: str) -> "Axes":
    """Return the axes of a new figure that fits one column of a report. It does not use pyplot's global state."""
    from matplotlib.figure import Figure

    # Fixed margins: a layout engine would double the rendering time.
    axes = Figure(figsize=(4.2, 2.9)).add_axes((0.18, 0.17, 0.77, 0.76), axisbelow=True)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.locator_params(nbins=4)
    axes.ticklabel_format(useOffset=False, scilimits=(-3, 6))
    axes.grid(axis="y", color="#ddd")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def render_figure(axes: "Axes", caption_html: str = "") -> str:
    """Return the figure of `axes` as an HTML figure that scales with the page. Its text stays text."""
    import matplotlib

    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "deixis"}), warnings.catch_warnings():
        # The browser renders the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        matplotlib_figure = axes.get_figure(root=True)
        assert matplotlib_figure is not None
        matplotlib_figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    label = escape(f"{axes.get_ylabel()} by {axes.get_xlabel()}")
    svg = f'<svg role="img" aria-label="{label}" style="max-width:100%;height:auto"'
    return f"<figure><figcaption>{caption_html}</figcaption>{svg}{buffer.getvalue().partition('<svg')[2]}</figure>"


def render_legend(names: Iterable[str], colors: Sequence[str] = LINE_COLORS) -> str:
    """Return a legend in HTML, which unlike matplotlib's wraps long names and never covers the data."""
    return " &nbsp; ".join(
        f'<span style="color:{color}">■</span>&nbsp;{escape(name)}' for name, color in zip(names, cycle(colors))
    )
