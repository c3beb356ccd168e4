"""Implements `deixis eval` for grounders, and `deixis score`."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError

from deixis_core.config import describe_validation_error
from deixis_core.data.deduplication import log_duplicates
from deixis_core.data.discovery import select_splits
from deixis_core.data.scanning import reuse_scans
from deixis_core.data.splits import normalize_split_name
from deixis_core.data.training_record import TrainingImageRecord
from deixis_core.errors import UserError
from deixis_core.garbage_collection import pause_garbage_collection
from deixis_core.reporting.console import log_info
from deixis_core.serialization.files import lock_output, write_atomically
from deixis_grounding.data.config import LabelsConfig
from deixis_grounding.data.image_paths import locate_images
from deixis_grounding.data.loading import read_dataset
from deixis_grounding.data.queries import group_by_split
from deixis_grounding.data.records import ImageRecord, compute_label_digest
from deixis_grounding.data.splits import load_dataset
from deixis_grounding.data.validation import validate_records
from deixis_grounding.evaluation.detection import compute_detection_limit
from deixis_grounding.evaluation.evaluator import Evaluator
from deixis_grounding.evaluation.prediction_io import (
    evaluate_file,
    format_predictions,
    format_trained_on,
    read_predictions,
)
from deixis_grounding.evaluation.results import EvaluationResult

_SCORES, _REPORT = "scores.json", "report.html"

Splits = Mapping[str, Sequence[ImageRecord]]


@pause_garbage_collection()
def score_predictions(
    predictions: Path, data: Path, splits: Sequence[str], images: Path | None, labels: Mapping[str, Any] | None = None
) -> EvaluationResult:
    """Score the JSON Lines file `predictions` on `splits` of `data`. `labels` holds `LabelsConfig` keys."""
    config = _parse_labels_config(labels)
    dataset = read_dataset(data, images, config)
    # Images are located only where their size matters.
    needs_sizes = any(isinstance(t.mask, list) for r in dataset.records if r.size is None for t in r.iterate_targets())
    if needs_sizes or images or config.orientation or config.other_size:
        locate_images(dataset, images)
    records = group_by_split(dataset, splits)
    validate_records(_list_records(records), config, required=False)
    file = read_predictions(predictions, (record.name for record in dataset.records))
    scored = _exclude_records(records, {each for each in _list_records(records) if each.name in file.trained_on})
    return EvaluationResult.from_evaluators(evaluate_file(file, scored), scored, records)


@reuse_scans()
def evaluate_model(
    model: str | Path,
    data: Path | Sequence[Path],
    splits: Sequence[str],
    images: Path | None,
    *,
    threshold: float | None = None,
    output_directory: Path | None = None,
    labels: Mapping[str, Any] | None = None,
    include_trained: bool = False,
    save_masks: bool = False,
    resolution: int | None = None,
    tiles: int = 1,
    device: Any = None,
) -> EvaluationResult:
    """Run the grounder `model` on `splits` of one or more datasets, and write its predictions, scores and report.

    With several datasets, the results are keyed by "dataset/split", and each dataset has its own predictions file.
    """
    datasets = _name_datasets([data] if isinstance(data, Path) else data)
    records, file_names = _load_splits(datasets, splits, images, _parse_labels_config(labels))
    data_name = next(iter(datasets)) + (f"-and-{len(datasets) - 1}-more" if len(datasets) > 1 else "")
    suffixes = {
        f"-at-{threshold}": threshold is not None,
        f"-{resolution}px": resolution is not None,
        f"-{tiles}x{tiles}": tiles > 1,
        "-with-trained": include_trained,
    }
    directory = output_directory or _get_default_directory(model) / (
        f"{data_name}-{compute_label_digest(_list_records(records))[:8]}{''.join(filter(suffixes.get, suffixes))}"
    )
    with lock_output(directory, is_directory=True):
        if output_directory and any((directory / name).exists() for name in (*file_names.values(), _SCORES, _REPORT)):
            raise UserError(f"{directory} already holds an evaluation. Choose another directory for --out.")
        from deixis.models import load_model
        from deixis_core.training import distributed
        from deixis_grounding.evaluation.report import render_report

        distributed.init_distributed()
        predictor = load_model(model, "grounder", device)
        threshold = predictor.config.threshold if threshold is None else threshold
        excluded = set() if include_trained else _find_training_images(predictor, records, directory)
        scored = _exclude_records(records, excluded)
        is_writer = distributed.get_rank() == 0
        with ExitStack() as stack:
            files = {}
            for name in dict.fromkeys(file_names.values()):
                path = stack.enter_context(write_atomically(directory / name)) if is_writer else Path(os.devnull)
                files[name] = stack.enter_context(path.open("wb"))
            split_files = {split: files[name] for split, name in file_names.items()}
            options = {"resolution": resolution, "tiles": tiles}
            evaluators = _evaluate_splits(predictor, scored, split_files, threshold, save_masks, options)
            for split, file in split_files.items():
                file.writelines(format_trained_on(record) for record in records[split] if record in excluded)
        result = EvaluationResult.from_evaluators(evaluators, scored, records, has_several_datasets=len(datasets) > 1)
        if is_writer:
            _write_text(directory / _SCORES, json.dumps(result.results, indent=2) + "\n")
            title = f"{Path(model).resolve().name} on {', '.join(datasets)}"
            _write_text(directory / _REPORT, render_report(title, result, threshold))
    log_info(f"The threshold is {threshold:g}. Predictions, scores and report.html are in {directory}.")
    return result


def _name_datasets(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each distinct path by its stem, or where stems repeat, by its path below the common directory."""
    resolved = {path.resolve(): path for path in paths}
    if not resolved:
        raise UserError("No data to evaluate. Give at least one --data.")
    if len({path.stem.casefold() for path in resolved}) == len(resolved):
        return {key.stem: path for key, path in resolved.items()}
    root = os.path.commonpath([path.parent for path in resolved])
    return {"-".join(key.relative_to(root).parts): path for key, path in resolved.items()}


