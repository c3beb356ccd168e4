"""Runs a recipe. The data and the output directories of all stages are validated before the first model loads."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from deixis.recipes import PipelineRecipe, Recipe, StageRecipe
from deixis.stages import STAGE_NAMES, Stage, download_models, plan_stages
from deixis_core.data.scanning import reuse_scans
from deixis_core.errors import UserError
from deixis_core.reporting.console import IS_MAIN_PROCESS, log_info, log_skipped_once, print_tables
from deixis_core.serialization.files import lock_output
from deixis_core.training.run_directory import SAMPLES_SHEET, list_visible_entries
from deixis_distill.config import DistillRecipe
from deixis_distill.curation.config import CurationRecipe
from deixis_grounding.config import GroundingRecipe

_PIPELINE_ENTRIES = {"scenes", "curation", *STAGE_NAMES, "eval", "predictions.png", SAMPLES_SHEET}


def run_recipe(
    recipe: Recipe,
    data: Sequence[Path],
    output_directory: Path,
    images: Path | None,
    *,
    resume: bool,
    dry_run: bool,
    device: Any = None,
) -> None:
    """Train each unfinished stage of `recipe`. The arguments are those of `deixis.train`."""
    if isinstance(recipe, CurationRecipe):
        raise UserError("This recipe selects images and trains nothing. Give it to `deixis curate --recipe`.")
    has_scenes = isinstance(recipe, PipelineRecipe) and recipe.scenes is not None
    if has_scenes and data:
        raise UserError("This recipe generates its own scenes. Leave out --data, or use pipeline/laptop.")
    if not has_scenes and not data:
        raise UserError("Name the training data with --data.")
    log_skipped_once.cache_clear()
    with ExitStack() as stack:
        if device is not None:
            # Imported only here, so that errors in the data are reported without waiting for torch.
            from deixis_core.device import use_device

            stack.enter_context(use_device(device))
        if not dry_run:
            stack.enter_context(lock_output(output_directory, is_directory=True))
        stack.enter_context(reuse_scans())
        if isinstance(recipe, PipelineRecipe):
            _check_pipeline_directory(output_directory)
        scratch_directory = Path(stack.enter_context(tempfile.TemporaryDirectory())) if dry_run else None
        _run_stages(recipe, data, output_directory, images, resume, scratch_directory)
        if has_scenes and not dry_run:
            from deixis.commands.quickstart import show_results

            show_results(output_directory)


def _run_stages(
    recipe: PipelineRecipe | StageRecipe,
    data: Sequence[Path],
    output_directory: Path,
    images: Path | None,
    resume: bool,
    scratch_directory: Path | None,
) -> None:
    """With a `scratch_directory`, this is a dry run that writes only there."""
    dry_run = scratch_directory is not None
    if isinstance(recipe, PipelineRecipe) and recipe.scenes:
        from deixis.commands.quickstart import prepare_scenes

        data = [prepare_scenes(recipe, scratch_directory or output_directory, on_every_rank=dry_run)]
    stages = plan_stages(recipe, data, output_directory, images, dry_run=dry_run)
    _check_run_directories(stages, resume)
    if not stages[-1].run.is_finished:
        download_models(stages[-1].recipe, stages[-1].data)
        _preview_samples(stages[-1], None if dry_run else output_directory)
    from deixis_core.device import fork_random_state

    with fork_random_state():
        if scratch_directory:
            _print_estimates(stages, scratch_directory, resume)
        else:
            for stage, previous_model in zip(stages, [None, *(stage.run.model for stage in stages)]):
                _train_stage(stage, previous_model, resume)


def _check_pipeline_directory(directory: Path) -> None:
    if not (list_visible_entries(directory) <= _PIPELINE_ENTRIES or (directory / "student" / "run.json").exists()):
        raise UserError(f"{directory} holds other files or another run. Choose a new or empty directory for --out.")


def _check_run_directories(stages: Sequence[Stage], resume: bool) -> None:
    for stage in stages:
        stage.run.check_compatible(resume)
    for earlier, later in pairwise(stage.run for stage in stages):
        if later.has_started and not earlier.is_finished and not earlier.find_last_checkpoint():
            raise UserError(
                f"{later.path} was built on a model that is no longer in {earlier.path}. "
                "Remove that directory too, or choose another directory for --out."
            )


def _preview_samples(stage: Stage, output_directory: Path | None) -> None:
    """Runs before any stage trains, so that the user notices misread labels early."""
    if isinstance(stage.recipe, GroundingRecipe) and IS_MAIN_PROCESS:
        from deixis_grounding.data.preview import show_samples

        directory = output_directory or Path(tempfile.mkdtemp(prefix="deixis-"))
        show_samples(stage.data.sets, stage.recipe.expressions, directory / SAMPLES_SHEET)


def _train_stage(stage: Stage, previous_model: Path | None, resume: bool) -> None:
    run = stage.open_run(previous_model, resume)
    if run.is_finished:
        log_info(f"{run.path} has finished; skipping it.")
        return
    from deixis.training_record import start_training_record
    from deixis_core.training.task import DeviceContext
    from deixis_core.training.trainer import Trainer

    device_context = DeviceContext.from_config(stage.recipe.train)
    log_info(f"Training the {stage.model_kind} on {device_context.description}.")
    task = stage.build_task(device_context, previous_model)
    record = start_training_record(stage.data, stage.find_initial_model(previous_model)) if IS_MAIN_PROCESS else None
    Trainer(task, stage.recipe.train, run, device_context, record.result if record else None, resume=resume).train()
    log_info(f"The {stage.model_kind} is in {run.model}.")


def _print_estimates(stages: Sequence[Stage], scratch_directory: Path, resume: bool) -> None:
    """Build each stage's model on the untrained model of the stage before, and print what training it would take."""
    from deixis_core.training.estimate import estimate_resources
    from deixis_core.training.task import DeviceContext

    stages[0].open_run(None, resume)
    for earlier, later in pairwise(stages):
        if earlier.run.is_finished:
            later.open_run(earlier.run.model, resume)
    previous_model = None
    for stage in stages:
        device_context = DeviceContext.from_config(stage.recipe.train)
        task = replace(stage, recipe=_disable_precomputation(stage.recipe)).build_task(device_context, previous_model)
        estimates = estimate_resources(task, stage.recipe.train, device_context)
        print_tables([[[str(stage.run.path), ""], *map(list, estimates.items())]])
        if stage is not stages[-1]:
            previous_model = scratch_directory / stage.run.path.name
            task.finalize_model().save_pretrained(previous_model)


def _disable_precomputation(recipe: StageRecipe) -> StageRecipe:
    changes: dict[str, Any] = {}
    if isinstance(recipe, DistillRecipe):
        changes = {"teacher_cache": None}
    elif isinstance(recipe, GroundingRecipe):
        expressions = recipe.expressions.model_copy(update={"labeller": None, "regions": None})
        changes = {"expressions": expressions, "rehearsal_photos": 0}
    return recipe.model_copy(update=changes)
