"""Renders a session's results as HTML. Labels are HTML over the image, so the browser's fonts cover every script."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor

from deixis_core.reporting.feature_maps import render_pca_map
from deixis_core.reporting.html import encode_data_uri
from deixis_demo.session import SessionState
from deixis_demo.state import ExemplarBox
from deixis_grounding.data.records import Box
from deixis_grounding.inference.results import Prediction
from deixis_grounding.inference.visualization import Shape, draw_shapes, find_label_position, get_color

GOLDEN_ANGLE_DEGREES = 137.5
# A heat map is normalized by its maximum or by this value, whichever is larger, so that a weak response stays dim.
MIN_HEAT_SCALE = 0.25
MAX_LABELS, MAX_LABEL_LENGTH, MAX_LISTED_SCORES = 12, 24, 5
# The font size is a fraction of the image's longer side, and the line height (as in page.css) is in em.
LABEL_FONT_SIZE, LABEL_LINE_HEIGHT = 1 / 30, 1.3


def escape_text(text: str) -> str:
    """Escape all punctuation, because Gradio evaluates templates and LaTeX in HTML values as well as tags."""
    return re.sub(r"[^\w ]", lambda match: f"&#{ord(match[0])};", text)


def render_hint(text: str) -> str:
    return f'<p class="hint">{escape_text(text)}</p>'


def render_error(text: str) -> str:
    return f'<p class="error-message" role="alert">{escape_text(text)}</p>'


def render_predictions(session: SessionState, threshold: float, exemplars: Sequence[ExemplarBox] = ()) -> str:
    """Render the annotated image and its legend as one value, so that they always update together."""
    if not session.predictions:
        return _render_figure("predictions", session.preview)
    predictions, size = session.filter_predictions(threshold), session.preview.size
    shapes = (
        Shape(instance.box, None if instance.mask_logits is None else instance.render(size), "", index)
        for index, prediction in enumerate(predictions)
        for instance in prediction.instances
    )
    image = draw_shapes(session.preview, shapes, predictions[0].image_size)
    rows = [
        f'<li><span class="swatch" style="background:{get_color(index)}"></span>'
        f"<b><bdi>{escape_text(filtered.text)}</bdi></b>{_format_head_set(filtered)}: "
        f"{_summarize_prediction(filtered, unfiltered)}</li>"
        for index, (filtered, unfiltered) in enumerate(zip(predictions, session.predictions))
    ]
    legend = f'<ul id="legend">{"".join(rows)}</ul>' + render_hint(
        f"Threshold {threshold:g}. {_format_timing(session)}"
    )
    marked_boxes = "".join(
        f'<div class="exemplar" style="inset:{y1:.2%} {1 - x2:.2%} {1 - y2:.2%} {x1:.2%}"></div>'
        for x1, y1, x2, y2 in (each.box for each in exemplars if each.image == str(session.path))
    )
    return _render_figure("predictions", image, overlay=marked_boxes + _render_labels(predictions)) + legend


def render_heat_maps(session: SessionState) -> str:
    background, figures = session.preview.convert("L").point(lambda value: value // 3).convert("RGB"), []
    for index, prediction in enumerate(session.predictions):
        tinted = Image.blend(session.preview, Image.new("RGB", background.size, get_color(index)), 0.55)
        heat = prediction.heat_map / max(prediction.heat_map.max(), MIN_HEAT_SCALE)
        alpha = Image.fromarray(np.uint8(255 * heat)).resize(background.size, Image.Resampling.BICUBIC)
        figures.append(_render_figure(f"heat-{index}", Image.composite(tinted, background, alpha), prediction.text))
    return _render_gallery(figures, "The brighter a patch, the higher its score for the expression.")


def render_feature_maps(session: SessionState) -> str:
    figures = [
        _render_figure(f"features-{index}", _resize_to_preview(render_pca_map(features), session), name)
        for index, (name, features) in enumerate(session.patch_features.items())
    ]
    hint = "Red, green and blue are the first three principal components of this image's patch features."
    return _render_gallery(figures, f"{hint} Colors are not comparable between maps. {_format_timing(session)}")


def render_expert_map(session: SessionState, layer: int) -> str:
    if layer not in session.routes:
        return render_hint(f"Layer {layer} has no experts. The MoE layers are {', '.join(map(str, session.routes))}.")
    route = session.routes[layer]
    hues = GOLDEN_ANGLE_DEGREES * np.arange(route.max() + 1) % 360
    palette = np.array([ImageColor.getrgb(f"hsv({hue:.0f},85%,100%)") for hue in hues], dtype=np.uint8)
    colors = _resize_to_preview(Image.fromarray(palette[route]), session)
    image = Image.blend(session.preview.convert("L").convert("RGB"), colors, 0.5)
    hint = f"Each patch has the color of its top-1 expert in layer {layer}. Distinct experts: {len(np.unique(route))}."
    return _render_figure("experts", image) + render_hint(hint)


def _summarize_prediction(filtered: Prediction, unfiltered: Prediction) -> str:
    if not filtered.instances:
        # The score is rounded down, so that entering it as the threshold shows the instance.
        best = [f" (best score {int(1000 * instance.score) / 1000:.3f})" for instance in unfiltered.instances[:1]]
        return "not found" + "".join(best)
    scores = [f"{instance.score:.2f}" for instance in filtered.instances]
    listed = ", ".join(scores) if len(scores) <= MAX_LISTED_SCORES else f"{scores[0]} to {scores[-1]}"
    warning = ". This is the model's instance limit, so there may be more" if filtered.at_limit else ""
    return f"{len(scores)} found ({listed}){warning}"


def _format_head_set(prediction: Prediction) -> str:
    return f" (head set <bdi>{escape_text(prediction.head_set)}</bdi>)" if prediction.is_routed else ""


def _format_timing(session: SessionState) -> str:
    query = f", and the query {1000 * session.query_seconds:.0f} ms" if session.predictions else ""
    return f"The image took {1000 * session.encode_seconds:.0f} ms{query}."


def _render_labels(predictions: Sequence[Prediction]) -> str:
    """Label every instance or, above MAX_LABELS instances, only the top instance of each expression.

    A label is clipped to its estimated width, and omitted if there is no free position, so labels never overlap.
    """
    size = width, height = predictions[0].image_size
    is_crowded = sum(len(prediction.instances) for prediction in predictions) > MAX_LABELS
    font_size, labels = LABEL_FONT_SIZE * max(size), []
    occupied: list[Box] = []
    for index, prediction in enumerate(predictions):
        name = prediction.text[:MAX_LABEL_LENGTH] + ("…" if len(prediction.text) > MAX_LABEL_LENGTH else "")
        for instance in prediction.instances[:1] if is_crowded else prediction.instances:
            score = f" {instance.score:.2f}"
            label_width = font_size * _estimate_width_em(name + score)
            box = find_label_position(instance.box, label_width, font_size * LABEL_LINE_HEIGHT, size, occupied)
            if box is None:
                continue
            occupied.append(box)
            labels.append(
                f'<span class="tag" style="left:{box[0] / width:.2%};top:{box[1] / height:.2%};'
                f"max-width:{label_width / width:.2%};font-size:{100 * font_size / width:.2f}cqw;"
                f'background:{get_color(index)}"><bdi>{escape_text(name)}</bdi>{score}</span>'
            )
    return "".join(labels)


def _estimate_width_em(text: str) -> float:
    """Overestimate the rendered width, because the browser chooses the font."""
    return 0.5 + sum(1 if unicodedata.east_asian_width(character) in "WF" else 0.6 for character in text)


def _resize_to_preview(patch_map: Image.Image, session: SessionState) -> Image.Image:
    return patch_map.resize(session.preview.size, Image.Resampling.NEAREST)


def _render_gallery(figures: Sequence[str], hint: str) -> str:
    return f'<div class="maps">{"".join(figures)}</div>{render_hint(hint)}'


def _render_figure(name: str, image: Image.Image, caption: str = "", overlay: str = "") -> str:
    """The frame is a popover, so that its button shows it in full screen without a script."""
    return (
        f'<figure><div class="frame" id="{name}-frame" popover>'
        f'<div class="canvas" style="--ratio:{image.width / image.height:.5f}">'
        f'<img alt="{escape_text(caption or name)}" src="{encode_data_uri(image)}">{overlay}</div>'
        f'<button popovertarget="{name}-frame" aria-label="Fullscreen"></button></div>'
        f"<figcaption dir='auto'>{escape_text(caption)}</figcaption></figure>"
    )
