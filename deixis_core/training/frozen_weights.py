"""Checksums of the frozen weights, which checkpoints omit because the recipe rebuilds them."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from deixis_core.errors import UserError
from deixis_core.serialization.weights import load_weights_strictly


@dataclass(frozen=True)
class FrozenWeightChecksums:
    checksums: Mapping[str, int]

    @classmethod
    def from_frozen_weights(cls, task: nn.Module) -> "FrozenWeightChecksums":
        """Record a newly built task's frozen parameters. Buffers change without gradients, and are always stored."""
        parameters = task.named_parameters(remove_duplicate=False)
        return cls({name: _compute_checksum(x) for name, x in parameters if not x.requires_grad})

    def keep_unchanged(self, task: nn.Module) -> "FrozenWeightChecksums":
        """Drop the weights that differ in `task`, such as frozen ones that calibration has fitted."""
        current = {name: _compute_checksum(x) for name, x in task.state_dict().items() if name in self.checksums}
        return FrozenWeightChecksums({name: crc for name, crc in current.items() if crc == self.checksums[name]})

    def verify_weights(self, task: nn.Module, source: object) -> None:
        """Raise UserError if `task` does not have the frozen weights that the checkpoint `source` was trained with."""
        if changed := sorted(self.checksums.keys() - self.keep_unchanged(task).checksums.keys()):
            raise UserError(
                f"{source} was trained with other frozen weights than the recipe now builds, such as {changed[0]}. "
                "Restore the pretrained models that the run started with, or choose another directory for --out."
            )

    def get_stored_weights(self, task: nn.Module) -> dict[str, Tensor]:
        """Return the `state_dict` of `task` without the frozen weights."""
        return {name: x for name, x in task.state_dict().items() if name not in self.checksums}

    def load_stored_weights(self, task: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
        """Load the result of `get_stored_weights`. `source` names it in error messages."""
        frozen = {name: x for name, x in task.state_dict().items() if name in self.checksums}
        load_weights_strictly(task, {**frozen, **weights}, source)


def _compute_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
