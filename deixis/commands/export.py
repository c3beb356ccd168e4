"""`deixis export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from deixis.commands.options import Model, Resolution, parse_texts

_CLASSES_HELP = 'Fix the class names ("cat, dog"), and leave out the text encoder. Repeatable.'


class Precision(StrEnum):
    INT8 = "int8"
    FLOAT32 = "float32"


def run_export(
    model: Model,
    out: Annotated[Path, Option(help="The directory to write.")],
    resolution: Resolution = None,
    precision: Annotated[Precision | None, Option(help="Of a grounder's large matrices. Default: int8.")] = None,
    classes: Annotated[list[str] | None, Option(metavar="NAMES", help=_CLASSES_HELP)] = None,
) -> None:
    """Export a grounder to ONNX, or a CLIP student to a directory that open_clip loads."""
    from deixis.exports import export_model

    names = classes and parse_texts([name.strip() for each in classes for name in each.split(",") if name.strip()])
    export_model(model, out, resolution, precision, names)
