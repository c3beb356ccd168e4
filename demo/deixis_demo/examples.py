"""Example images and expressions that match the model's vocabulary."""

import random
from pathlib import Path
from typing import Any

from gradio.media import MEDIA_ROOT

from deixis_core.data.discovery import find_images
from deixis_core.reporting.console import show_progress
from deixis_grounding.data.synthetic import COLORS, SHAPES, draw_scene
from deixis_grounding.inference.grounder import Grounder

# Expressions for sample images that Gradio ships. tests/demo/test_examples.py checks them against deixis-base.
BUILT_IN_EXAMPLES = {
    "cheetah.jpg": "the running cheetah",
    "lion.jpg": "rightmost animal",
    "tower.jpg": "tower",
    "cheetah1.jpg": "cheetah",
}
SCENE_COUNT, MAX_USER_IMAGES, MAX_TEXTS_PER_IMAGE, MAX_CLASSES = 4, 12, 2, 100
# Queried on the user's images if the model has no class list, or more than MAX_CLASSES classes.
FALLBACK_CLASSES = (
    *("person", "dog", "cat", "bird", "fish", "horse", "cow", "animal", "car", "truck", "bus", "train", "bicycle"),
    *("boat", "airplane", "building", "tree", "flower", "sign", "chair", "table", "sofa", "bed", "lamp", "screen"),
    *("book", "bag", "bottle", "cup", "food", "fruit", "ball"),
)


def is_synthetic_model(model: Any) -> bool:
    classes = set(model.config.card.classes)
    return bool(classes) and classes <= set(SHAPES)


def describe_vocabulary(grounder: Grounder) -> str:
    if is_synthetic_model(grounder):
        return (
            f"This model was trained on generated scenes only. It knows {', '.join(SHAPES)}; {', '.join(COLORS)}; "
            "left, right, top, bottom, middle; biggest, smallest; next to, left of, right of, above, below; plurals."
        )
    if grounder.config.head.kind == "regions":
        return "This model has an open vocabulary. Enter a class name, or describe one object among several."
    classes = grounder.config.card.classes
    suffix = ", and more" if len(classes) > MAX_CLASSES else ""
    return f"This model was trained on these classes: {', '.join(classes[:MAX_CLASSES])}{suffix}." if classes else ""


def list_examples(model: Any, image_directory: Path | None, temp_directory: Path) -> list[tuple[Path, str]]:
    """Return (image, expressions) pairs: from `image_directory`, from generated scenes, or the built-in examples."""
    if image_directory is not None:
        paths = find_images(image_directory)[:MAX_USER_IMAGES]
        return _select_top_classes(model, paths) if isinstance(model, Grounder) else [(path, "") for path in paths]
    if is_synthetic_model(model):
        return [_generate_scene(index, temp_directory) for index in range(SCENE_COUNT)]
    rows = [(MEDIA_ROOT / "images" / name, texts) for name, texts in BUILT_IN_EXAMPLES.items()]
    return [(path, texts) for path, texts in rows if path.is_file()]


def _select_top_classes(grounder: Grounder, paths: list[Path]) -> list[tuple[Path, str]]:
    """Pair each readable image with the class names that score highest on it."""
    classes = grounder.config.card.classes
    queries = [(path, classes if 0 < len(classes) <= MAX_CLASSES else FALLBACK_CLASSES) for path in paths]
    rows = []
    with show_progress("Selecting expressions for the examples", len(paths)) as advance:
        for predictions in grounder.predict_each(queries, top=1, threshold=0, skip_unreadable=True):
            scores = {each.text: each.instances[0].score for each in predictions if each.instances}
            ranked = sorted(scores, key=scores.__getitem__, reverse=True)[:MAX_TEXTS_PER_IMAGE]
            detected = [name for name in ranked if scores[name] >= grounder.config.threshold]
            rows.append((Path(str(predictions[0].image)), "\n".join(detected or ranked[:1])))
            advance()
    return rows


def _generate_scene(index: int, output_directory: Path) -> tuple[Path, str]:
    image, annotations = draw_scene(random.Random(f"example {index}"))
    image.save(path := output_directory / f"scene-{index + 1}.png")
    shapes = [SHAPES[annotation["category_id"]] for annotation in annotations]
    frequent, absent = max(shapes, key=shapes.count), next(shape for shape in SHAPES if shape not in shapes)
    return path, f"the left {frequent}\n{annotations[-1]['attributes']['colour']} {shapes[-1]}\n{absent}"
