"""`deixis curate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from deixis import api
from deixis.commands.options import Device, DryRun, Overrides


def run_curate(
    source: Annotated[Path, Argument(help="Images, as `train` takes them; or their embeddings, as .npy or .npz.")],
    out: Annotated[Path, Option(help="The directory for selected.txt, report.html and intermediate results.")],
    overrides: Overrides = None,
    size: Annotated[int | None, Option(min=1, help="The number of images to select.")] = None,
    seed: Annotated[int | None, Option(min=0, help="The sampling seed.")] = None,
    model: Annotated[str | None, Option(help="The teacher or student that embeds the images.")] = None,
    near_duplicates: Annotated[
        float | None, Option(metavar="COSINE", help="Drop images this similar; try 0.95.")
    ] = None,
    exclude: Annotated[list[Path] | None, Option(help="An evaluation set to exclude. May be repeated.")] = None,
    images: Annotated[Path | None, Option(help="The images that the annotations or rows refer to.")] = None,
    recipe: Annotated[str, Option(help="A name from `deixis recipes`, or a YAML file.")] = "curation/default",
    dry_run: DryRun = False,
    device: Device = None,
) -> None:
    """Select a balanced subset of a pool. Run it again to resume, or to sample another size from the same tree."""
    options: dict[str, Any] = {"overrides": overrides or (), "images": images, "dry_run": dry_run, "device": device}
    options |= {"seed": seed, "model": model, "near_duplicates": near_duplicates, "eval_data": exclude or None}
    api.curate(source, size, out=out, recipe=recipe, **options)
