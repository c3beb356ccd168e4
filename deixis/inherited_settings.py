"""Fills the keys that a recipe leaves unset from the model that it starts from, or from the run that it resumes."""

import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deixis.recipes import Recipe, StageRecipe, is_stored_recipe, merge_settings
from deixis_core.config import describe_validation_error
from deixis_core.errors import UserError
from deixis_core.pretrained import hub
from deixis_core.serialization.files import read_json
from deixis_core.serialization.job_identity import find_assembled_model
from deixis_core.serialization.migrations import migrate_model_config, read_run_metadata, read_stored_recipe
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.training.run_directory import to_yaml
from deixis_grounding.config import GrounderConfig, GroundingRecipe


def inherit_settings(recipe: StageRecipe, run_directory: Path) -> StageRecipe:
    """Return the recipe with which a stage trains in `run_directory`. No key that `recipe` sets is changed."""
    if is_stored_recipe(run_directory / "recipe.yaml") and read_run_metadata(run_directory).get("migrated"):
        return _inherit_from_migrated_run(recipe, run_directory)
    if isinstance(recipe, GroundingRecipe) and recipe.init and (recipe.head or recipe.vlm or recipe.resolution):
        return _inherit_from_model(recipe, _read_grounder_config(recipe.init))
    return recipe


def format_recipe(recipe: Recipe) -> str:
    """Return every key as YAML. A null section that comes from a local `init` is followed by its values as comments."""
    if not isinstance(recipe, GroundingRecipe) or not recipe.init or not _is_local_model(recipe.init):
        return to_yaml(recipe)
    initial = _read_grounder_config(recipe.init)
    text = to_yaml(_inherit_from_model(recipe, initial))
    for key, value in {"vlm": initial.vlm.fusion, "head": initial.head, "resolution": initial.resolution}.items():
        comment = "from init:\n" + textwrap.indent(to_yaml(value), "  # ")
        if key == "resolution" and recipe.fit_to_data:
            comment = "chosen from the data\n"
        text = text.replace(f"\n{key}: null\n", f"\n{key}: null  # {comment}")
    return text


def _inherit_from_migrated_run(recipe: StageRecipe, run_directory: Path) -> StageRecipe:
    """The command that started the run resumes it, although defaults and bundled models have changed since."""
    settings = merge_settings(read_stored_recipe(run_directory), recipe.model_dump(mode="json", exclude_unset=True))
    if settings.get("init") in [directory.name for directory in hub.BUNDLED_DIRECTORY.iterdir()]:
        earlier_model = find_assembled_model(read_run_metadata(run_directory).get("start_digest", ""))
        settings["init"] = str(earlier_model or settings["init"])
    # If the two recipes do not combine, this is another run, which the run directory reports.
    with suppress(ValidationError):
        return recipe.model_validate(settings)
    return recipe


def _inherit_from_model(recipe: GroundingRecipe, initial: GrounderConfig) -> GroundingRecipe:
    """A partly set section, as after `head.candidates=100`, takes its other keys from the model and not the class."""
    inherited: dict[str, Any] = {"head": initial.head.model_dump(), "vlm": initial.vlm.fusion.model_dump()}
    inherited["resolution"] = {"square": initial.resolution.square}
    inherited = {key: section for key, section in inherited.items() if getattr(recipe, key) is not None}
    try:
        recipe = recipe.model_validate(merge_settings(inherited, recipe.model_dump(exclude_unset=True)))
    except ValidationError as error:
        raise UserError(f"With the settings of {recipe.init}, {describe_validation_error(error)}.") from None
    if recipe.resolution and initial.resolution.square and not recipe.resolution.square:
        raise UserError(
            f"{recipe.init} takes square images, which fine-tuning cannot change. Remove resolution.square."
        )
    return recipe


def _is_local_model(source: str) -> bool:
    return Path(source).is_dir() or (hub.BUNDLED_DIRECTORY / source).is_dir()


def _read_grounder_config(source: str) -> GrounderConfig:
    """A bundled model's config is read directly, because opening the model downloads its base weights."""
    if Path(source).is_dir() or not _is_local_model(source):
        return ModelDirectory.open(source, "grounder").parse_config(GrounderConfig)
    settings = read_json(hub.BUNDLED_DIRECTORY / source / "config.json")
    version, kind = settings.pop("format_version"), settings.pop("kind")
    return GrounderConfig.model_validate(migrate_model_config(settings, version, kind))
