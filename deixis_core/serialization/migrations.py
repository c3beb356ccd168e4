"""Converts what earlier releases stored into the current format. Conversion happens on load; no file is rewritten.

Formats 1 and 2 were written up to release 0.3.0. Every function returns data of the current format unchanged.
"""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deixis_core.errors import UserError
from deixis_core.serialization.files import read_json, read_text

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 3
UNVERSIONED_FORMAT = 2
"""The format of checkpoint files that do not record one. Formats 1 and 2 store checkpoints alike."""

# Regular expressions and their replacements, applied in order. A name starts with the kind of its model
# ("grounder.", "student." or "clip."), or in a run's checkpoint with the task's attribute.
_HEAD = r"^(grounder\.head_sets\.[^.]+\.head\.)"
_TENSOR_RENAMES: tuple[tuple[str, str], ...] = (
    (r"^grounder\.(head|mask_head)\.", r"grounder.head_sets.base.\1."),
    (r"^grounder\.specialist\.", "grounder.head_sets.finetuned-1."),
    (r"^grounder\.vlm\.hints\.", "grounder.vlm.position_color."),
    (_HEAD + r"neck\.standardisers\b", r"\1neck.standardizers"),
    (_HEAD + r"neck\.hints\b", r"\1neck.position_color"),
    (_HEAD + r"(anchors\.|)extent\.pairing\b", r"\1\2affinity_boxes.affinity"),
    (_HEAD + r"(anchors\.|)extent\.reach\b", r"\1\2affinity_boxes.falloff"),
    (_HEAD + r"anchors\.guess\b", r"\1anchors.regressor"),
    (_HEAD + r"(refiners\.\d+)\.inside\b", r"\1\2.box_features"),
    (_HEAD + r"(refiners\.\d+)\.heard\b", r"\1\2.vote_projection"),
    (_HEAD + r"(refiners\.\d+)\.reach\b", r"\1\2.bandwidth"),
    (_HEAD + r"namer\b", r"\1classifier"),
    (_HEAD + r"reasoner\.evidence\b", r"\1reranker.score_mlp"),
    (_HEAD + r"reasoner\b", r"\1reranker"),
    (_HEAD + r"words\b", r"\1token_projection"),
    (_HEAD + r"verdict\b", r"\1out"),
)
_FORMAT_2_DEFAULT_RESOLUTION = {"min_pixels": 147456, "max_pixels": 200704, "square": False}

# For each kind of model: dotted keys of config.json and their new names. None removes the key.
_CONFIG_RENAMES: dict[str, dict[str, str | None]] = {}

# The same for each task's stored recipes, and for a checkpoint's progress.json.
_RECIPE_RENAMES: dict[str, dict[str, str | None]] = {}
_PROGRESS_RENAMES: dict[str, str | None] = {
    "places": "stream_states",
    "left_out": "frozen_checksums",
    "owes_validation": "is_validation_pending",
}

# For each task: recipe keys that an earlier release lacked, with the value that reproduces its behavior.
_RECIPE_DEFAULTS: dict[str, dict[str, Any]] = {}


def check_format_version(version: int, source: object) -> None:
    """Raise UserError if `source` was written by a later release."""
    if version > FORMAT_VERSION:
        raise UserError(f"{source} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade Deixis.")


def migrate_tensor_name(name: str, version: int, kind: str | None = None) -> str:
    """Return a stored tensor's current name. A suffix such as "/exp_avg" is preserved.

    Args:
        name: A key of a state dict.
        version: The format that it was stored in.
        kind: The model's kind, or None for a name in a run's checkpoint.
    """
    if version >= FORMAT_VERSION:
        return name
    prefix = f"{kind}." if kind else ""
    name = prefix + name.replace("/running_average", "/ema")
    for pattern, replacement in _TENSOR_RENAMES:
        name = re.sub(pattern, replacement, name)
    return name.removeprefix(prefix)


