"""Builds the data of each stage from a run's --data, with all held-out images removed."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from deixis.image_captions import ImageCaptions
from deixis_core.data.deduplication import log_duplicates
from deixis_core.data.held_out import HeldOutImages
from deixis_core.data.manifests import list_images, open_shards
from deixis_core.data.scanning import start_scan
from deixis_core.data.shards import ImageCollection, ImageFiles
from deixis_core.errors import UserError
from deixis_core.garbage_collection import pause_garbage_collection
from deixis_core.reporting.console import log_info
from deixis_distill.captions import is_caption_file, locate_images, read_captions
from deixis_distill.config import DistillRecipe
from deixis_grounding.config import GroundingRecipe
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.loading import is_annotation_path, is_dataset_root
from deixis_grounding.data.merging import merge_shared_images
from deixis_grounding.data.preview import describe_dataset
from deixis_grounding.data.records import Dataset, ImageRecord
from deixis_grounding.data.splits import (
    TrainingData,
    check_trainable,
    load_dataset,
    select_held_out_records,
    select_training_records,
    split_validation,
)
from deixis_grounding.data.validation import validate_records

if TYPE_CHECKING:
    from deixis_distill.dataset import ImageSources

type NamedImage = tuple[str, Path | None]
"""An image's name in its annotations, and its path if that is known."""

_MIN_BACKGROUND_SCAN_IMAGES = 5000


def list_evaluation_images(eval_data: Sequence[Path], labels: LabelsConfig | None = None) -> list[NamedImage]:
    """Return the images in the evaluation splits of caption files and labeled datasets, and in image directories."""
    images: list[NamedImage] = []
    for path in eval_data:
        if is_caption_file(path):
            captions = [caption for caption in read_captions(path) if caption.split not in ("train", "restval")]
            images += locate_images(captions, path, None).items()
        elif _is_labeled(path):
            dataset = load_dataset(path, None, labels)
            images += _name_images(dataset.select_records(dataset.select_evaluation_splits()))
        else:
            images += [(image.name, image) for image in list_images(path)]
    return images


