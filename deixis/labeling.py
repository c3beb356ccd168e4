"""Implements `deixis label`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from deixis_core.data.discovery import find_files, find_images
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info, show_progress
from deixis_core.serialization.checksums import compute_file_digest
from deixis_core.serialization.files import is_empty_directory, lock_output, write_atomically
from deixis_core.serialization.job_identity import JobIdentity, compute_model_digest
from deixis_grounding.auto_label.progress_log import LabeledImage, ProgressLog
from deixis_grounding.auto_label.runner import LabelSettings, label_images
from deixis_grounding.auto_label.writers import write_coco, write_coco_splits, write_previews, write_yolo

# A progress log lists these settings only if they are set.
_OPTIONAL_SETTINGS = ("exemplars", "class_names", "class_thresholds", "style")


@dataclass(frozen=True)
class LabelOutput:
    path: Path
    format: str = "coco"
    polygons: bool = False
    previews: Path | None = None


def label_directory(
    model: str, source: Path, settings: LabelSettings, output: LabelOutput, device: str | None = None
) -> None:
    """Label every image at or below `source`, resuming from the progress log next to `output.path` if there is one."""
    images = find_images(source)
    root = source if source.is_dir() else source.parent
    other_files = sorted(set(find_files(source)) - set(images))
    _check_output(output)
    with ExitStack() as locks:
        for path in filter(None, (output.path, output.previews)):
            locks.enter_context(lock_output(path))
            is_directory = path == output.previews or output.format != "coco"
            if path.exists() and not (is_directory and is_empty_directory(path)):
                raise UserError(f"{path} exists already. Choose another name, or remove it.")
        from deixis.models import load_model
        from deixis_core.serialization.model_directory import ModelDirectory

        predictor = load_model(model, "grounder", device)
        if output.polygons and not predictor.config.has_masks:
            raise UserError(f"{model} was not trained on masks, so it cannot give polygons. Remove --polygons.")
        inputs = {"weights": compute_model_digest(ModelDirectory.open(model).path)}
        stated = {key: value for key, value in asdict(settings).items() if value or key not in _OPTIONAL_SETTINGS}
        if settings.exemplars:
            stated["exemplars"] = {
                text: [[compute_file_digest(Path(str(each.image))), each.boxes.tolist()] for each in exemplars]
                for text, exemplars in settings.exemplars.items()
            }
        job = JobIdentity({"folder": str(root.resolve()), **stated}, inputs)
        log = ProgressLog(output.path.with_name(f".{output.path.name}.journal"), job, root, images)
        label_images(predictor, log, settings)
        if not (count := sum(1 for _ in log)):
            raise UserError(f"No image in {root} can be read. Check the files.")
        _write_outputs(log, count, settings.classes, output)
        summary = list(_summarize_labels(log, settings.classes, output, other_files))
        log.path.unlink()
    log_info("\n".join(summary))


def _check_output(output: LabelOutput) -> None:
    if output.format != "coco" and output.path.suffix.lower() in (".json", ".txt", ".yaml", ".yml"):
        raise UserError(f"--format {output.format} writes a directory, not a file such as {output.path}. Change --out.")
    if output.previews is not None:
        labels, previews = output.path.resolve(), output.previews.resolve()
        if labels.is_relative_to(previews) or previews.is_relative_to(labels):
            raise UserError(f"--previews and --out are both in {min(labels, previews)}. Put them side by side.")


def _write_outputs(log: ProgressLog, count: int, classes: Sequence[str], output: LabelOutput) -> None:
    """Write labels and previews under temporary names until both are complete, so an interruption leaves neither."""

    def iterate_images(title: str) -> Iterator[LabeledImage]:
        with show_progress(title, count) as advance:
            for image in log:
                yield image
                advance()

    with write_atomically(output.path.resolve()) as path:
        if write_directory := {"yolo": write_yolo, "coco-splits": write_coco_splits}.get(output.format):
            write_directory(path, iterate_images("Writing"), count, classes, log.root, output.polygons)
        else:
            image_directory = os.path.relpath(log.root.resolve(), output.path.resolve().parent)
            write_coco(path, iterate_images("Writing"), classes, image_directory, output.polygons)
        if output.previews is not None:
            with write_atomically(output.previews.resolve()) as directory:
                write_previews(directory, iterate_images("Drawing"), classes, log.root)


def _summarize_labels(
    log: ProgressLog, classes: Sequence[str], output: LabelOutput, other_files: Sequence[Path]
) -> Iterator[str]:
    by_class, counts = Counter[int](), Counter[str]()
    for image in log:
        by_class.update(label.category for label in image.labels)
        counts.update(images=1, empty=int(not image.labels), outscored=image.outscored, at_limit=int(image.at_limit))
    yield f"{output.path} has {by_class.total():,} instances in {counts['images']:,} images, {counts['empty']:,} empty."
    yield from (f"  {name}: {by_class[index]:,}" for index, name in enumerate(classes))
    if count := counts["outscored"]:
        yield f"Dropped {count:,} instances on objects where another class scored higher. --no-compete keeps them."
    if count := counts["at_limit"]:
        yield f"In {count:,} images a text reached the model's limit on instances, so some may be missing. Try --tiles."
    if count := log.image_count - counts["images"]:
        yield f"Skipped images that cannot be read: {count:,}."
    if suffixes := Counter(path.suffix.lower() or "without extension" for path in other_files):
        listing = ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes.most_common(5))
        yield f"Skipped files with an unsupported extension: {len(other_files):,} ({listing})."
    if output.previews is not None:
        yield f"The previews are in {output.previews}."
