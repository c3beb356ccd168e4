"""Recipes: YAML files that inherit from one another, with `key=value` overrides."""

import difflib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, ValidationError, model_validator

from deixis.recipe_parsing import MAX_DEPTH, parse_yaml
from deixis_core.config import Config, describe_validation_error
from deixis_core.errors import UserError
from deixis_core.serialization.files import read_text
from deixis_core.serialization.migrations import read_stored_recipe
from deixis_distill.clip.config import ClipRecipe
from deixis_distill.config import DistillRecipe
from deixis_distill.curation.config import CurationRecipe
from deixis_grounding.config import GroundingRecipe

# A wheel has the recipes inside the package, and a checkout has them beside it.
_PACKAGE_DIRECTORY = Path(__file__).parent
_IS_WHEEL = (_PACKAGE_DIRECTORY / "configs").is_dir()
RECIPE_DIRECTORY = (_PACKAGE_DIRECTORY if _IS_WHEEL else _PACKAGE_DIRECTORY.parent) / "configs"
# Both are many times what the largest bundled recipe needs.
_MAX_FILE_BYTES, _MAX_FILES = 100_000, 50


class ScenesConfig(Config):
    train: int = Field(default=10000, gt=0, le=10**6)
    """This many synthetic scenes are generated for training."""
    test: int = Field(default=300, gt=0, le=10**5)
    """This many further scenes are generated for the final evaluation."""


class PipelineRecipe(Config):
    task: Literal["pipeline"] = "pipeline"
    scenes: ScenesConfig | None = None
    """If set, the pipeline generates synthetic data and takes no --data."""
    eval_data: tuple[Path, ...] = ()
    """The images of these evaluation sets are excluded from every stage."""
    curation: CurationRecipe | None = None
    """If set, distillation uses a balanced selection of the first --data when that exceeds `curation.size` images."""
    first_student: DistillRecipe | None = None
    """If set, this distillation stage runs first, and `student` continues from its model."""
    student: DistillRecipe
    """This stage distills the teachers into the student encoder."""
    first_grounder: GroundingRecipe | None = None
    """If set, this stage trains on the detection labels alone, and `grounder` continues from its model."""
    grounder: GroundingRecipe
    """This stage trains the grounder on the student."""

    @model_validator(mode="after")
    def _check_stage_sequence(self) -> Self:
        first_student = self.first_student or self.student
        if not first_student.has_initialization or (self.first_student and self.student.has_initialization):
            raise ValueError("the first stage of distillation, and no other, needs encoder, warm_start or init")
        if self.curation and not self.curation.size:
            raise ValueError("set curation.size, or curation=null")
        grounders = [self.first_grounder or self.grounder, self.grounder]
        if any(each.student or each.encoder or each.init or each.lora for each in grounders):
            raise ValueError(
                "a pipeline's grounder builds on its own student; for another start use a grounding recipe"
            )
        for key in ("vlm", "head", "labels", "validation_images"):
            if getattr(grounders[0], key) != getattr(grounders[1], key):
                raise ValueError(f"give first_grounder and grounder the same `{key}`")
        if len({each.resolution.square for each in grounders if each.resolution}) > 1:
            raise ValueError("give first_grounder and grounder the same `resolution.square`")
        return self


StageRecipe = DistillRecipe | GroundingRecipe | ClipRecipe
Recipe = PipelineRecipe | StageRecipe | CurationRecipe
RECIPE_CLASSES: dict[str, type[Recipe]] = {
    "pipeline": PipelineRecipe,
    "distill": DistillRecipe,
    "grounding": GroundingRecipe,
    "clip": ClipRecipe,
    "curation": CurationRecipe,
}


def list_bundled_recipes() -> dict[str, str]:
    """Map each bundled recipe's name to the first line of its comment."""
    files = (file for task in RECIPE_CLASSES for file in sorted((RECIPE_DIRECTORY / task).glob("*.yaml")))
    return {f"{file.parent.name}/{file.stem}": read_text(file).split("\n")[0].lstrip("# ") for file in files}


def load_recipe(source: str | Path, *overrides: Mapping[str, Any] | Sequence[str]) -> Recipe:
    """Load a bundled recipe or a YAML file. Each of `overrides` maps dotted keys to values, or lists `key=value`."""
    reader = _RecipeReader()
    settings = reader.read_file(str(source))
    changes = (each.items() if isinstance(each, Mapping) else map(_parse_override, each) for each in overrides)
    for key, value in itertools.chain.from_iterable(changes):
        value = str(value) if isinstance(value, Path) else value
        if key.count(".") > MAX_DEPTH:
            raise UserError(f"The key {key[:60]}... has more than {MAX_DEPTH} parts. See `deixis recipes NAME`.")
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = _apply_layer(settings, reader.expand_bases(value))
    recipe_class = RECIPE_CLASSES.get(str(settings.get("task")))
    if recipe_class is None:
        raise UserError(f"{source}: `task` must be one of {', '.join(RECIPE_CLASSES)}, or `base` must name a recipe.")
    try:
        return recipe_class.model_validate(settings)
    except ValidationError as error:
        for problem in (problem for problem in error.errors() if problem["type"] == "extra_forbidden"):
            key = ".".join(map(str, problem["loc"]))
            raise UserError(f"{source}: unknown key {key}. {_suggest_key(recipe_class, key)}") from None
        raise UserError(f"{source}: {describe_validation_error(error)}.") from None


