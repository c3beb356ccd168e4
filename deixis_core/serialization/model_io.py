"""`from_pretrained`, `save_pretrained` and `push_to_hub` for Deixis models."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn

from deixis_core.data.training_record import TRAINING_RECORD_FILE
from deixis_core.device import get_default_device
from deixis_core.nn.block import compile_blocks
from deixis_core.serialization.model_directory import ModelDirectory, check_output_is_empty, save_model
from deixis_core.serialization.weights import SkipWeightInit, load_weights_strictly

# An earlier upload's files must not be mixed with the new ones: a leftover manifest would take precedence.
_REPLACED_HUB_FILES = [
    "thin.json",
    "checksums.json",
    "model.safetensors",
    "trained-*.safetensors",
    "tokenizer.*",
    TRAINING_RECORD_FILE,
]


class SerializableModel(nn.Module, ABC):
    """A module that is stored as a model directory. `config` is a `Config` with a `card`."""

    KIND: ClassVar[str]
    config: Any
    training_image_record: bytes | None = None
    """The serialized record of the images that this model and its ancestors were trained on."""

    @classmethod
    @abstractmethod
    def _build_modules(cls, directory: ModelDirectory, /) -> Self:
        """Build the model that `directory` describes, with uninitialized weights."""

    def _get_model_files(self) -> dict[str, bytes]:
        """Return the files that `_build_modules` needs besides config.json, such as a tokenizer."""
        return {}

    @classmethod
    def from_pretrained(cls, source: str | Path, device: str | torch.device | None = None) -> Self:
        """Load a model directory, a run, a bundled model or a hub id, in evaluation mode."""
        directory = ModelDirectory.open(source, cls.KIND)
        weights = directory.load_weights()
        with torch.random.fork_rng(devices=[]), SkipWeightInit():
            model = cls._build_modules(directory)
        load_weights_strictly(model, weights, directory.path, assign=True)
        if (record_path := directory.path / TRAINING_RECORD_FILE).is_file():
            model.training_image_record = record_path.read_bytes()
        return model.eval().to(device or get_default_device())

    def compile(self) -> Self:  # type: ignore[override]
        """Compile the transformer blocks. This speeds up long jobs on a GPU, and adds seconds to the first call."""
        compile_blocks(self)
        return self

    def save_pretrained(
        self,
        folder: str | Path,
        *,
        compact: bool = False,
        max_error: float | None = None,
        max_bytes: int | None = None,
        base_models: Sequence[str] | None = None,
    ) -> None:
        """Write the model to a new or empty directory.

        Args:
            folder: The output directory.
            compact: Write a delta checkpoint, which omits what the pretrained base models provide. The remaining
                arguments apply only to this form.
            max_error: The bound on each tensor's rounding error, relative to its norm; 0 is lossless. By default,
                up to 100 MB of newly trained tensors are stored losslessly, and more are rounded by 0.2%.
            max_bytes: Raise `max_error` as needed to stay within this size.
            base_models: Hub ids of the base models. By default they are taken from the model card.
        """
        check_output_is_empty(directory := Path(folder))
        weights, files = self.state_dict(), self.get_extra_files()
        if not compact:
            return save_model(directory, self.KIND, self.config, weights, files)
        from deixis_core.serialization.delta_encoder import encode_delta_checkpoint, find_base_models

        if base_models is None:
            base_models = find_base_models(self.config.card.sources, weights)
        if max_bytes is not None:
            max_bytes -= len(self.config.model_dump_json(indent=2))
        files = encode_delta_checkpoint(weights, files, base_models, max_error, max_bytes)
        save_model(directory, self.KIND, self.config, None, files)

    def get_extra_files(self) -> dict[str, bytes]:
        """Return the contents of the model directory's files other than the config and the weights."""
        card = self.config.card.to_markdown(self.KIND, getattr(self.config, "threshold", None))
        record = {} if self.training_image_record is None else {TRAINING_RECORD_FILE: self.training_image_record}
        return self._get_model_files() | record | {"README.md": card.encode()}

    def push_to_hub(self, repo_id: str, *, private: bool = True, compact: bool = True, **options: Any) -> None:
        """Upload the model, replacing any model in the repository. `options` are those of `save_pretrained`."""
        from huggingface_hub import HfApi

        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory, compact=compact, **options)
            repository = HfApi().create_repo(repo_id, private=private, exist_ok=True)
            HfApi().upload_folder(
                repo_id=repository.repo_id, folder_path=directory, delete_patterns=_REPLACED_HUB_FILES
            )