def migrate_tensor_names[T](values: Mapping[str, T], version: int, kind: str | None = None) -> dict[str, T]:
    """Apply `migrate_tensor_name` to the keys of weights, optimizer state, EMA weights or checksums."""
    return {migrate_tensor_name(name, version, kind): value for name, value in values.items()}


def migrate_model_config(settings: dict[str, Any], version: int, kind: str) -> dict[str, Any]:
    """Convert the config.json of a model or an export, without its `format_version`, `kind` and `is_export`."""
    if version >= FORMAT_VERSION:
        return settings
    settings = _rename_keys(settings, _CONFIG_RENAMES.get(kind, {}))
    if kind == "grounder":
        _convert_finetuned_head(settings)
    return settings


def _convert_finetuned_head(settings: dict[str, Any]) -> None:
    """Format 2 has at most one fine-tuned head, described by top-level keys. It becomes a named head set."""
    classes, base_resolution = settings.pop("specialities", ()), settings.pop("general_resolution", None)
    has_pixel_stem, logit_bias = settings.pop("specialist_detail", False), settings.pop("specialist_bias", 0.0)
    # The card lists the base head's classes first, and then those that only the fine-tuned head has.
    settings["base_classes"] = list(settings.get("card", {}).get("classes", ()))
    while settings["base_classes"] and settings["base_classes"][-1] in classes:
        settings["base_classes"].pop()
    if not classes:
        return
    head = dict(settings["head"])
    if has_pixel_stem:
        head |= {"pixel_stem": True, "neck_layers": max(head.get("neck_layers", 0), 2)}
    head_set = {"head": head, "resolution": settings["resolution"], "classes": classes, "logit_bias": logit_bias}
    settings["finetuned_head_sets"] = {"finetuned-1": head_set}
    settings["resolution"] = base_resolution or settings["resolution"]


