"""Expands a recipe and its --data into training stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from deixis.datasets import RunData
from deixis.image_captions import contains_captions
from deixis.inherited_settings import inherit_settings
from deixis.recipes import PipelineRecipe, StageRecipe
from deixis_core.errors import UserError
from deixis_core.garbage_collection import pause_garbage_collection
from deixis_core.pretrained import hub
from deixis_core.serialization.job_identity import compute_model_digest
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.training.run_directory import RunDirectory
from deixis_distill.clip.config import ClipRecipe
from deixis_distill.config import DistillRecipe
from deixis_distill.curation.config import CurationRecipe
from deixis_grounding.config import GroundingRecipe
from deixis_grounding.data.records import ImageRecord
from deixis_grounding.data.splits import TrainingData

STAGE_NAMES = ("first_student", "student", "first_grounder", "grounder")
# Imported on demand, because they import torch.
_BUILDER_MODULES = {
    "distill": "deixis_distill.builder",
    "clip": "deixis_distill.clip.builder",
    "grounding": "deixis_grounding.training.builder",
}


@dataclass(frozen=True)
class Stage:
    """One training run. `previous_model` in its methods is the model directory of the stage before, if there is one."""

    recipe: StageRecipe
    data: Any
    run: RunDirectory

    @property
    def model_kind(self) -> str:
        return {"distill": "student", "grounding": "grounder", "clip": "CLIP student"}[self.recipe.task]

    def find_initial_model(self, previous_model: Path | None) -> Path | None:
        """Return the directory of the model that the stage starts from: the previous one, or the recipe's."""
        init, student = getattr(self.recipe, "init", None), getattr(self.recipe, "student", None)
        source = init or student
        if previous_model or not source:
            return previous_model
        if init:
            return ModelDirectory.open(init, self.model_kind).path
        from deixis_vlm.backbone import open_student

        return open_student(source).path if ModelDirectory.is_deixis_model(source) else hub.resolve_model(source)

    def open_run(self, previous_model: Path | None, resume: bool) -> RunDirectory:
        """Return the run directory with the initial model's digest. Raises UserError if it holds another run."""
        initial_model = self.find_initial_model(previous_model)
        run = replace(self.run, start_digest=compute_model_digest(initial_model) if initial_model else None)
        run.check_compatible(resume)
        return run

    def build_task(self, device_context: Any, previous_model: Path | None) -> Any:
        # The stored recipe does not name the previous model, so that a pipeline's directory can be moved and resumed.
        recipe: Any = self.recipe
        if previous_model:
            is_new_grounder = recipe.task == "grounding" and ModelDirectory.open(previous_model).kind != "grounder"
            recipe = recipe.model_copy(update={"student" if is_new_grounder else "init": str(previous_model)})
        return import_module(_BUILDER_MODULES[recipe.task]).build_task(recipe, self.data, device_context)


