"""Validates labels against their images, so that a wrong label stops a run before its first step."""

from collections.abc import Sequence
from dataclasses import replace

from deixis_core.data.images import Size, read_image_size
from deixis_core.data.scanning import read_image_sizes
from deixis_core.errors import UserError
from deixis_core.garbage_collection import pause_garbage_collection
from deixis_grounding.data import masks
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.load_warnings import LoadWarnings, format_examples
from deixis_grounding.data.orientation import UPRIGHT, orient_size, read_exif_orientation, transform_labels
from deixis_grounding.data.records import ImageRecord, Target

# Above these fractions, out-of-bounds boxes are not labeling slips: the labels belong to images of another size.
_MAX_OUTSIDE_FRACTION, _MAX_OVERHANGING_FRACTION = 0.1, 0.25
_ALWAYS_REPAIRED_COUNT = 3


@pause_garbage_collection()
def validate_records(
    records: Sequence[ImageRecord], config: LabelsConfig | None = None, *, required: bool = True
) -> None:
    """Set each record's `size` from its file, and transform, clip and check its labels, in place.

    If images are not `required`, a record whose file is missing keeps its annotated size.
    """
    config, warnings = config or LabelsConfig(), LoadWarnings()
    has_stated_sizes = all(record.size is not None for record in records)
    missing, rotated, resized = list[str](), list[str](), list[str]()
    for record, size in zip(records, read_image_sizes([record.path for record in records])):
        if size is None and not (record.path and record.path.is_file()):
            location = f"at {record.path}" if record.path else "near the annotations"
            missing.append(f"{record.origin}: the image {record.name} is not {location}")
            continue
        try:
            size = size or read_image_size(record.file)
        except (UserError, OSError) as error:
            warnings.add_error(f"{record.origin}: {error}")
            continue
        if not _align_labels(record, size, config, warnings):
            is_rotated = record.size == orient_size(size, read_exif_orientation(record.file))
            sizes = f"gives the size {_format_size(record.image_size)}, but {record.path} is {_format_size(size)}"
            (rotated if is_rotated else resized).append(f"{record.origin} {sizes}")
    if missing and required:
        warnings.add_error(f"{format_examples(missing)}. Give the image directory with --images.")
    if rotated:
        warnings.add_error(
            f"{format_examples(rotated)}, after EXIF rotation. Set labels.orientation=upright if the labels were drawn "
            "on the upright images, or labels.orientation=stored if they were drawn on the stored pixels."
        )
    if resized:
        warnings.add_error(
            f"{format_examples(resized)}. Use the upright images that were labeled. Or set labels.other_size=scale "
            "if these are resized copies, or labels.other_size=keep if only the annotated sizes are wrong."
        )
    if not rotated and not resized:
        _repair_labels([record for record in records if record.size is not None], has_stated_sizes, warnings)
    warnings.report("The labels")


def _format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def _replace_labels(record: ImageRecord, source: ImageRecord) -> None:
    record.objects, record.regions, record.expressions = source.objects, source.regions, source.expressions


def _align_labels(record: ImageRecord, size: Size, config: LabelsConfig, warnings: LoadWarnings) -> bool:
    """Transform the labels to the upright image of `size`. Return False if their coordinate frame is ambiguous."""
    if record.size in (None, size) and config.orientation != "stored":
        record.size = size
        return True
    orientation = read_exif_orientation(record.file)
    stored_size = orient_size(size, orientation)
    if config.orientation != "stored" or record.size == size != stored_size:
        orientation = UPRIGHT
    if record.size == stored_size != size and config.orientation is None:
        return False
    if record.size in (None, size, stored_size) or config.other_size == "keep":
        record.size = orient_size(size, orientation)
    elif config.other_size is None:
        return False
    if record.size != size or orientation != UPRIGHT:
        warnings.add_warning("images whose labels were rotated or scaled")
        _replace_labels(record, transform_labels(record, size, orientation))
        record.size = size
    return True


def _repair_labels(records: Sequence[ImageRecord], has_stated_sizes: bool, warnings: LoadWarnings) -> None:
    """Clip boxes that overhang their image, drop objects outside it, and validate every mask."""
    count, overhanging, outside = 0, list[str](), list[str]()
    for record in records:
        width, height = record.image_size
        # Labeling tools overshoot an edge by a pixel or two, which is harmless.
        margin = max(2, 0.01 * max(width, height))
        targets = {id(target): target for target in record.iterate_targets(with_regions=True)}
        count += len(targets)
        repairs: dict[int, Target | None] = {}
        for key, target in targets.items():
            x1, y1, x2, y2 = target.box
            if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
                outside.append(_describe_outlier(target, record))
                repairs[key] = None
                continue
            if x1 < -margin or y1 < -margin or x2 > width + margin or y2 > height + margin:
                overhanging.append(_describe_outlier(target, record))
                repairs[key] = target = replace(target, box=(max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)))
            try:
                if target.mask and not masks.validate_mask(target.mask, (width, height), target.origin):
                    warnings.add_warning("empty masks, dropped")
                    repairs[key] = replace(target, mask=None)
            except UserError as error:
                warnings.add_error(error)
        if repairs:
            _apply_repairs(record, repairs, warnings)
    many_outside = len(outside) > max(_ALWAYS_REPAIRED_COUNT, _MAX_OUTSIDE_FRACTION * count)
    many_overhang = len(overhanging) > max(_ALWAYS_REPAIRED_COUNT, _MAX_OVERHANGING_FRACTION * count)
    if many_outside or (many_overhang and not has_stated_sizes):
        warnings.add_error(
            f"{len(outside) + len(overhanging):,} of {count:,} boxes exceed their images, so the labels seem to belong "
            f"to other images or another size: {format_examples(outside + overhanging)}. Use the labeled images."
        )
    warnings.add_warning("boxes that overhang their image, clipped", len(overhanging))
    warnings.add_warning("objects outside their image, skipped", len(outside))


def _apply_repairs(record: ImageRecord, repairs: dict[int, Target | None], warnings: LoadWarnings) -> None:
    """Replace or drop each target whose `id` is in `repairs`. A standalone sentence must keep a target."""
    for expression in record.expressions if record.objects is None else ():
        if expression.targets and not any(repairs.get(id(target), target) for target in expression.targets):
            warnings.add_error(f"{_describe_outlier(expression.targets[0], record)}. Correct the box.")
    _replace_labels(record, record.map_targets(lambda target: repairs.get(id(target), target)))


def _describe_outlier(target: Target, record: ImageRecord) -> str:
    x1, y1, x2, y2 = target.box
    box = f"the box from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g})"
    return f"{target.origin}: {box} lies outside {record.name}, which is {_format_size(record.image_size)}"