def migrate_manifest(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert a delta checkpoint's thin.json. The model's own tensors keep their names until they are loaded."""
    if version >= FORMAT_VERSION:
        return manifest
    manifest = _rename_keys(manifest, {"publishers": "base_models"})
    for source, record in manifest.get("base_models", {}).items():
        manifest["base_models"][source] = _rename_keys(record, {"lends": "shared_files"})
    for record in manifest.get("tensors", {}).values():
        if "publisher" in record:
            record["base_model"] = record.pop("publisher")
            record["base_tensor"] = migrate_tensor_name(record.pop("tensor", ""), version)
    return manifest


def decode_format_2_tensor(name: str, base: "Tensor", stored: Mapping[str, "Tensor"]) -> "Tensor":
    """Format 2's shards contain either the tensor itself, or an int8 difference from `base` with per-row scales."""
    if f"{name}:scales" not in stored:
        return stored.get(name, base)
    return (base + (stored[name] * stored[f"{name}:scales"]).view(base.shape)).to(base.dtype)


def migrate_progress(progress: dict[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint's progress.json, and remove its `format_version`."""
    progress = dict(progress)
    version = progress.pop("format_version", UNVERSIONED_FORMAT)
    check_format_version(version, "The checkpoint")
    if version >= FORMAT_VERSION:
        return progress
    progress["left_out"] = migrate_tensor_names(progress.get("left_out", {}), version)
    progress["places"] = [{"pending": each["owed"], "next_chunk": each["next_chunk"]} for each in progress["places"]]
    defaults = {"position": progress["step"], "elapsed_seconds": 0, "initial_scores": {}, "owes_validation": False}
    return _rename_keys(defaults | progress, _PROGRESS_RENAMES)


def locate_checkpoint_file(directory: Path, name: str) -> Path:
    """Return the path of a checkpoint's file, which an earlier format may have named differently."""
    old_path = directory / "moments.safetensors"
    return old_path if name == "optimizer.safetensors" and old_path.exists() else directory / name


def read_run_metadata(run_directory: Path) -> dict[str, Any]:
    """Read and convert a run's run.json.

    Earlier formats digest their data differently, so such a run has `data_digest` None and `migrated` True.
    """
    metadata = read_json(run_directory / "run.json")
    if _get_run_version(metadata, run_directory) >= FORMAT_VERSION:
        return metadata
    return metadata | {"format_version": FORMAT_VERSION, "data_digest": None, "migrated": True}


def read_stored_recipe(run_directory: Path) -> dict[str, Any]:
    """Read and convert a run's recipe.yaml. The format is that of the run.json beside it."""
    import yaml

    path = run_directory / "recipe.yaml"
    version = _get_run_version(read_json(run_directory / "run.json"), run_directory)
    try:
        return migrate_recipe(dict(yaml.safe_load(read_text(path))), version)
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a recipe ({' '.join(str(error).split())}). Restore the file.") from None


def _get_run_version(metadata: dict[str, Any], run_directory: Path) -> int:
    if not isinstance(version := metadata.get("format_version"), int):
        raise UserError(f"{run_directory / 'run.json'} has no format_version. Restore the file.")
    check_format_version(version, run_directory)
    return version


def migrate_recipe(recipe: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert a stored recipe, so that its run resumes with the behavior that it started with.

    Every step is idempotent, because a run can be killed between rewriting recipe.yaml and rewriting run.json.
    """
    if version >= FORMAT_VERSION:
        return recipe
    task = str(recipe.get("task"))
    recipe = _rename_keys(recipe, _RECIPE_RENAMES.get(task, {}))
    for dotted_key, value in _RECIPE_DEFAULTS.get(task, {}).items():
        section, key = _find_section(recipe, dotted_key)
        section.setdefault(key, copy.deepcopy(value))
    if task == "grounding":
        _convert_grounding_recipe(recipe, version)
    if version == 1:
        _apply_format_1_behavior(recipe)
    return recipe


def _convert_grounding_recipe(recipe: dict[str, Any], version: int) -> None:
    """Earlier formats stored settings that a run ignored or took from `init`. These are now null."""
    recipe.setdefault("background_nouns", 955)
    if recipe.get("specialist") is True:
        recipe["specialist"] = None
    if recipe.get("init"):
        recipe |= {"head": None, "vlm": None, "head_set": "finetuned-1"}
        if version == 1 or {"square": False} | (recipe.get("resolution") or {}) == _FORMAT_2_DEFAULT_RESOLUTION:
            recipe["resolution"] = None
        elif not (recipe.get("resolution") or {}).get("square", True):
            del recipe["resolution"]["square"]


def _apply_format_1_behavior(recipe: dict[str, Any]) -> None:
    if recipe.get("task") == "grounding":
        recipe["labels"] = (recipe.get("labels") or {}) | {"split_from_name": False}
    elif recipe.get("task") == "distill":
        if recipe.get("warm_start"):
            recipe["warm_start"] |= {"experts_norm": False, "train_shortcuts": False}
        if recipe.get("init") or not (recipe.get("encoder") or recipe.get("warm_start")):
            # A stage that continued from a student trained every weight at the full learning rate.
            recipe["train"] = recipe.get("train", {}) | {"pretrained_lr_scale": 1.0}


def _rename_keys(settings: dict[str, Any], renames: Mapping[str, str | None]) -> dict[str, Any]:
    settings = copy.deepcopy(settings)
    for old_dotted_key, new_dotted_key in renames.items():
        old_section, old_key = _find_section(settings, old_dotted_key)
        if old_key in old_section:
            value = old_section.pop(old_key)
            if new_dotted_key is not None:
                new_section, new_key = _find_section(settings, new_dotted_key)
                new_section[new_key] = value
    return settings


def _find_section(settings: dict[str, Any], dotted_key: str) -> tuple[dict[str, Any], str]:
    """Return the dict that holds `dotted_key` (a detached one if that section is absent or null), and the last key."""
    *parents, key = dotted_key.split(".")
    for parent in parents:
        settings = settings[parent] if isinstance(settings.get(parent), dict) else {}
    return settings, key
