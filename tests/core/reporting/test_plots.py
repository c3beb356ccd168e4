import re
import subprocess
import sys
from xml.etree import ElementTree

from deixis_core.reporting import plots


def list_svg_texts(figure):
    svg = ElementTree.fromstring(re.search(r"<svg.*</svg>", figure, re.DOTALL)[0])
    return [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_line_chart_plots_finite_points_and_keeps_labels_as_text(monkeypatch):
    rendered_axes, render_figure = [], plots.render_figure
    monkeypatch.setattr(
        plots, "render_figure", lambda axes, *args: rendered_axes.append(axes) or render_figure(axes, *args)
    )
    series = {"<b>": [(1, 0.5), (2, float("nan")), (3, -2.0)], "empty": [(1, float("inf"))]}
    figure = plots.render_line_chart(series, "step", r"$\loss$ <script> 猫")
    assert [line.get_xydata().tolist() for line in rendered_axes[0].lines] == [[[1, 0.5], [3, -2]]]
    assert {"step", r"$\loss$ <script> 猫", "1", "2", "3"} <= set(list_svg_texts(figure))
    assert "<b>" not in figure and "<script>" not in figure and "&lt;b&gt;" in figure


def test_bar_chart_axis_covers_the_tallest_bar():
    figure = plots.render_bar_chart([1, 2, 3], {"all": [400, 100, 50], "selected": [20, 20, 20]}, "cluster", "images")
    assert max(int(text) for text in list_svg_texts(figure) if text.isdigit()) in range(300, 421)


def test_opening_models_and_reports_imports_no_heavy_library():
    modules = "deixis_core.reporting.plots, deixis_core.serialization.job_identity, deixis_core.quantization"
    code = f"import sys, {modules}; print(*sys.modules.keys() & {{'matplotlib', 'torch', 'rich', 'huggingface_hub'}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
