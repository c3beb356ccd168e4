"""`deixis label`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from deixis.commands.exemplars import Exemplars, parse_exemplars
from deixis.commands.options import Device, Model, Resolution, Threshold, Tiles, Top, parse_texts
from deixis_core.errors import UserError


class LabelFormat(StrEnum):
    COCO = "coco"
    COCO_SPLITS = "coco-splits"
    YOLO = "yolo"


Classes = Annotated[
    list[str] | None, Option("--class", metavar="TEXT=CLASS", help="Label what TEXT finds as CLASS. May be repeated.")
]
ClassThresholds = Annotated[
    list[str] | None, Option("--class-threshold", metavar="CLASS=SCORE", help="One class's threshold. May be repeated.")
]


def run_label(
    model: Model,
    directory: Annotated[Path, Argument(help="A directory of images, or one image.")],
    out: Annotated[Path, Option(help="The COCO file to write, or the directory for the other formats.")],
    texts: Annotated[
        list[str] | None, Argument(metavar="[TEXT]...", help="What to find. Each becomes a class.")
    ] = None,
    exemplars: Exemplars = None,
    classes: Classes = None,
    class_thresholds: ClassThresholds = None,
    style: Annotated[
        Literal["literal", "referring"] | None, Option(help="How to read the texts. Default: by their wording.")
    ] = None,
    label_format: Annotated[LabelFormat, Option("--format", help="coco-splits is RF-DETR's.")] = LabelFormat.COCO,
    polygons: Annotated[bool, Option("--polygons", help="Write masks as polygons.")] = False,
    previews: Annotated[Path | None, Option(help="Draw each image's labels into this directory.")] = None,
    compete: Annotated[bool, Option(help="Give an object only to the class that scores highest on it.")] = True,
    top: Top = None,
    threshold: Threshold = None,
    resolution: Resolution = None,
    tiles: Tiles = 1,
    device: Device = None,
) -> None:
    """Label every image of a directory. Repeat the command to resume after an interruption."""
    from deixis.labeling import LabelOutput, label_directory
    from deixis_grounding.auto_label.runner import LabelSettings
    from deixis_grounding.inference.prompts import UNNAMED_LABEL

    class_names = _parse_assignments(classes, "--class", "TEXT=CLASS")
    scores = _parse_assignments(class_thresholds, "--class-threshold", "CLASS=SCORE")
    try:
        thresholds = {name: float(score) for name, score in scores.items()}
    except ValueError as error:
        raise UserError(f"--class-threshold takes CLASS=SCORE with a number ({error}).") from None
    examples = parse_exemplars(exemplars)
    texts = list(dict.fromkeys([*(text.strip() for text in parse_texts(texts or [])), *class_names, *examples]))
    class_names |= {"": UNNAMED_LABEL} if "" in examples else {}
    settings = LabelSettings(
        texts, top, threshold, compete, resolution, tiles, class_names, thresholds, style, examples
    )
    label_directory(model, directory, settings, LabelOutput(out, label_format, polygons, previews), device)


def _parse_assignments(arguments: list[str] | None, option: str, form: str) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for argument in arguments or ():
        key, _, value = (part.strip() for part in argument.rpartition("="))
        if not key or not value:
            raise UserError(f"{option} takes {form}, not {argument!r}.")
        if assignments.setdefault(key, value) != value:
            raise UserError(f"{option} gives {key!r} two values, {assignments[key]!r} and {value!r}. Keep one.")
    return assignments
