"""Builds a CLIP run's data from its --data, with all held-out images and captions removed."""

from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

from deixis.datasets import RunData, list_evaluation_images
from deixis_core.data.deduplication import log_duplicates
from deixis_core.data.digests import compute_content_digest
from deixis_core.data.held_out import HeldOutImages
from deixis_core.errors import UserError
from deixis_distill.captions import (
    TRAINING_SPLITS,
    Caption,
    is_caption_file,
    locate_images,
    read_captions,
    read_training_captions,
)
from deixis_distill.clip.config import ClipRecipe
from deixis_distill.clip.dataset import ClipData, count_validation_items
from deixis_distill.clip.items import ImageItems, Item, ItemSource, ListedItems, TextPair


def load_clip_data(recipe: ClipRecipe, data: Sequence[Path], images: Path | None) -> ClipData:
    """Read `data`: caption files, whose images are near them or below `images`, and image directories or shards."""
    if len(recipe.data_weights) not in (0, len(data)):
        raise UserError(f"data_weights needs one number for each of the {len(data)} --data.")
    captions_by_file = {path: read_training_captions(path) for path in data if is_caption_file(path)}
    image_paths = {path: locate_images(captions, path, images) for path, captions in captions_by_file.items()}
    held_out_images = list_evaluation_images(recipe.eval_data)
    held_out_texts = {
        caption.text.casefold()
        for path in filter(is_caption_file, recipe.eval_data)
        for caption in read_captions(path)
        if caption.split not in ("train", "restval")
    }
    for path, captions in captions_by_file.items():
        for caption in (caption for caption in captions if caption.split not in TRAINING_SPLITS):
            held_out_images += [(caption.image, image_paths[path][caption.image])] if caption.image else []
            held_out_texts.add(caption.text.casefold())
    held_out = HeldOutImages(held_out_images)
    sources: dict[Path, ItemSource] = {}
    digests = []
    for path, captions in captions_by_file.items():
        source = sources[path] = _build_items(path, captions, image_paths[path], held_out, held_out_texts)
        digests.append(compute_content_digest([image for image, _ in source.items if isinstance(image, Path)]))
        # A validation image may also be in an image directory among `data`.
        validation_items = source.items[: count_validation_items(len(source.items), recipe)]
        held_out_images += [(image.name, image) for image, _ in validation_items if isinstance(image, Path)]
    if image_sources := [path for path in data if path not in captions_by_file]:
        run_data = RunData(image_sources, images, (), also_held_out=held_out_images)
        for index, path in enumerate(image_sources):
            collection = run_data.open_collection(index)
            sources[path] = ImageItems(collection, run_data.held_out, held_out_texts)
            digests.append(collection.compute_content_digest())
    if not any(items.blocks.sizes.sum() for items in sources.values()):
        raise UserError(f"All of {data[0]} is `val` or `test`. Train on other data, or rename it if its name misleads.")
    return ClipData([sources[path] for path in data], "".join(digests))


def _build_items(
    path: Path,
    captions: list[Caption],
    image_paths: dict[str, Path],
    held_out: HeldOutImages,
    held_out_texts: Container[str],
) -> ListedItems:
    """Return one item per image with all its captions, and one per text without an image with all its translations."""
    groups = defaultdict[tuple[str, str], list[TextPair]](list)
    for caption in (caption for caption in captions if caption.split in TRAINING_SPLITS):
        texts = [] if caption.text.casefold() in held_out_texts else filter(None, (caption.text, caption.translation))
        key = caption.image, "" if caption.image else caption.text
        groups[key].extend(TextPair(text, caption.text) for text in texts)
    paths = {name: image_paths[name].resolve() for name, _ in groups if name}
    if missing := [image for image in paths.values() if not image.is_file()]:
        raise UserError(f"{path} names {len(missing):,} images that are missing, such as {missing[0]}. Check --images.")
    matches = {name: match for name, match in zip(paths, held_out.find_matches(list(paths.values()))) if match}
    items = [
        Item(paths.get(name), list(dict.fromkeys(pairs)))
        for (name, _), pairs in groups.items()
        if (name not in matches if name else pairs)
    ]
    if removed_count := len(groups) - len(items):
        log_duplicates(f"{path}: removed {removed_count:,} of {len(groups):,} items, which are held out.", matches)
    if groups and not items:
        raise UserError(f"All of {path} belongs to an evaluation set. Train on other data.")
    return ListedItems(items)
