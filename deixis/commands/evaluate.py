"""`deixis eval` and `deixis score`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from deixis import api
from deixis.commands.options import (
    AsJson,
    Data,
    Device,
    Images,
    MaxPixels,
    Model,
    Resolution,
    Threshold,
    Tiles,
)
from deixis_core.errors import UserError

if TYPE_CHECKING:
    from deixis_grounding.evaluation.results import EvaluationResult

Splits = Annotated[list[str] | None, Option("--split", help="May be repeated. Default: every split except train.")]
LabelKeys = Annotated[list[str] | None, Argument(metavar="[labels.KEY=VALUE]...", help="How to read ambiguous labels.")]


def run_eval(
    model: Model,
    data: Annotated[list[Path], Option(help="An annotation file or a dataset directory. A grounder takes several.")],
    keys: LabelKeys = None,
    split: Splits = None,
    images: Images = None,
    as_json: AsJson = False,
    device: Device = None,
    threshold: Threshold = None,
    resolution: Resolution = None,
    tiles: Tiles = 1,
    out: Annotated[Path | None, Option(help="Grounder: the directory for the predictions and the report.")] = None,
    include_trained: Annotated[bool, Option("--include-trained", help="Grounder: keep its training images.")] = False,
    save_masks: Annotated[bool, Option("--save-masks", help="Grounder: write masks for data that has none.")] = False,
    max_pixels: MaxPixels = None,
    teacher: Annotated[list[str] | None, Option(metavar="NAME=DIR", help="Student: a teacher's local copy.")] = None,
    dinotxt: Annotated[Path | None, Option(help="Student: dino.txt's weights, for the dinov3 head's text.")] = None,
    with_teachers: Annotated[bool, Option("--teachers/--no-teachers", help="Student: score them too.")] = True,
) -> None:
    """Evaluate a grounder on expressions or classes, or a student on classes, captions or label maps."""
    from deixis_core.reporting.console import print_result, print_tables
    from deixis_core.serialization.model_directory import ModelDirectory

    # The shell expands `--data refcoco*.jsonl` into one option value and further positional arguments.
    data = data + [Path(each) for each in keys or () if Path(each).exists()]
    keys = [each for each in keys or () if not Path(each).exists()]
    if ModelDirectory.open(model).kind == "grounder":
        from deixis.evaluation import evaluate_model

        if max_pixels or teacher or dinotxt:
            raise UserError(f"{model} is a grounder. Leave out --max-pixels, --teacher and --dinotxt.")
        result = evaluate_model(
            model,
            data,
            split or (),
            images,
            threshold=threshold,
            output_directory=out,
            labels=_parse_label_keys(keys),
            include_trained=include_trained,
            save_masks=save_masks,
            resolution=resolution,
            tiles=tiles,
            device=device,
        )
        return _print_scores(result, as_json)
    from deixis.commands.student import format_tables

    if threshold is not None or out or keys or include_trained or save_masks or resolution or tiles > 1:
        raise UserError(
            f"{model} is a student. Leave out --threshold, --out, --resolution, --tiles, --include-trained, "
            "--save-masks and the labels keys."
        )
    teachers = {name: directory for name, _, directory in (each.partition("=") for each in teacher or ())}
    options = {"max_pixels": max_pixels, "teachers": teachers, "dinotxt": dinotxt, "with_teachers": with_teachers}
    results = api.evaluate(model, data, splits=split or (), images=images, device=device, **options)
    print_result(json.dumps(results)) if as_json else print_tables(format_tables(results))


def run_score(
    predictions: Annotated[Path, Argument(help="JSON Lines, as `predict --json` writes them.")],
    data: Data,
    keys: LabelKeys = None,
    split: Splits = None,
    images: Images = None,
    as_json: AsJson = False,
) -> None:
    """Score any model's predictions."""
    from deixis.evaluation import score_predictions

    _print_scores(score_predictions(predictions, data, split or (), images, _parse_label_keys(keys)), as_json)


def _parse_label_keys(arguments: list[str] | None) -> dict[str, str]:
    keys = {}
    for each in arguments or ():
        key, _, value = each.partition("=")
        if not key.startswith("labels.") or not value:
            raise UserError(
                f"Cannot use {each!r}. It is neither an existing path nor a key such as labels.orientation=upright."
            )
        keys[key.removeprefix("labels.")] = value
    return keys


def _print_scores(result: "EvaluationResult", as_json: bool) -> None:
    from deixis_core.reporting.console import log_info, print_result, print_tables
    from deixis_grounding.evaluation.tables import describe_provenance

    if as_json:
        return print_result(json.dumps(result.results))
    print_tables(result.build_tables())
    log_info("\n".join(describe_provenance(result.results)))
