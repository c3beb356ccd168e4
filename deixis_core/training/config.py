"""The `train` section of a recipe."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from deixis_core.config import Config

_MAX_TOKENS_PER_STEP = 2**24


class TrainConfig(Config):
    steps: int = Field(default=1000, gt=0, le=10**8)
    """The number of optimizer steps. `max_epochs` and `max_minutes` can only lower it."""
    max_epochs: float | None = Field(default=None, gt=0, le=10**6)
    """Lowers `steps` for a small dataset, to about this many epochs."""
    min_steps: PositiveInt = 100
    """The smallest number of steps to which `max_epochs` lowers `steps`."""
    max_minutes: float | None = Field(default=None, gt=0, le=10**6)
    """Shortens the learning rate schedule so that it ends after this much wall time, summed over resumed runs."""
    tokens: int = Field(default=4176, gt=0, le=2**20)
    """The number of image tokens in one pack on one process. A larger image is a pack of its own."""
    accumulation: int = Field(default=1, gt=0, le=4096)
    """The number of packs whose gradients are accumulated for one step."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """With `muon`, Muon trains the hidden weight matrices and AdamW trains all other parameters."""
    lr: float = Field(default=1e-3, gt=0, le=1)
    """The peak learning rate of newly initialized parameters."""
    pretrained_lr_scale: float = Field(default=0.1, ge=0, le=100)
    """Multiplies `lr` for pretrained parameters; 0 freezes them."""
    layer_decay: float = Field(default=1.0, gt=0, le=1)
    """Multiplies the learning rate once more for each layer below the top of a grounder's vision encoder."""
    warmup: float = Field(default=0.05, ge=0, lt=1)
    """The fraction of the schedule in which the learning rate rises linearly. It then decays linearly."""
    final_lr_scale: float = Field(default=0.02, ge=0, le=1)
    """The learning rate of the last step, as a fraction of the peak."""
    weight_decay: float = Field(default=0.02, ge=0, le=10)
    """The decoupled weight decay, which applies only to hidden weight matrices."""
    beta2: float = Field(default=0.98, gt=0, lt=1)
    """The decay of AdamW's second-moment estimate."""
    clip_norm: PositiveFloat = 1.0
    """The maximum global gradient norm."""
    balance_rate: float = Field(default=1e-3, ge=0, le=1)
    """The change per step of each expert's routing bias, which balances the experts' loads."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The autocast dtype. `auto` is bf16 where it is native, fp16 with loss scaling on a T4 or V100, and else fp32."""
    average: float = Field(default=0, ge=0, lt=1)
    """The decay of an exponential moving average (EMA) of the weights, which is validated and exported; 0 is off."""
    keep_best: bool = False
    """Exports the weights with the best validation score instead of the last, and validates at least four times."""
    shard: bool = False
    """Shards weights, gradients and optimizer state over the processes (FSDP2) instead of replicating them (DDP)."""
    recompute: bool = False
    """Enables gradient checkpointing, which stores only each block's input and costs about a third more compute."""
    compile: bool = False
    """Runs the transformer blocks, including those of teachers, through torch.compile."""
    cuda_graphs: bool = True
    """Replays a grounder's forward and backward pass as a CUDA graph on a GPU, unless the model is sharded."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """The experiment trackers that receive the metrics in addition to metrics.jsonl."""
    seed: int = Field(default=0, ge=0, lt=2**64)
    """Seeds the initial weights, the data order, augmentation and dropout."""
    workers: int | None = Field(default=None, ge=0, le=256)
    """The number of data loader processes per rank. The default is 0 on a CPU and up to 15 for a GPU."""
    cache_gb: float = Field(default=4.0, ge=0, le=10**5)
    """The memory, in GiB, for caching the outputs of frozen networks across epochs."""
    disk_cache_gb: float = Field(default=0.0, ge=0, le=10**6)
    """The temporary disk space, in GiB, for a grounder's cached features that exceed `cache_gb`."""
    log_every: PositiveInt = 20
    """The number of steps between lines of metrics.jsonl."""
    validate_every: PositiveInt = 1000
    """The number of steps between validations. The last step is always validated."""
    save_every: PositiveInt = 500
    """The largest number of steps between checkpoints."""
    save_minutes: PositiveFloat = 1.0
    """Also saves a checkpoint after this much time, or after 30 times the last save's duration if that is longer."""

    @model_validator(mode="after")
    def _check_step_size(self) -> Self:
        """All of a step's packs are decoded before the first one is trained on, so they must fit in memory."""
        if self.tokens * self.accumulation > _MAX_TOKENS_PER_STEP:
            raise ValueError(f"tokens times accumulation may be at most {_MAX_TOKENS_PER_STEP:,}")
        return self
