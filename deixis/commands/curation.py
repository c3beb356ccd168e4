"""Opens the pool that `deixis curate` selects from."""

from pathlib import Path

from deixis.datasets import RunData
from deixis_core.data.discovery import join_path
from deixis_core.data.manifests import list_images, open_shards
from deixis_core.data.shards import ImageCollection, ImageFiles
from deixis_core.errors import UserError
from deixis_distill.curation.config import CurationRecipe
from deixis_distill.curation.embeddings import read_embeddings
from deixis_distill.curation.selection import Pool


def open_pool(source: Path, recipe: CurationRecipe, images: Path | None) -> Pool:
    """Open images in any training format, or an embeddings file whose rows correspond to `images` if given."""
    if source.suffix.lower() not in (".npy", ".npz"):
        data = RunData([source], images, recipe.eval_data)
        return Pool(data.open_collection(0), None, data.held_out, data.held_out.files, source=str(source))
    vectors, names = read_embeddings(source)
    if images is None:
        if recipe.eval_data:
            raise UserError(f"Excluding evaluation images requires the images of {source}. Add --images.")
        return Pool(None, vectors, source=str(source))
    collection, held_out = _open_row_images(images, names), RunData([], None, recipe.eval_data).held_out
    if len(collection) != len(vectors):
        raise UserError(f"{source} has {len(vectors):,} rows, but {images} has {len(collection):,} images.")
    return Pool(collection, vectors, held_out, held_out.files, source=str(source))


def _open_row_images(images: Path, names: list[str] | None) -> ImageCollection:
    if names is None:
        return open_shards(images, every_row=True) or ImageFiles(list_images(images), shuffled=False)
    if not join_path(images, names[0]).is_file():
        raise UserError(f"{images} does not contain {names[0]}. Set --images to the directory that was embedded.")
    return ImageFiles((join_path(images, name) for name in names), shuffled=False)
