"""Attaches captions from a separate --data to labeled images."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from deixis_core.data.discovery import get_file_name, parse_coco_id
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info
from deixis_distill.captions import TRAINING_SPLITS, is_caption_file, read_training_captions
from deixis_grounding.data.records import ImageRecord

# JSON Lines is excluded, so that a file with a misspelled key for its boxes is refused and not read as captions.
_CAPTION_SUFFIXES = (".json", ".csv", ".tsv")


def contains_captions(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in _CAPTION_SUFFIXES and is_caption_file(path)


class ImageCaptions:
    """Captions, which are matched to images by COCO id or else by file name."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._captions = {path: read_training_captions(path) for path in paths}

    def select_held_out_records(self, records: Iterable[ImageRecord]) -> list[ImageRecord]:
        """Return the records that have a caption in an evaluation split."""
        captions = (caption for captions in self._captions.values() for caption in captions)
        keys = {_get_image_key(caption.image) for caption in captions if caption.split not in TRAINING_SPLITS}
        return [record for record in records if _get_image_key(record.name) in keys] if keys else []

    def attach_to_records(self, records: Sequence[ImageRecord]) -> None:
        """Add the training captions to the records that have detection labels, in place."""
        records_by_key = defaultdict(list)
        for record in records if self._captions else ():
            if record.objects is not None:
                records_by_key[_get_image_key(record.name)].append(record)
        for path, captions in self._captions.items():
            usable = (caption for caption in captions if caption.text and caption.split in TRAINING_SPLITS)
            matched = [(caption, key) for caption in usable if (key := _get_image_key(caption.image)) in records_by_key]
            if not matched:
                raise UserError(f"{path} has no caption of a training image with boxes and classes. Leave it out.")
            for caption, key in matched:
                record, *others = records_by_key[key]
                if others:
                    raise UserError(f"{path} captions {caption.image}, but several images have that name. Rename them.")
                if caption.text not in record.captions:
                    record.captions += (caption.text,)
            log_info(f"{path}: {len(matched):,} captions on {len({key for _, key in matched}):,} images.")


def _get_image_key(name: str) -> int | str:
    return parse_coco_id(name) or get_file_name(name)
