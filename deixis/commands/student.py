"""Implements `deixis import`, `deixis embed`, and `deixis eval` for students."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from deixis.api import DeviceLike
from deixis.exports import claim_output_directory
from deixis.grounder_encoder import load_student
from deixis.models import load_model
from deixis_core.data.discovery import find_images, select_splits
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info
from deixis_core.serialization.files import lock_output
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.training.distributed import init_distributed
from deixis_core.training.run_directory import list_visible_entries
from deixis_distill.clip.evaluation import ClipExtractor
from deixis_distill.clip.model import Clip
from deixis_distill.clip.teacher import load_clip_teacher
from deixis_distill.embedding import iter_clip_rows, iter_student_rows, write_rows
from deixis_distill.evaluation.data import read_evaluation_data
from deixis_distill.evaluation.features import StudentExtractor
from deixis_distill.evaluation.suite import Results, evaluate_features
from deixis_distill.importer import import_checkpoint

# The paper reports its scores at this resolution.
_MAX_DEFAULT_PIXELS = 512**2


def import_student(checkpoint: Path, output_directory: Path, top_k: int | None) -> None:
    with claim_output_directory(output_directory):
        import_checkpoint(checkpoint, top_k).save_pretrained(output_directory)
    log_info(f"The student is in {output_directory}.")


def embed_images(
    model: str | Path,
    images: Path,
    output_path: Path,
    pca_directory: Path | None,
    max_pixels: int | None,
    device: DeviceLike = None,
) -> None:
    if output_path.suffix.lower() != ".npz":
        raise UserError(f"Features are written in NumPy's .npz format. Use --out {output_path.with_suffix('.npz')}.")
    with lock_output(output_path), lock_output(pca_directory) if pca_directory else nullcontext():
        if output_path.exists() or (pca_directory and list_visible_entries(pca_directory)):
            existing = output_path if output_path.exists() else pca_directory
            raise UserError(f"{existing} already holds results. Choose another name, or remove it.")
        paths, root = find_images(images), images if images.is_dir() else images.parent
        if ModelDirectory.open(model).kind != "clip":
            student = load_student(model, device)
            rows = iter_student_rows(student, paths, root, student.get_resolution(None, max_pixels), pca_directory)
        elif pca_directory or max_pixels:
            raise UserError(f"{model} is a CLIP student, which supports neither --pca nor --max-pixels.")
        else:
            rows = iter_clip_rows(load_model(model, "clip", device), paths, root)
        row_count = write_rows(rows, len(paths), output_path)
    log_info(f"The features of {row_count:,} of {len(paths):,} images are in {output_path}.")


def evaluate_student(
    model: str | Path,
    data: Path,
    splits: Sequence[str],
    images: Path | None,
    *,
    max_pixels: int | None = None,
    teachers: Mapping[str, str] | None = None,
    dinotxt: Path | None = None,
    with_teachers: bool = True,
    device: DeviceLike = None,
) -> Results:
    """Evaluate a student or a CLIP student. The arguments are those of `deixis.evaluate`."""
    dataset, teachers = read_evaluation_data(data, images), teachers or {}
    splits = select_splits(list(dataset.splits), splits, data)
    init_distributed()
    if ModelDirectory.open(model).kind == "clip":
        if max_pixels or dinotxt or teachers.keys() - {"teacher"}:
            raise UserError(f"{model} is a CLIP student. Its only student option is --teacher teacher=DIRECTORY.")
        clip_extractor = _make_clip_extractor(load_model(model, "clip", device), teachers.get("teacher"), with_teachers)
        return evaluate_features(clip_extractor, dataset, splits)
    student = load_student(model, device)
    max_pixels = max_pixels or min(student.config.resolution.max_pixels, _MAX_DEFAULT_PIXELS)
    resolution = student.get_resolution(None, max_pixels)
    extractor = StudentExtractor(student, resolution, teachers, dinotxt, with_teachers=with_teachers)
    return evaluate_features(extractor, dataset, splits)


def _make_clip_extractor(student: Clip, teacher_source: str | None, with_teacher: bool) -> ClipExtractor:
    models = {"student": student}
    try:
        if with_teacher:
            teacher = load_clip_teacher(teacher_source or student.config.card.sources[0])
            models["teacher"] = teacher.to(student.image.device)
    except UserError as error:
        if teacher_source:
            raise
        log_info(f"Skipping the teacher; give a local copy with --teacher teacher=DIRECTORY. {error}")
    return ClipExtractor(models)


def format_tables(results: Results) -> list[list[list[str]]]:
    """Return a table for each split, with a row per feature name and a column per metric."""
    tables = []
    for split, metrics in results.items():
        columns = {metric: values for metric, values in metrics.items() if metric != "n"}
        names = dict.fromkeys(name for values in columns.values() for name in values)
        rows = ([name, *(f"{x[name]:.1f}" if name in x else "-" for x in columns.values())] for name in names)
        tables.append([[f"{split} ({metrics['n']:,} images)", *columns], *rows])
    return tables
