"""The Python API. Each function imports its own dependencies, so that `import deixis` does not import torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

if TYPE_CHECKING:
    import torch

    from deixis_distill.clip.model import Clip
    from deixis_distill.student import Student
    from deixis_grounding.inference.grounder import Grounder
    from deixis_grounding.video.tracked_video import TrackedVideo

type DeviceLike = str | torch.device | None
PathLike = str | Path

DEFAULT_MODEL = "deixis-base"


@overload
def load(model: Literal["deixis-base"] = ..., device: DeviceLike = ...) -> "Grounder": ...
@overload
def load(model: PathLike, device: DeviceLike = ..., *, kind: Literal["grounder"]) -> "Grounder": ...
@overload
def load(model: PathLike, device: DeviceLike = ..., *, kind: Literal["student"]) -> "Student": ...
@overload
def load(model: PathLike, device: DeviceLike = ..., *, kind: Literal["clip"]) -> "Clip": ...
@overload
def load(model: PathLike, device: DeviceLike = ...) -> "Grounder | Student | Clip": ...
def load(
    model: PathLike = DEFAULT_MODEL, device: DeviceLike = None, *, kind: str | None = None
) -> "Grounder | Student | Clip":
    """Load a model for inference.

    Args:
        model: "deixis-base", a run directory, a model directory, an ONNX export or a Hugging Face Hub id.
        device: "cpu", "cuda", "cuda:N" or "mps". By default, a GPU if one is usable, otherwise the CPU.
        kind: "grounder", "student" or "clip". If given, a model of another kind raises UserError, except that "student"
            gives a grounder's image encoder.
    """
    if kind == "student":
        from deixis.grounder_encoder import load_student

        return load_student(model, device)
    from deixis.models import load_model

    return load_model(model, kind, device)


def track(
    model: "PathLike | Grounder",
    video: PathLike,
    text: str | Sequence[str],
    top: int | None = None,
    threshold: float | None = None,
    *,
    resolution: int | None = None,
    tiles: int = 1,
    device: DeviceLike = None,
) -> "TrackedVideo":
    """Track objects through a video. Iterate over the result for each frame's tracks, or call its `save` method.

    Args:
        model: A loaded grounder, or a name or path as for `load`.
        video: A video file or an animated GIF.
        text: One or more class names or referring expressions.
        top: The maximum number of simultaneous tracks per text.
        threshold: The minimum score that starts a track. By default, the model's threshold.
        resolution, tiles: As for `Grounder.predict`.
        device: As for `load`, if `model` is not loaded yet.
    """
    from deixis_grounding.inference.prompts import split_prompts
    from deixis_grounding.video.codec import VideoReader
    from deixis_grounding.video.tracked_video import TrackedVideo

    reader, texts = VideoReader(Path(video)), split_prompts([text] if isinstance(text, str) else text)
    grounder = load(model, device, kind="grounder") if isinstance(model, str | Path) else model
    return TrackedVideo(grounder, reader, texts, top, threshold, resolution, tiles)


def train(
    recipe: PathLike,
    data: PathLike | Sequence[PathLike] = (),
    *,
    out: PathLike,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    images: PathLike | None = None,
    resume: bool = False,
    dry_run: bool = False,
    device: DeviceLike = None,
) -> Path:
    """Run a training recipe and return the run directory. Finished stages are skipped.

    Args:
        recipe: A name from `deixis recipes`, or a YAML file.
        data: One or more annotation files, caption files or image directories.
        out: The run directory.
        overrides: Recipe keys to change, as a nested mapping or as "key.subkey=value" strings.
        images: The image directory, if it is not next to the annotations.
        resume: Continue from the last checkpoint in `out`.
        dry_run: Validate the inputs and print the plan, without training.
        device: "cpu", "cuda", "cuda:N" or "mps". By default, a GPU if one is usable, otherwise the CPU.
    """
    from deixis.recipes import load_recipe

    resolved = load_recipe(recipe, overrides)
    from deixis.pipeline import run_recipe

    paths = [Path(path) for path in ([data] if isinstance(data, str | Path) else data)]
    run_recipe(resolved, paths, Path(out), _to_optional_path(images), resume=resume, dry_run=dry_run, device=device)
    return Path(out)


def curate(
    source: PathLike,
    size: int | None = None,
    *,
    out: PathLike,
    recipe: PathLike = "curation/default",
    overrides: Mapping[str, Any] | Sequence[str] = (),
    images: PathLike | None = None,
    dry_run: bool = False,
    device: DeviceLike = None,
    **keys: Any,
) -> Path:
    """Select a balanced subset of a pool, and return the path of the file that lists it.

    Args:
        source: Images, or their embeddings as an .npy or .npz file.
        size: The number of items to select.
        out: The output directory.
        recipe: A curation recipe's name, or a YAML file.
        overrides: Recipe keys to change, as for `train`.
        images: The images that the annotations or the embedding rows refer to.
        dry_run: Validate the inputs and print the plan, without curating.
        device: As for `load`.
        **keys: Top-level recipe keys, such as `seed`, `model`, `near_duplicates` and `eval_data`.
    """
    from deixis.recipes import load_recipe
    from deixis_core.errors import UserError
    from deixis_distill.curation.config import CurationRecipe

    explicit_keys = {key: value for key, value in {"size": size, **keys}.items() if value is not None}
    resolved = load_recipe(recipe, overrides, explicit_keys)
    if not isinstance(resolved, CurationRecipe):
        raise UserError(f"{recipe} is not a curation recipe. See `deixis recipes`.")
    if resolved.size is None:
        raise UserError("Set the number of images to select with --size.")
    from deixis.commands.curation import open_pool
    from deixis_core.device import use_device
    from deixis_distill.curation import selection

    pool = open_pool(Path(source), resolved, _to_optional_path(images))
    with use_device(device):
        (selection.print_plan if dry_run else selection.curate)(pool, resolved, Path(out))
    return Path(out, selection.SELECTED)


def evaluate(
    model: PathLike,
    data: PathLike | Sequence[PathLike],
    *,
    splits: Sequence[str] = (),
    images: PathLike | None = None,
    device: DeviceLike = None,
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """Evaluate a model and return its metrics by split, or for several datasets by "dataset/split".

    Args:
        model: As for `load`.
        data: An annotation file or a dataset directory. A grounder also takes a list of them.
        splits: The splits to evaluate. By default, every split except train.
        images: The image directory, if it is not next to the annotations.
        device: As for `load`.
        **options: For a grounder: `threshold`, `resolution`, `tiles`, `include_trained`, `save_masks`, `labels` (as
            for `score`) and `out` (a directory for the predictions and the report). For a student: `max_pixels`,
            `teachers` (local directories by teacher name), `dinotxt` and `with_teachers`.
    """
    from deixis_core.errors import UserError
    from deixis_core.serialization.model_directory import ModelDirectory

    paths = [Path(path) for path in ([data] if isinstance(data, str | Path) else data)]
    options |= {key: _to_optional_path(options[key]) for key in options.keys() & {"out", "dinotxt"}}
    options |= {} if device is None else {"device": device}
    if ModelDirectory.open(model).kind != "grounder":
        from deixis.commands.student import evaluate_student

        if len(paths) != 1:
            raise UserError(f"{model} is a student, which is evaluated on one dataset at a time. Give one --data.")
        return evaluate_student(model, paths[0], splits, _to_optional_path(images), **options)
    from deixis.evaluation import evaluate_model

    options["output_directory"] = options.pop("out", None)
    return evaluate_model(model, paths, splits, _to_optional_path(images), **options).results


def score(
    predictions: PathLike,
    data: PathLike,
    *,
    splits: Sequence[str] = (),
    images: PathLike | None = None,
    labels: Mapping[str, Any] | None = None,
) -> dict[str, dict[str, Any]]:
    """Score any model's predictions and return the metrics by split.

    Args:
        predictions: A JSON Lines file in the format of `deixis predict --json`.
        data, splits, images: As for `evaluate`.
        labels: The recipe's `labels` keys, such as `{"orientation": "upright"}`.
    """
    from deixis.evaluation import score_predictions

    return score_predictions(Path(predictions), Path(data), splits, _to_optional_path(images), labels).results


def _to_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
