"""`deixis compact`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from deixis.commands.options import Model

_MAX_ERROR_HELP = (
    "Bound on each tensor's rounding error, relative to its norm; 0 is lossless. "
    "Default: lossless for up to 100 MB of newly trained weights, otherwise 0.002."
)
_BASE_MODEL_HELP = "Hub id of a pretrained model whose weights are left out. Repeatable. Default: from the model card."
_CALIBRATION_HELP = "A file of typical queries, one per line, to fit a grounder's faster CPU text encoder on."


def run_compact(
    model: Model,
    out: Annotated[Path, Option(help="The directory to write.")],
    max_error: Annotated[float | None, Option(help=_MAX_ERROR_HELP)] = None,
    max_mb: Annotated[float | None, Option(min=0, help="Raise --max-error as needed to fit this size.")] = None,
    base_model: Annotated[list[str] | None, Option(help=_BASE_MODEL_HELP)] = None,
    calibration_texts: Annotated[Path | None, Option(help=_CALIBRATION_HELP)] = None,
) -> None:
    """Write a model as a delta checkpoint, without the weights that its pretrained base models provide."""
    from deixis.models import load_model
    from deixis_core.reporting.console import log_info
    from deixis_core.serialization.files import list_files, lock_output, read_numbered_lines
    from deixis_core.serialization.model_directory import ModelDirectory, check_output_is_empty
    from deixis_vlm.config import validate_text

    with lock_output(out):
        check_output_is_empty(out)
        directory = ModelDirectory.open(model, "grounder" if calibration_texts else None)
        directory.check_has_weights()
        max_bytes = None if max_mb is None else int(max_mb * 1e6)
        loaded = load_model(directory.path, device="cpu")
        if calibration_texts:
            lines = read_numbered_lines(calibration_texts)
            loaded.model.approximate_text_encoder(
                [validate_text(line, f"{calibration_texts}, line {number}") for number, line in lines]
            )
        loaded.save_pretrained(
            out, compact=True, max_error=max_error, max_bytes=max_bytes, base_models=base_model or None
        )
    old_mb, new_mb = (sum(file.stat().st_size for file in list_files(path)) / 1e6 for path in (directory.path, out))
    log_info(f"Wrote {out}: {new_mb:,.1f} MB, from {old_mb:,.1f} MB.")
