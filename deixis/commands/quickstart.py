"""Generates the synthetic data of a pipeline with `scenes`, and evaluates and visualizes its model."""

import json
import shlex
from itertools import cycle, islice
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from deixis.evaluation import evaluate_model
from deixis.models import load_model
from deixis.recipes import PipelineRecipe
from deixis_core.data.images import load_image
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info, print_tables
from deixis_core.serialization.files import read_json
from deixis_core.training import distributed
from deixis_grounding.data.records import Expression, ImageRecord
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.data.synthetic import write_scenes
from deixis_grounding.inference.results import draw_predictions

_COLUMNS, _ROWS = 4, 3
_CELL_SIDE, _CAPTION_HEIGHT, _MARGIN = 320, 30, 5


def prepare_scenes(recipe: PipelineRecipe, output_directory: Path, *, on_every_rank: bool) -> Path:
    """Generate the scenes unless they exist, on rank 0 or `on_every_rank`. Returns the training annotations."""
    assert recipe.scenes is not None
    directory, expected_counts = output_directory / "scenes", recipe.scenes.model_dump()
    distributed.init_distributed()
    if (on_every_rank or distributed.get_rank() == 0) and not directory.exists():
        log_info(f"Generating {recipe.scenes.train + recipe.scenes.test:,} scenes.")
        write_scenes(directory, recipe.scenes.train, recipe.scenes.test, recipe.grounder.expressions.kinds)
    distributed.barrier()
    if not (directory / "counts.json").exists() or read_json(directory / "counts.json") != expected_counts:
        raise UserError(
            f"{directory} holds other scenes than {json.dumps(expected_counts)}. Choose another directory for --out."
        )
    return directory / "train.json"


def show_results(output_directory: Path) -> None:
    """Evaluate the run's model on the test scenes, and draw some of its predictions in predictions.png."""
    test_path, grid_path = output_directory / "scenes" / "test.jsonl", output_directory / "predictions.png"
    result = evaluate_model(output_directory, test_path, (), None)
    if distributed.get_rank() != 0:
        return
    print_tables(result.build_tables())
    examples = _select_examples(load_dataset(test_path, None).records)
    _render_predictions(output_directory, examples).save(grid_path)
    record, expression = next(((record, each) for record, each in examples if each.targets), examples[0])
    command = ["deixis", "predict", str(output_directory), str(record.path), expression.text, "--save", "answer.png"]
    log_info(f"Predictions on unseen scenes are drawn in {grid_path}. Next, try:\n\n  {shlex.join(command)}\n")


def _select_examples(records: list[ImageRecord]) -> list[tuple[ImageRecord, Expression]]:
    """Take the kinds of expression in turn, each on another scene, regardless of the model's predictions."""
    samples = [(record, expression) for record in records for expression in record.expressions]
    kinds = sorted({str(expression.kind) for _, expression in samples})
    selected: dict[ImageRecord, Expression] = {}
    for kind in islice(cycle(kinds), _COLUMNS * _ROWS):
        selected.update(islice(((r, each) for r, each in samples if each.kind == kind and r not in selected), 1))
    return list(selected.items())


def _render_predictions(model: Path, examples: list[tuple[ImageRecord, Expression]]) -> Image.Image:
    grounder, cell_width = load_model(model), _CELL_SIDE + 2 * _MARGIN
    cell_height = cell_width + _CAPTION_HEIGHT
    grid = Image.new("RGB", (_COLUMNS * cell_width, _ROWS * cell_height), "white")
    for index, (record, expression) in enumerate(examples):
        prediction = grounder.predict(record.file, expression.text)
        image = ImageOps.contain(load_image(record.file), (_CELL_SIDE, _CELL_SIDE))
        x, y = index % _COLUMNS * cell_width + _MARGIN, index // _COLUMNS * cell_height + _MARGIN
        grid.paste(draw_predictions([prediction], image, with_text=False), (x, y + _CAPTION_HEIGHT))
        caption = prediction.text + ("" if prediction.instances else ": not found")
        ImageDraw.Draw(grid).text((x, y + 8), caption, fill="black", font=ImageFont.load_default(14))
    return grid