@pause_garbage_collection()
def _load_splits(
    paths: Mapping[str, Path], requested: Sequence[str], images: Path | None, config: LabelsConfig
) -> tuple[Splits, dict[str, str]]:
    """Return the validated records and the name of the predictions file, both by the split's key in the results."""
    datasets = {name: load_dataset(path, images, config) for name, path in paths.items()}
    if len(datasets) == 1:
        records = group_by_split(next(iter(datasets.values())), requested)
        file_names = dict.fromkeys(records, "predictions.jsonl")
    else:
        # A requested split must exist in at least one dataset.
        available = list(dict.fromkeys(split for dataset in datasets.values() for split in dataset.splits))
        selected = select_splits(available, list(map(normalize_split_name, requested)), Path("The data"))
        entries = []
        for name, dataset in datasets.items():
            for split in (
                [s for s in dataset.splits if s in selected] if requested else dataset.select_evaluation_splits()
            ):
                entries.append((re.sub(rf"(?i)(?<=.)[-_. ]{re.escape(split)}$", "", name), split, name))
        if len({entry[:2] for entry in entries}) < len(entries):
            entries = [(name, split, name) for _, split, name in entries]
        entries.sort(key=lambda entry: (entry[0], entry[1] != "val", entry[1]))
        records = {f"{title}/{split}": datasets[name].select_records([split]) for title, split, name in entries}
        file_names = {f"{title}/{split}": f"predictions-{name}.jsonl" for title, split, name in entries}
    validate_records(_list_records(records), config)
    return records, file_names


def _evaluate_splits(
    predictor: Any,
    splits: Splits,
    files: Mapping[str, IO[bytes]],
    threshold: float,
    save_masks: bool,
    options: Mapping[str, Any],
) -> dict[str, Evaluator]:
    """Score and write each image's predictions as they arrive, so that they are not kept in memory."""
    from deixis_grounding.evaluation.runner import SplitRequest, predict_splits

    names, evaluators, requests = list(splits), {}, []
    for name, records in splits.items():
        has_masks = any(target.mask for record in records for target in record.iterate_targets())
        evaluators[name] = Evaluator(has_masks, compute_detection_limit(records))
        requests.append(SplitRequest(records, "accepted" if has_masks or save_masks else "none"))
    for index, image in predict_splits(predictor, requests, threshold, **options):
        evaluators[names[index]].add_image(image)
        files[names[index]].write(format_predictions(image))
    return evaluators


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _parse_labels_config(labels: Mapping[str, Any] | None) -> LabelsConfig:
    try:
        return LabelsConfig.model_validate(labels or {})
    except ValidationError as error:
        keys = ", ".join(LabelsConfig.model_fields)
        raise UserError(f"labels.{describe_validation_error(error)}. The keys are {keys}.") from None


def _list_records(splits: Splits) -> list[ImageRecord]:
    return [record for records in splits.values() for record in records]


def _find_training_images(predictor: Any, splits: Splits, output_directory: Path) -> set[ImageRecord]:
    """Return and log the records that the model was trained on, except in an explicitly requested `train` split."""
    training_images = TrainingImageRecord.from_bytes(predictor.training_image_record)
    if training_images.unrecorded_count:
        log_info(f"{training_images.unrecorded_count:,} training images of the model are known only by a COCO id.")
    records = _list_records({split: records for split, records in splits.items() if split.split("/")[-1] != "train"})
    matches = {r: match for r, match in zip(records, training_images.find_matches([r.path for r in records])) if match}
    if by_name := {str(record.path): match for record, match in matches.items()}:
        title = f"Skipped {len(by_name):,} images that the model was trained on"
        log_duplicates(title, by_name, output_directory / "skipped-images.tsv")
    return set(matches)


def _exclude_records(splits: Splits, excluded: Collection[ImageRecord]) -> Splits:
    kept = {split: [record for record in records if record not in excluded] for split, records in splits.items()}
    if not any(kept.values()):
        raise UserError(
            f"The model or an ancestor was trained on all {len(excluded):,} images. "
            "Give other data, or let `eval` score them with --include-trained."
        )
    return {split: records for split, records in kept.items() if records}


def _get_default_directory(model: str | Path) -> Path:
    """Return `eval` in a run directory. A model directory may be read-only, so its results go to the current one."""
    root = Path(model)
    if root.is_dir() and not (root / "config.json").exists() and os.access(root, os.W_OK):
        return root / "eval"
    return Path("eval") / re.sub(r"[^\w.-]+", "-", str(model)).strip(".-")
