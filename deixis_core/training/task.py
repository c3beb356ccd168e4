"""The interface between the training loop and the model, data and losses that it trains."""

import copy
import gc
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from PIL import Image
from torch import Tensor, nn

from deixis_core.data.loader import Sample, SampleSource
from deixis_core.device import get_default_device, get_fast_dtype
from deixis_core.errors import UserError
from deixis_core.serialization.model_io import SerializableModel
from deixis_core.training import distributed
from deixis_core.training.config import TrainConfig

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class DeviceContext:
    """The device of a training stage, and the dtype that its forward pass autocasts to."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def from_config(cls, config: TrainConfig) -> "DeviceContext":
        """Join the process group, select the device and seed torch. Accelerate's own precision is never applied."""
        for tracker in config.trackers:
            if importlib.util.find_spec(tracker) is None:
                raise UserError(f"train.trackers names {tracker}, which is not installed. Run `pip install {tracker}`.")
        distributed.init_distributed()
        device = get_default_device()
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            # The previous stage's tensors may be in reference cycles.
            gc.collect()
        torch.manual_seed(config.seed)
        return cls(device, _DTYPES.get(config.precision) or get_fast_dtype(device))

    @property
    def description(self) -> str:
        world_size, threads = distributed.get_world_size(), torch.get_num_threads()
        name = f"CPU ({threads} thread{'s' * (threads > 1)})" if self.device.type == "cpu" else self.device.type.upper()
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        count = f"{world_size} x " if world_size > 1 else ""
        return f"{count}{name} in {str(self.dtype).removeprefix('torch.')}"


class Task[SampleT: Sample](nn.Module, ABC):
    """A model with its data, losses and validation.

    A checkpoint stores its `state_dict`, except for frozen parameters that `calibrate` leaves unchanged. Networks
    that are not part of the model, such as teachers, must therefore not be submodules.
    """

    title: str
    samples: SampleSource[SampleT]
    device_context: DeviceContext
    SHARED_ATTRIBUTES: ClassVar[tuple[str, ...]]
    """Attributes that hold data, caches or frozen networks, which `make_eval_model` does not copy."""
    has_static_shapes = False
    """Whether `compute_losses` can be a CUDA graph: it meets `CudaGraphRunner`'s requirements, runs no collective,
    and the set of trainable parameters never changes."""
    has_unused_parameters = False
    """Whether a trainable parameter can receive no gradient in a step."""
    starts_from_trained_model = False
    """Whether the initial weights are a usable model, which `train.keep_best` validates and never falls below."""
    initial_scores: Mapping[str, float] = {}
    """The validation scores at step 0 of such a model. The trainer sets them, also in a resumed run."""
    validation_image_count = 0
    """The number of images that `validate` scores, for the model card."""
    selection_metric = "merit"
    """The validation score that `train.keep_best` maximizes. Without it, the score `loss` is minimized."""
    metric_tolerance: float = 2.0
    """Values of the selection metric that are this close are a tie, which the later weights win."""
    patience: int | None = None
    """The number of validations without improvement after which training stops and restores the best weights."""

    def forward(self, samples: list[SampleT], loss_scales: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Return `loss` and its terms for one pack. By default, the pack is the whole step."""
        if loss_scales is None:
            loss_scales = distributed.compute_loss_scales(self.count_loss_units(samples), self.device_context.device)
        return self.compute_losses(self.prepare_inputs(samples), loss_scales)

    def make_eval_model(self) -> Self:
        """Return a copy that has its own trainable parameters and buffers, and shares the frozen parameters."""
        shared = [getattr(self, name) for name in ("samples", "device_context", *self.SHARED_ATTRIBUTES)]
        shared += [parameter for parameter in self.parameters() if not parameter.requires_grad]
        return copy.deepcopy(self, {id(each): each for each in shared})

    @abstractmethod
    def count_loss_units(self, samples: list[SampleT]) -> dict[str, int]:
        """Count each unit that a loss is averaged over, such as images or masks, with the same keys on all ranks."""

    def prepare_inputs(self, samples: list[SampleT]) -> Any:
        """Return the inputs of `compute_losses`. It runs eagerly, under autocast.

        With `has_static_shapes`, the result must be device tensors in named tuples, lists or dicts.
        """
        return samples

    @abstractmethod
    def compute_losses(self, inputs: Any, loss_scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the scalar `loss` and its terms, each a sum over the pack's units times `loss_scales[unit]`.

        The scales are 0-dim device tensors. Summed over a step's packs and averaged over ranks, each term is the
        mean over the global batch.
        """

    @abstractmethod
    def get_frozen_helpers(self) -> list[nn.Module]:
        """Return the networks that a step runs and that are not submodules."""

    @abstractmethod
    def get_pretrained_parameters(self) -> set[nn.Parameter]:
        """Return the parameters whose learning rate is multiplied by `train.pretrained_lr_scale`."""

    def get_parameter_depths(self) -> dict[nn.Parameter, int]:
        """Return the number of layers above a parameter, for a learning rate factor of `train.layer_decay ** depth`."""
        return {}

    @abstractmethod
    def validate(self) -> dict[str, float | None]:
        """Return scores on the validation data. Every rank calls it."""

    @abstractmethod
    def finalize_model(self) -> SerializableModel:
        """Return the model to export. No training follows."""

    def calibrate(self) -> None:
        """Fit any statistics before the first step. A resumed run loads them from the checkpoint instead."""

    def prepare_step(self, progress: float) -> None:
        """Given the completed fraction of the schedule, freeze or unfreeze parameters that started as trainable."""

    def estimate_cache_seconds(self) -> tuple[float, float]:
        """Return the time that steps have spent on filling caches, and the time that they will still spend on it."""
        return 0, 0

    def get_clip_groups(self) -> list[tuple[nn.Module, float]]:
        """Return modules with their own maximum gradient norm, which applies before `train.clip_norm`."""
        return []

    def render_summary(self) -> list[str]:
        """Return HTML fragments that open the run report. Rank 0 calls it after each `validate`."""
        return []

    def render_samples(self) -> list[tuple[str, Image.Image]]:
        """Return captioned sample predictions for the run report. Rank 0 calls it after each `validate`."""
        return []
