"""A run's report.html: the task's summary, sample predictions and curves, in one self-contained file."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from statistics import fmean

from PIL import Image, ImageOps

from deixis_core.reporting.html import encode_data_uri, render_page, render_table
from deixis_core.reporting.plots import Point, render_line_chart
from deixis_core.serialization.files import read_text, write_atomically
from deixis_core.training.run_directory import RunDirectory
from deixis_core.training.schedule import Schedule

DETAIL_PREFIX = "class/"
"""Validation scores with this prefix are stored, but are not printed or plotted."""
_WRITE_INTERVAL_SECONDS = 15
# Plotting takes about a second, during which no step runs.
_PLOT_INTERVAL_SECONDS = 60
_MAX_POINTS = 300
_IMAGE_SIDE = 640
_TASK_SECTIONS_MARKER = "<!-- task sections -->"
_TRAINING_LABELS = {
    "lr": "learning rate",
    "gradient_norm": "gradient norm",
    "loss_scale": "loss scale",
    "tokens_per_second": "tokens per second",
    "waiting_for_data": "fraction of time waiting for data",
}
_UNPLOTTED_KEYS = {"step", "seconds", "epoch", "unreadable_images"}
_SECTION_CAPTIONS = {
    "Validation": "Scores on the validation data.",
    "Losses": "Each point is the mean since the previous one. Terms are shown before their loss weights are applied.",
    "Drift": "The distance of the features from those of the initial model.",
    "Expert load": "The tokens of the least and the most used expert, as a multiple of the mean.",
    "Training": "",
}

Metrics = Mapping[str, float]


class RunReport:
    def __init__(self, run: RunDirectory, title: str, device: str, schedule: Schedule) -> None:
        """A resumed run keeps its curves, and keeps the task's sections until the next validation."""
        self._path, self._title, self._device = run.path / "report.html", f"{title}: {run.name}", device
        self._schedule, self._history, self._last_write_time = schedule, run.read_metrics(), -math.inf
        self._curves: list[str] = []
        self._next_plot_time = time.monotonic() + _WRITE_INTERVAL_SECONDS
        parts = read_text(self._path).split(_TASK_SECTIONS_MARKER) if self._path.exists() else []
        self._task_sections = parts[1] if len(parts) == 3 else ""

    def add_metrics(self, metrics: Metrics) -> None:
        self._history.append(metrics)
        if time.monotonic() - self._last_write_time > _WRITE_INTERVAL_SECONDS:
            self.write_page()

    def set_task_sections(self, summary: Sequence[str], samples: Sequence[tuple[str, Image.Image]], step: int) -> None:
        """Show the task's `summary` HTML and its captioned `samples`, which describe the weights of `step`."""
        sections = [f"<p><small>Results at step {step:,}.</small></p>", *summary] if summary or samples else []
        if samples:
            sections += ["<h2>Samples</h2>", _render_grid(_render_figure(*sample) for sample in samples)]
        self._task_sections = "\n".join(sections)
        self.write_page()

    def write_page(self, state: str = "Training") -> None:
        schedule = self._schedule
        progress = f" of {schedule.steps:,}"
        if schedule.position != schedule.step:
            progress = f" ({schedule.position / schedule.steps:.0%} of the time-limited schedule)"
        status = f"{state}, at step {schedule.step:,}{progress}, on {self._device}."
        markup = [f"<p>{escape(status)} <small>Written {time.strftime('%Y-%m-%d %H:%M:%S %Z')}.</small></p>"]
        if state == "Training":
            markup.append(f'<meta http-equiv="refresh" content="{2 * _WRITE_INTERVAL_SECONDS}">')
        markup += [_TASK_SECTIONS_MARKER + self._task_sections + _TASK_SECTIONS_MARKER]
        if state != "Training" or (time.monotonic() >= self._next_plot_time and not schedule.is_finished):
            self._curves = _render_curves(self._history)
            self._next_plot_time = time.monotonic() + _PLOT_INTERVAL_SECONDS
        markup += [*_render_scores(self._history), *self._curves]
        with write_atomically(self._path) as path:
            path.write_text(render_page(self._title, markup), "utf-8", "replace")
        self._last_write_time = time.monotonic()


def _is_shown(key: str) -> bool:
    return key not in _UNPLOTTED_KEYS and not key.startswith(f"val/{DETAIL_PREFIX}")


def _render_scores(history: Sequence[Metrics]) -> list[str]:
    """A table of the latest validation scores, beside those of step 0 if there are any."""
    validations = [metrics for metrics in history if any(key.startswith("val/") for key in metrics)]
    if not validations:
        return []
    columns = [*(metrics for metrics in validations[:-1] if metrics["step"] == 0), validations[-1]]
    header = [
        f"step {x['kept_step']:,}, kept as the best" if "kept_step" in x else f"step {x['step']:,}" for x in columns
    ]
    keys = [key for key in validations[-1] if key.startswith("val/") and _is_shown(key)]
    rows = [[key.removeprefix("val/"), *(f"{x[key]:.4g}" if key in x else "" for x in columns)] for key in keys]
    return ["<h2>All scores</h2>", render_table([["Validation", *header], *rows])]


def _render_curves(history: Sequence[Metrics]) -> list[str]:
    sections: dict[str, dict[str, dict[str, list[Point]]]] = {name: defaultdict(dict) for name in _SECTION_CAPTIONS}
    # A line with `kept_step` scores earlier weights again, and is not a point of a curve.
    for metrics in (metrics for metrics in history if "kept_step" not in metrics):
        for key in filter(_is_shown, metrics):
            section, chart, series = _locate_metric(key)
            sections[section][chart].setdefault(series, []).append((metrics["step"], metrics[key]))
    markup = []
    for name, charts in sections.items():
        figures = [
            render_line_chart({series: _reduce_points(points) for series, points in chart.items()}, "step", label)
            for label, chart in charts.items()
        ]
        if figures:
            markup += [f"<h2>{name}</h2><p><small>{_SECTION_CAPTIONS[name]}</small></p>", _render_grid(figures)]
    return markup


def _locate_metric(key: str) -> tuple[str, str, str]:
    """Return the section, chart and series of a metric. Keys with the same last component share a chart."""
    if key in _TRAINING_LABELS:
        return "Training", _TRAINING_LABELS[key], _TRAINING_LABELS[key]
    if key.startswith("expert_load_"):
        return "Expert load", "load", "least used" if key.endswith("min") else "most used"
    name = key.removeprefix("val/")
    section = "Drift" if name.startswith("drift/") else "Validation" if name != key else "Losses"
    return section, name.rpartition("/")[2], name.removeprefix("drift/")


def _reduce_points(points: list[Point]) -> list[Point]:
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


def _render_figure(caption: str, image: Image.Image) -> str:
    source = encode_data_uri(ImageOps.contain(image.convert("RGB"), (_IMAGE_SIDE, _IMAGE_SIDE)))
    return f'<figure><img src="{source}" alt="{escape(caption)}"><figcaption>{escape(caption)}</figcaption></figure>'


def _render_grid(figures: Iterable[str]) -> str:
    return f'<div class="figures">{"".join(figures)}</div>'
