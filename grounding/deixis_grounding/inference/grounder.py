"""The predictor that runs on torch."""

from pathlib import Path
from typing import Any, Self

import torch

from deixis_core.device import get_inference_dtype, resolve_device
from deixis_grounding.config import GrounderConfig
from deixis_grounding.inference.cuda_backend import CudaGraphBackend
from deixis_grounding.inference.predictor import Predictor
from deixis_grounding.inference.torch_backend import BackboneFunction, TorchBackend
from deixis_grounding.modeling.grounder import GroundingModel
from deixis_vlm.text_table import TextTable


class Grounder(Predictor):
    """Predicts with a `GroundingModel`, on its device and with its current weights.

    Args:
        model: The model, which may be in training.
        dtype: The compute dtype. By default, half precision on a GPU and float32 on a CPU.
        text_table: A cache of text features to use instead of a new one.
        encode_backbone: Replaces `model.encode_backbone`, for instance with a cached version.
    """

    def __init__(
        self,
        model: GroundingModel,
        *,
        dtype: torch.dtype | None = None,
        text_table: TextTable | None = None,
        encode_backbone: BackboneFunction | None = None,
    ) -> None:
        dtype = dtype or get_inference_dtype(model.device)
        self._model, self._eager_backend = model, TorchBackend(model, dtype, text_table, encode_backbone)
        self._eager_backend.is_frozen = False
        super().__init__(self._eager_backend)

    @classmethod
    def from_pretrained(cls, source: str | Path, device: str | torch.device | None = None) -> Self:
        """Load a bundled model, a model directory, a run directory or a Hub id."""
        return cls(GroundingModel.from_pretrained(source, resolve_device(device))).freeze()

    def freeze(self) -> Self:
        """Promise that the weights stay constant until `model` is next read, as they do in a loaded grounder.

        Masks then stay uncomputed until they are read. On a GPU, a square resolution runs as CUDA graphs.
        """
        self._eager_backend.is_frozen = True
        if self.device.type == "cuda" and self.config.resolution.square:
            self._backend = CudaGraphBackend(self._model.eval(), self._eager_backend.dtype)
        return self

    @property
    def model(self) -> GroundingModel:
        """The `nn.Module`. The caller may train it, so reading this undoes `freeze`."""
        self._backend, self._eager_backend.is_frozen = self._eager_backend, False
        self._finish_call()
        return self._model

    @property
    def config(self) -> GrounderConfig:
        return self._model.config

    @property
    def training_image_record(self) -> bytes | None:
        return self._model.training_image_record

    @property
    def device(self) -> torch.device:
        return self._model.device

    def compile(self) -> Self:
        """Run the transformer blocks through `torch.compile`, which speeds up long jobs on a GPU."""
        self._model.compile()
        return self.freeze() if self._backend.is_frozen else self

    def save_pretrained(self, folder: str | Path, **options: Any) -> None:
        """Write the model directory `folder`, with a generated model card."""
        self._model.save_pretrained(folder, **options)

    def push_to_hub(self, repo_id: str, **options: Any) -> None:
        """Upload the model to the Hugging Face Hub. A new repository is private unless `private=False`."""
        self._model.push_to_hub(repo_id, **options)