class RunData:
    """The --data of one run, from which each stage's data is built."""

    @pause_garbage_collection()
    def __init__(
        self,
        data: Sequence[Path],
        images: Path | None,
        eval_data: Sequence[Path],
        *,
        requires_labels: bool = False,
        also_held_out: Sequence[NamedImage] = (),
        labels: LabelsConfig | None = None,
        captions: Sequence[Path] = (),
    ) -> None:
        """Read and validate the labeled datasets.

        Args:
            data: Labeled datasets, image directories, manifests or shards.
            images: The directory of the labeled images, if it is not near the annotations.
            eval_data: Datasets whose evaluation images are held out.
            requires_labels: Read every entry of `data` as a labeled dataset.
            also_held_out: Further images to hold out.
            labels: How the annotations are read.
            captions: Caption files for the labeled images.
        """
        self._sources, self._has_eval_data = data, bool(eval_data)
        self._unlabeled_sources = [path for path in data if not requires_labels and not _is_labeled(path)]
        self._datasets, scan = list[Dataset](), None
        for path in (path for path in data if path not in self._unlabeled_sources):
            self._datasets.append(dataset := load_dataset(path, images, labels))
            # Other processes scan the first large dataset's images while this one parses the remaining annotations.
            if scan is None and len(dataset.records) >= _MIN_BACKGROUND_SCAN_IMAGES:
                scan = start_scan([record.path for record in dataset.records])
        self._captions = ImageCaptions(captions)
        # RefCOCO, RefCOCO+ and RefCOCOg split their shared images differently, so the union is held out of each.
        self._evaluation_images = [*list_evaluation_images(eval_data, labels), *also_held_out]
        for dataset in self._datasets:
            self._evaluation_images += _name_images(select_held_out_records(dataset))
            self._evaluation_images += _name_images(self._captions.select_held_out_records(dataset.records))
        if scan:
            import_module("torch")  # Training needs it next, and this process would otherwise only wait.
            scan.join()
        self.held_out = HeldOutImages(self._evaluation_images)
        self.evaluation_files = self.held_out.files
        self._record_sets = [
            self._remove_held_out(dataset.path, select_training_records(dataset), lambda record: record.path)
            for dataset in self._datasets
        ]
        # A --data that has only evaluation splits is an error only if there is nothing else to train on.
        if self._datasets and not any(self._record_sets) and not self._unlabeled_sources:
            check_trainable(self._datasets[0])
        for records in self._record_sets:
            validate_records(records, labels)

    @pause_garbage_collection()
    def build_grounding_data(self, recipe: GroundingRecipe) -> TrainingData:
        """Merge the labeled datasets and split off validation images, which `held_out` includes from then on."""
        if not self._record_sets:
            raise UserError("No --data holds labels. Give COCO, YOLO, Pascal VOC, ODVG, JSON Lines or RefCOCO.")
        for dataset, records in zip(self._datasets, self._record_sets):
            log_info(describe_dataset(dataset, records))
        if recipe.data_weights and len(recipe.data_weights) != len(self._record_sets):
            raise UserError(f"data_weights needs one number for each of the {len(self._record_sets)} labelled --data.")
        if not any(_has_target(record) for records in self._record_sets for record in records):
            raise UserError(
                "No training image has a target, so the model would learn to find nothing. Add labelled objects, or "
                "set labels.crowds=instances if those marked as crowds are single objects."
            )
        merged = merge_shared_images(self._record_sets, recipe.data_weights)
        all_records = [record for records in merged for record in records]
        self._captions.attach_to_records(all_records)
        data = split_validation(merged, recipe.validation_images)
        self.held_out = HeldOutImages([*self._evaluation_images, *_name_images(data.validation)])
        used_paths = {record.path for records in (*data.sets, data.validation) for record in records}
        if removed := [record.path for record in all_records if record.path not in used_paths]:
            matches = {str(path): match for path, match in zip(removed, self.held_out.find_matches(removed)) if match}
            log_duplicates(f"Removed {len(removed):,} duplicates of validation images.", matches)
        log_info(f"{sum(map(len, data.sets)):,} training images, {len(data.validation):,} validation images.")
        return data

    def build_image_sources(
        self, recipe: DistillRecipe, grounding_data: TrainingData | None = None, selection: Path | None = None
    ) -> "ImageSources":
        """Return the images of each --data for distillation. The manifest `selection` replaces the first --data."""
        from deixis_distill.dataset import ImageSources

        self.check_source_count(recipe)
        collections = [self._open_unlabeled(selection)] if selection else []
        collections += [self.open_collection(i, grounding_data) for i in range(len(collections), len(self._sources))]
        return ImageSources(collections, self.held_out)

    def check_source_count(self, recipe: DistillRecipe) -> None:
        count, max_number = len(self._sources), max((n for size in recipe.sizes for n in size.data), default=0)
        if len(recipe.data_weights) not in (0, count) or max_number > count:
            expected = len(recipe.data_weights) or max_number
            raise UserError(f"The recipe's data_weights and sizes are for {expected} --data, and {count} are given.")

    def open_collection(self, index: int, grounding_data: TrainingData | None = None) -> ImageCollection:
        """Return the images of one --data, without held-out images and the validation images of `grounding_data`."""
        if (source := self._sources[index]) in self._unlabeled_sources:
            return self._open_unlabeled(source)
        records = self._record_sets[sum(path not in self._unlabeled_sources for path in self._sources[:index])]
        paths = [record.file for record in records]
        matches = HeldOutImages(_name_images(grounding_data.validation if grounding_data else [])).find_matches(paths)
        return ImageFiles(path.absolute() for path, match in zip(paths, matches) if match is None)

    def _open_unlabeled(self, source: Path) -> ImageCollection:
        if (shards := open_shards(source)) is not None:
            return shards
        return ImageFiles(path.absolute() for path in self._remove_held_out(source, list_images(source), Path))

    def _remove_held_out[T](self, source: Path, items: list[T], get_path: Callable[[T], Path | None]) -> list[T]:
        paths = list(map(get_path, items))
        matches = self.held_out.find_matches(paths)
        kept = [item for item, match in zip(items, matches) if match is None]
        if len(kept) < len(items) or (items and self._has_eval_data):
            log_duplicates(
                f"{source}: removed {len(items) - len(kept):,} of {len(items):,} images, which are held out.",
                {str(path): match for path, match in zip(paths, matches) if match},
            )
        if items and not kept:
            raise UserError(f"Every image of {source} belongs to an evaluation set. Train on other data.")
        return kept


def _is_labeled(path: Path) -> bool:
    return is_annotation_path(path) or is_dataset_root(path)


def _name_images(records: Sequence[ImageRecord]) -> list[NamedImage]:
    return [(record.name, record.path) for record in records]


def _has_target(record: ImageRecord) -> bool:
    has_instance = any(not annotation.is_crowd for annotation in record.objects or [])
    return has_instance or any(expression.targets for expression in record.expressions)
