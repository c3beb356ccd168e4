"""Loads a model directory as the class of its kind."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from deixis_core.errors import UserError
from deixis_core.garbage_collection import pause_garbage_collection
from deixis_core.serialization.model_directory import ModelDirectory

if TYPE_CHECKING:
    import torch


# Importing torch allocates millions of long-lived objects, and scanning them takes a tenth of a short command.
@pause_garbage_collection(freeze_survivors=False)
def load_model(source: str | Path, kind: str | None = None, device: "str | torch.device | None" = None) -> Any:
    """Load a model as `deixis.load` describes. Only its own class is imported, so an export does not import torch."""
    directory = ModelDirectory.open(source, kind)
    if directory.kind == "grounder" and directory.is_export:
        from deixis_grounding.export.onnx_predictor import ExportedGrounder

        return ExportedGrounder(directory, str(device or "cpu"))
    if directory.kind == "grounder":
        from deixis_grounding.inference.grounder import Grounder

        return Grounder.from_pretrained(directory.path, device)
    if directory.kind == "student":
        from deixis_distill.student import Student

        return Student.from_pretrained(directory.path, device)
    if directory.kind == "clip":
        from deixis_distill.clip.model import Clip

        return Clip.from_pretrained(directory.path, device)
    raise UserError(f"{directory.path} holds a {directory.kind}, which this release does not know. Upgrade Deixis.")
