"""Caps the sizes in the bundled recipes, and resolves their Hub ids to tiny random models."""

import huggingface_hub

from deixis import recipes
from deixis_core.pretrained import hub

CAPS = {"width": 32, "dense_width": 32, "head_width": 16, "heads": 2, "layers": 2, "teacher_layers": 2, "count": 6}
CAPS |= {"frozen_layers": 1, "image": 1, "text": 1, "size": 28, "crop_size": 32, "min_pixels": 0, "max_pixels": 64**2}
CAPS |= {"steps": 2, "tokens": 120, "compile": False, "train": 30, "test": 6, "vocabulary_texts": 20}
CAPS |= {"calibration_images": 8, "calibration_items": 8, "per_image": 4, "candidates": 6}
CAPS |= {
    "dense_layers": 1,
    "segmenter_size": 64,
    "detector_size": 64,
    "region_photos": 3,
    "mask_photos": 3,
    "training_candidates": 6,
    "shortlist": 4,
}
TINY_MODEL_BY_KEYWORD = {
    "naflex": "siglip2-naflex",
    "siglip": "siglip",
    "dinov2": "dinov2-registers",
    "dinov3": "dinov3",
    "sam2": "sam",
    "owlvit": "owlvit",
    "sentence-transformers": "bert",
    "laion": "open-clip",
    "timm": "test_resnet",
}


def cap_settings(settings, key=None):
    if isinstance(settings, dict):
        # The tiny tokenizer's vocabulary is too small to trim.
        settings = settings | ({"vocabulary": None} if key == "text" else {})
        inherited = ("head", "vlm") if settings.get("init") else ()
        return {name: value if name in inherited else cap_settings(value, name) for name, value in settings.items()}
    if key == "taps":
        return [1] * bool(settings)
    if isinstance(settings, list):
        return [12, 6, 3, 2][: len(settings)] if key == "levels" else [cap_settings(value) for value in settings]
    return min(settings, CAPS[key]) if key in CAPS and isinstance(settings, int) else settings


def shrink_recipes(monkeypatch, pretrained, bundled_models, load_recipe=recipes.load_recipe):
    def load_capped_recipe(*arguments):
        recipe = load_recipe(*arguments)
        return type(recipe).model_validate(cap_settings(recipe.model_dump(mode="json")))

    def get_tiny_model_path(name, **_):
        return next(pretrained / directory for word, directory in TINY_MODEL_BY_KEYWORD.items() if word in name)

    monkeypatch.setattr(recipes, "load_recipe", load_capped_recipe)
    monkeypatch.setattr(hub, "BUNDLED_DIRECTORY", bundled_models)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", get_tiny_model_path)


def write_two_grounder_recipe(directory):
    """Write a pipeline whose `first_grounder` trains on boxes alone, and return its path."""
    (path := directory / "two-grounders.yaml").write_text(
        "base: pipeline/laptop\nfirst_grounder: {base: grounding/laptop}\n"
    )
    return path
