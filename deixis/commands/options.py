"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deixis.api import DEFAULT_MODEL

Model = Annotated[str, Argument(help=f"{DEFAULT_MODEL}, a run directory, a model directory or a Hugging Face Hub id.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N or mps. Default: a GPU if one is usable, otherwise the CPU.")
]
Data = Annotated[Path, Option(help="An annotation file, or a directory that contains one.")]
Images = Annotated[Path | None, Option(help="The image directory, if it is not next to the annotations.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Texts = Annotated[list[str], Argument(metavar="TEXT", help="Class names or referring expressions.")]
Threshold = Annotated[float | None, Option(min=0, max=1, help="Minimum score. Default: the model's threshold.")]
Top = Annotated[int | None, Option(min=1, help="Maximum number of instances per text.")]
Resolution = Annotated[int | None, Option(min=1, metavar="PIXELS", help="Side length of a grounder's input image.")]
Tiles = Annotated[int, Option(min=1, metavar="N", help="Also run on N x N tiles, for small or many objects.")]
MaxPixels = Annotated[int | None, Option(min=1, help="Maximum area of the encoder's input image, in pixels.")]
DryRun = Annotated[bool, Option("--dry-run", help="Validate the inputs, print the plan and exit.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Overrides of recipe keys.")]


def parse_texts(arguments: list[str]) -> list[str]:
    """Split TEXT arguments in Grounding DINO's style ("cat . dog .") into one text per name, and log the result."""
    from deixis_core.reporting.console import log_info
    from deixis_grounding.inference.prompts import split_prompts

    texts = split_prompts(arguments)
    if len(texts) != len(arguments):
        log_info(f"Periods separate class names, so the texts are: {', '.join(map(repr, texts))}.")
    return texts
