"""Exports a grounder to ONNX, or a CLIP student to open_clip's format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from deixis.models import load_model
from deixis_core.errors import UserError
from deixis_core.extras import require_extra
from deixis_core.reporting.console import log_info
from deixis_core.serialization.files import lock_output
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.training.run_directory import list_visible_entries


def export_model(
    model: str | Path,
    out: Path,
    resolution: int | None = None,
    precision: str | None = None,
    classes: Sequence[str] | None = None,
) -> None:
    """Export `model` to the new directory `out`. The other arguments apply only to a grounder."""
    with claim_output_directory(out):
        directory = ModelDirectory.open(model)
        if directory.kind == "grounder":
            _export_grounder(directory, out, resolution, classes, int8=precision != "float32")
        elif directory.kind != "clip":
            raise UserError(f"{model} holds a {directory.kind}. Only a grounder or a CLIP student can be exported.")
        elif resolution or precision or classes:
            raise UserError(f"{model} is a CLIP student. Leave out --resolution, --precision and --classes.")
        else:
            from deixis_distill.clip.export import export_open_clip

            export_open_clip(load_model(model, "clip", "cpu"), out)
            log_info(f"open_clip loads it as 'local-dir:{out}'.")


def _export_grounder(
    directory: ModelDirectory, out: Path, resolution: int | None, classes: Sequence[str] | None, *, int8: bool
) -> None:
    with require_extra("export", "Exporting to ONNX"):
        from deixis_grounding.export.onnx_export import export_grounder
    from deixis_grounding.modeling.grounder import GroundingModel

    model = GroundingModel.from_pretrained(directory.path, "cpu")
    errors = export_grounder(model, out, resolution, classes, int8=int8)
    log_info(
        f"On a synthetic image, the export's features differ from the model's by {errors.features:.1%} "
        f"and its scores by at most {errors.scores:.3f}.\n"
        f"The export is in {out}. `predict`, `label` and `eval` accept it, and its example.py runs without Deixis."
    )


@contextmanager
def claim_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other jobs, and require it to be empty."""
    with lock_output(directory):
        if list_visible_entries(directory):
            raise UserError(f"{directory} is not empty. Choose a new directory for --out.")
        yield
