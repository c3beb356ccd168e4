"""`deixis train`, `deixis recipes` and `deixis quickstart`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deixis import api
from deixis.commands.options import Device, DryRun, Images, Overrides

RunDirectoryOption = Annotated[Path, Option("--out", help="The run directory.")]


def run_train(
    recipe: Annotated[str, Argument(help="A name from `deixis recipes`, or a YAML file.")],
    output_directory: RunDirectoryOption,
    overrides: Overrides = None,
    data: Annotated[list[Path] | None, Option(help="Annotations, captions or images. May be repeated.")] = None,
    images: Images = None,
    resume: Annotated[bool, Option("--resume", help="Resume from the last checkpoint.")] = False,
    dry_run: DryRun = False,
    device: Device = None,
) -> None:
    """Train a grounder, a student encoder, a pipeline of both, or a CLIP student."""
    api.train(
        recipe,
        data or (),
        out=output_directory,
        overrides=overrides or (),
        images=images,
        resume=resume,
        dry_run=dry_run,
        device=device,
    )


def show_recipes(
    name: Annotated[str | None, Argument(help="A bundled recipe or a YAML file.")] = None, overrides: Overrides = None
) -> None:
    """List the bundled recipes, or print every key of one."""
    from deixis.inherited_settings import format_recipe
    from deixis.recipes import list_bundled_recipes, load_recipe

    if name is not None:
        return print(format_recipe(load_recipe(name, overrides or ())), end="")
    for recipe, summary in list_bundled_recipes().items():
        print(f"{recipe:30}{summary}")


def run_quickstart(
    overrides: Overrides = None, output_directory: RunDirectoryOption = Path("runs/quickstart"), device: Device = None
) -> None:
    """Train and evaluate every stage on synthetic scenes. Needs no data and no account."""
    api.train("pipeline/quickstart", out=output_directory, overrides=overrides or (), resume=True, device=device)