@pause_garbage_collection()
def plan_stages(
    recipe: PipelineRecipe | StageRecipe,
    data: Sequence[Path],
    output_directory: Path,
    images: Path | None,
    *,
    dry_run: bool,
) -> list[Stage]:
    """Read and validate the data of every stage. A pipeline's curation runs here, unless `dry_run` is true."""
    data_names = tuple(path.resolve().name for path in data)

    def make_stage(directory: Path, recipe: StageRecipe, data: Any, digest: str) -> Stage:
        return Stage(recipe, data, RunDirectory(directory, recipe, digest, data_names, models=recipe.models))

    recipes = _list_stage_recipes(recipe, output_directory)
    last_recipe = list(recipes.values())[-1]
    if isinstance(last_recipe, ClipRecipe):
        from deixis.clip_datasets import load_clip_data

        clip_data = load_clip_data(last_recipe, data, images)
        return [make_stage(output_directory, last_recipe, clip_data, clip_data.compute_digest())]

    curation = recipe.curation if isinstance(recipe, PipelineRecipe) else None
    all_recipes = filter(None, (recipe, curation, *recipes.values()))
    eval_data = tuple(sorted({path for each in all_recipes for path in each.eval_data}))
    if isinstance(last_recipe, GroundingRecipe):
        captions = [path for path in data if len(data) > 1 and contains_captions(path)]
        data = [path for path in data if path not in captions]
        # Unlabeled images are useful only to a distillation stage, and only beside a --data with labels.
        requires_labels = len(recipes) == 1 or len(data) == 1
        run_data = RunData(
            data, images, eval_data, requires_labels=requires_labels, labels=last_recipe.labels, captions=captions
        )
        grounding_data = run_data.build_grounding_data(last_recipe)
    else:
        run_data, grounding_data = RunData(data, images, eval_data), None
    selection = None
    if curation:
        selection = _curate_first_source(curation, recipes, run_data, grounding_data, data[0], dry_run=dry_run)

    stages = []
    for directory, stage_recipe in recipes.items():
        stage_recipe = stage_recipe.model_copy(update={"eval_data": eval_data})
        stage_data: Any
        if grounding_data and isinstance(stage_recipe, GroundingRecipe):
            from deixis_grounding.training.auto_settings import resolve_auto_settings

            is_first_grounder = directory == output_directory / "first_grounder"
            stage_data = grounding_data.drop_expressions() if is_first_grounder else grounding_data
            stage_recipe = resolve_auto_settings(stage_recipe, _list_records(stage_data))
        else:
            stage_data = run_data.build_image_sources(stage_recipe, grounding_data, selection)
        stages.append(make_stage(directory, stage_recipe, stage_data, stage_data.compute_digest()))
    return stages


def download_models(recipe: StageRecipe, data: Any) -> None:
    """Download a grounding stage's pretrained models, so that a failure comes now and not after distillation."""
    if isinstance(recipe, GroundingRecipe):
        from deixis_grounding.training.builder import list_hub_models

        for name in list_hub_models(recipe, _list_records(data)):
            hub.resolve_model(name)


def _list_stage_recipes(recipe: PipelineRecipe | StageRecipe, output_directory: Path) -> dict[Path, Any]:
    if isinstance(recipe, PipelineRecipe):
        recipes = {output_directory / name: each for name in STAGE_NAMES if (each := getattr(recipe, name))}
    elif isinstance(recipe, DistillRecipe) and not recipe.has_initialization:
        raise UserError("Name the student to continue from: add init=DIRECTORY.")
    elif isinstance(recipe, GroundingRecipe) and not (recipe.init or recipe.student or recipe.encoder):
        key = "init" if recipe.lora else "student"
        raise UserError(f"Name the model to start from: add {key}=DIRECTORY, or init=GROUNDER.")
    else:
        recipes = {output_directory: recipe}
    return {directory: inherit_settings(each, directory) for directory, each in recipes.items()}


def _curate_first_source(
    curation: CurationRecipe,
    recipes: dict[Path, Any],
    run_data: RunData,
    grounding_data: TrainingData | None,
    source: Path,
    *,
    dry_run: bool,
) -> Path | None:
    """Return the manifest of the selected images, or None if nothing was selected."""
    images = run_data.open_collection(0, grounding_data)
    if len(images) <= (curation.size or 0):
        return None
    from deixis_distill.curation.selection import Pool, curate, print_plan

    for recipe in recipes.values():
        if isinstance(recipe, DistillRecipe):
            run_data.check_source_count(recipe)
    last_directory, last_recipe = list(recipes.items())[-1]
    pool = Pool(images, None, run_data.held_out, run_data.evaluation_files, str(source))
    if dry_run:
        print_plan(pool, curation, last_directory.with_name("curation"))
        return None
    download_models(last_recipe, grounding_data)
    return curate(pool, curation, last_directory.with_name("curation"), allow_fewer=True)


def _list_records(data: TrainingData) -> list[ImageRecord]:
    return [record for records in data.sets for record in records]