class _RecipeReader:
    """Reads recipe files and expands their `base` keys, up to a limit on the number of files."""

    def __init__(self) -> None:
        self._paths: list[Path] = []

    def read_file(self, name: str, directory: Path = Path(), ancestors: tuple[Path, ...] = ()) -> dict[str, Any]:
        bundled_names = list_bundled_recipes()
        path = RECIPE_DIRECTORY / f"{name}.yaml" if name in bundled_names else directory / name
        if not path.is_file():
            similar = difflib.get_close_matches(name, bundled_names, n=1)
            advice = f"Did you mean {similar[0]}?" if similar else "See `deixis recipes`."
            raise UserError(f"No recipe or file {name}. {advice}")
        if path.resolve() in ancestors:
            raise UserError(f"{path} is its own base. Remove the cycle.")
        self._paths.append(path)
        if len(self._paths) > _MAX_FILES:
            raise UserError(f"{self._paths[0]} builds on more than {_MAX_FILES} files. Use fewer `base` keys.")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise UserError(f"{path} is too large for a recipe, at over {_MAX_FILE_BYTES // 1000} kB. Check the name.")
        settings = parse_yaml(read_text(path), str(path))
        if not isinstance(settings, dict):
            raise UserError(f"{path} must hold `key: value` lines.")
        if is_stored_recipe(path):
            settings = read_stored_recipe(path.parent)
        return self.expand_bases(settings, path.parent, (*ancestors, path.resolve()))

    def expand_bases(
        self, settings: dict[str, Any], directory: Path = Path(), ancestors: tuple[Path, ...] = ()
    ) -> dict[str, Any]:
        expanded = {
            key: self.expand_bases(value, directory, ancestors) if isinstance(value, dict) else value
            for key, value in settings.items()
            if key != "base"
        }
        base = self.read_file(str(settings["base"]), directory, ancestors) if "base" in settings else {}
        return _apply_layer(base, expanded)


def is_stored_recipe(path: Path) -> bool:
    """Return whether `path` is the recipe.yaml of a run, which may be in an earlier format."""
    return path.name == "recipe.yaml" and path.is_file() and path.with_name("run.json").is_file()


def merge_settings(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `changes`. Mappings merge recursively, and all other values are replaced."""
    merged = base | changes
    for key in changes:
        if isinstance(base.get(key), dict) and isinstance(changes[key], dict):
            merged[key] = merge_settings(base[key], changes[key])
    return merged


def _apply_layer(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge, and turn off each automatic setting of `base` that would overrule a key in `changes`."""
    train_keys = changes["train"] if isinstance(changes.get("train"), dict) else {}
    if "pretrained_lr_scale" in train_keys and base.get("tune_encoder", True) is None:
        base = base | {"tune_encoder": True}
    if "tokens" in train_keys and "gpu_batch_factor" in base:
        base = base | {"gpu_batch_factor": 1}
    return merge_settings(base, changes)


def _parse_override(override: str) -> tuple[str, Any]:
    key, separator, value = override.partition("=")
    if not separator or not key:
        raise UserError(f"{override} is not an override. Write key=value, as in train.steps=100.")
    return key, parse_yaml(value, override[:100])


def _list_dotted_keys(config_class: type[Config], prefix: str = "") -> list[str]:
    keys = []
    for name, field in config_class.model_fields.items():
        keys.append(prefix + name)
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, Config):
                keys += _list_dotted_keys(annotation, f"{prefix}{name}.")
    return keys


def _suggest_key(recipe_class: type[Config], key: str) -> str:
    known_keys = _list_dotted_keys(recipe_class)
    # The key may lack its section, as `train` for `grounder.train`. Few pipelines have the `first_` stages.
    nested = [name for name in known_keys if f".{key}." in f".{name}." and name.count(".") == key.count(".") + 1]
    similar = [name for name in nested if not name.startswith("first_")][-2:]
    similar = similar or difflib.get_close_matches(key, known_keys, n=1)
    return f"Did you mean {' or '.join(similar)}?" if similar else "`deixis recipes NAME` lists the keys."
