"""Training checkpoints in safetensors and JSON. They hold unsharded tensors, so any number of ranks can load them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from deixis_core.data.loader import StreamState
from deixis_core.serialization.files import read_json, remove_path, write_atomically
from deixis_core.serialization.migrations import FORMAT_VERSION, locate_checkpoint_file, migrate_progress
from deixis_core.serialization.weights import read_checkpoint_tensors, save_weights
from deixis_core.training import distributed
from deixis_core.training.sharding import gather_full_tensor

_TENSOR_FILES = {"weights": "weights.safetensors", "optimizer_state": "optimizer.safetensors"}


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    step: int
    steps: int
    """The length of the schedule. Recomputed from `max_epochs`, it would change with the number of ranks."""
    position: float
    """The position in the schedule, which exceeds `step` if `max_minutes` has shortened the run."""
    elapsed_seconds: float
    stream_states: list[StreamState]
    weights: Mapping[str, Tensor]
    optimizer_state: Mapping[str, Tensor]
    frozen_checksums: Mapping[str, int]
    """The checksums of the weights that are omitted because the recipe rebuilds them."""
    initial_scores: Mapping[str, float]
    is_validation_pending: bool
    """Whether this step's validation was deferred in order to save before the process is killed."""

    @classmethod
    def load(cls, directory: Path) -> "Checkpoint":
        """Read a checkpoint of any format, with tensor names migrated to the current one."""
        fields = migrate_progress(read_json(directory / "progress.json"))
        for field, name in _TENSOR_FILES.items():
            fields[field] = read_checkpoint_tensors(locate_checkpoint_file(directory, name))
        return cls(**fields)

    def save(self, parent_directory: Path) -> None:
        """Every rank calls it, and rank 0 writes. Older checkpoints are removed only after the new one is complete."""
        if distributed.get_rank() != 0:
            for tensor in (tensor for field in _TENSOR_FILES for tensor in getattr(self, field).values()):
                gather_full_tensor(tensor)
            return
        # All collectives finish before the first write, so that a full disk does not leave other ranks waiting.
        files = {
            name: {key: gather_full_tensor(tensor).cpu() for key, tensor in getattr(self, field).items()}
            for field, name in _TENSOR_FILES.items()
        }
        for incomplete in parent_directory.glob(".step-*"):
            remove_path(incomplete)
        path = parent_directory / f"step-{self.step:09d}"
        if path.exists():
            # The schedule has restarted. As step 0, the old checkpoint stays loadable until the new one is complete.
            path.rename(parent_directory / f"step-{0:09d}")
        previous = list(parent_directory.glob("step-*"))
        with write_atomically(path) as directory:
            directory.mkdir()
            for name, tensors in files.items():
                save_weights(tensors, directory / name)
            progress = {key: value for key, value in vars(self).items() if key not in _TENSOR_FILES}
            (directory / "progress.json").write_text(json.dumps({"format_version": FORMAT_VERSION, **progress}))
        for directory in previous:
            remove_path(directory)
