"""`deixis predict`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from deixis.commands.exemplars import Exemplars, parse_exemplars
from deixis.commands.options import AsJson, Device, Model, Resolution, Threshold, Tiles, Top, parse_texts
from deixis_core.errors import UserError

_STYLE_HELP = 'Whether "red shirt" is the shirt (literal) or its wearer (referring). Default: from the wording.'


def run_predict(
    model: Model,
    image: Path,
    texts: Annotated[list[str] | None, Argument(metavar="TEXT", help="Class names or referring expressions.")] = None,
    exemplars: Exemplars = None,
    style: Annotated[Literal["literal", "referring"] | None, Option(help=_STYLE_HELP)] = None,
    top: Top = None,
    threshold: Threshold = None,
    resolution: Resolution = None,
    tiles: Tiles = 1,
    as_json: AsJson = False,
    save: Annotated[Path | None, Option(help="Draw the predictions into this PNG, JPEG or WebP file.")] = None,
    device: Device = None,
) -> None:
    """Find what each text describes in an image."""
    from deixis.commands.annotated_image import check_output_path, save_annotated_image
    from deixis_core.data.images import read_image_size

    # The arguments are validated before the model is loaded, which takes seconds.
    read_image_size(image)
    texts, examples = parse_texts(texts or []), parse_exemplars(exemplars)
    texts += [name for name in examples if name not in texts]
    if not texts:
        raise UserError("Nothing to look for. Give at least one TEXT or --exemplar.")
    if save is not None:
        check_output_path(save, image)
    from deixis.models import load_model
    from deixis_core.reporting.console import print_result
    from deixis_grounding.inference.prompts import Query
    from deixis_grounding.inference.results import draw_predictions

    queries = [Query(text, style, exemplars=examples.get(text, ())) for text in texts]
    grounder = load_model(model, "grounder", device)
    predictions = grounder.predict(image, queries, top, threshold, resolution=resolution, tiles=tiles)
    for prediction in predictions:
        print_result(json.dumps(prediction.to_json(str(image))) if as_json else str(prediction))
    if save is not None:
        save_annotated_image(draw_predictions(predictions), save)
