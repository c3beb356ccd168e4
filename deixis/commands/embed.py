"""`deixis embed` and `deixis import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deixis.commands.options import Device, MaxPixels, Model


def run_embed(
    model: Model,
    images: Annotated[Path, Argument(help="A directory of images, or one image.")],
    out: Annotated[Path, Option(help="An .npz file for `paths` and the vectors of `student` and each head.")],
    pca: Annotated[Path | None, Option(help="Save PCA maps of the patch features in this directory.")] = None,
    max_pixels: MaxPixels = None,
    device: Device = None,
) -> None:
    """Embed images with a student, a CLIP student or a grounder's encoder."""
    from deixis.commands.student import embed_images

    embed_images(model, images, out, pca, max_pixels, device)


def run_import(
    checkpoint: Annotated[Path, Argument(help="A released SigLino checkpoint, .pt or safetensors.")],
    out: Annotated[Path, Option(help="The output directory.")],
    top_k: Annotated[int | None, Option(min=1, help="Active experts. Default: inferred from the file name.")] = None,
) -> None:
    """Convert a released SigLino checkpoint into a student."""
    from deixis.commands.student import import_student

    import_student(checkpoint, out, top_k)
