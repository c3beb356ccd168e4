"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from deixis_core.data.loader import PackStream, reshard_stream_state
from deixis_core.device import get_default_worker_count, make_autocast
from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info, show_progress
from deixis_core.serialization.migrations import read_run_metadata
from deixis_core.serialization.model_card import ModelCard
from deixis_core.training import distributed
from deixis_core.training.best_checkpoint import BestCheckpointTracker
from deixis_core.training.checkpoint import Checkpoint
from deixis_core.training.config import TrainConfig
from deixis_core.training.engine import TrainingEngine, freeze_pretrained
from deixis_core.training.frozen_weights import FrozenWeightChecksums
from deixis_core.training.metrics_logger import MetricsLogger
from deixis_core.training.run_directory import RunDirectory
from deixis_core.training.schedule import Schedule
from deixis_core.training.signals import defer_stop_signals, raise_for_signal
from deixis_core.training.task import DeviceContext, Task

_MAX_FAILED_STEPS = 5
_MIN_VALIDATIONS = 4
# Limits the saves that `save_minutes` triggers to about 3% of the training time.
_MIN_INTERVAL_PER_SAVE_SECOND = 30


class Trainer:
    def __init__(
        self,
        task: Task[Any],
        config: TrainConfig,
        run: RunDirectory,
        device_context: DeviceContext,
        get_training_images: Callable[[], bytes] | None = None,
        *,
        resume: bool = False,
    ) -> None:
        """Load the run's last checkpoint, or calibrate `task` if it has none.

        `get_training_images` returns the model's record of its training images. `resume` says that the user
        expects a checkpoint.
        """
        self.task, self.config, self.run = task.to(device_context.device), config, run
        self.device_context, self._get_training_images = device_context, get_training_images
        self.schedule = Schedule(config, config.steps, start_time=time.monotonic())
        workers = get_default_worker_count(device_context.device) if config.workers is None else config.workers
        self.stream = _make_stream(task, config, workers, device_context.device)
        freeze_pretrained(task, config)
        checkpoint = None
        if directory := run.find_last_checkpoint():
            checkpoint = self._load_checkpoint(directory)
        else:
            if resume or run.has_started:
                log_info(f"{run.path} has no checkpoint to resume from, so training starts at step 0.")
            self._calibrate_task()
        self.engine = TrainingEngine(task, config, device_context)
        self.engine.load_optimizer_state(checkpoint.optimizer_state if checkpoint else {})
        self.logger = MetricsLogger(run, config, device_context, task.title)
        self.best = BestCheckpointTracker(run.path / "best.safetensors", self._frozen, resumed=self.schedule.step > 0)
        self._validate_every = config.validate_every
        if config.keep_best:
            self._validate_every = min(config.validate_every, math.ceil(self.schedule.steps / _MIN_VALIDATIONS))
        self._is_validation_pending = checkpoint is not None and checkpoint.is_validation_pending
        self._unchecked_failures: list[torch.Tensor] = []
        self._previous_step_event: Any = None
        self._failed_step_count, self._next_save_time = 0, time.monotonic() + 60 * config.save_minutes

    def train(self) -> None:
        """Train to the end of the schedule and export the model. On SIGTERM or SIGINT, save a checkpoint and raise."""
        with _handle_out_of_memory(), defer_stop_signals() as signals, closing(self.logger):
            with closing(iter(self.stream)) as packs:
                self._run_steps(packs, signals)
            self._export_model()
        distributed.barrier()

    def _calibrate_task(self) -> None:
        frozen = FrozenWeightChecksums.from_frozen_weights(self.task)
        self.schedule.steps = count_steps(self.task, self.config)
        context = self.device_context
        with _handle_out_of_memory(), torch.no_grad(), make_autocast(context.device, context.dtype):
            self.task.eval().calibrate()
        self._frozen = frozen.keep_unchanged(self.task)

    def _load_checkpoint(self, directory: Path) -> Checkpoint:
        checkpoint, schedule = self._restart_if_reshaped(Checkpoint.load(directory)), self.schedule
        schedule.steps, schedule.step, schedule.position = checkpoint.steps, checkpoint.step, checkpoint.position
        schedule.start_time -= checkpoint.elapsed_seconds
        self._frozen = FrozenWeightChecksums(checkpoint.frozen_checksums)
        self._frozen.verify_weights(self.task, directory)
        self._frozen.load_stored_weights(self.task, checkpoint.weights, directory)
        states = reshard_stream_state(checkpoint.stream_states, distributed.get_world_size(), self.task.samples.chunk)
        self.stream.state = states[distributed.get_rank()]
        self.task.initial_scores = checkpoint.initial_scores
        if checkpoint.step:
            log_info(f"Resuming {self.run.path} after step {checkpoint.step}.")
        return checkpoint

    def _restart_if_reshaped(self, checkpoint: Checkpoint) -> Checkpoint:
        """Replace an earlier release's checkpoint by one at step 0 if this release builds a tensor in another shape.

        A tokenizer that was trained on generated expressions is not stored, and is rebuilt with another vocabulary.
        """
        current, stored = self.task.state_dict(), checkpoint.weights
        reshaped = {name: x for name, x in current.items() if name in stored and x.shape != stored[name].shape}
        if not reshaped or not read_run_metadata(self.run.path).get("migrated"):
            return checkpoint
        log_info(
            f"{', '.join(reshaped)} changed shape between releases and is reinitialized. The other weights of step "
            f"{checkpoint.step} are kept, and the schedule restarts at step 0."
        )
        checkpoint = replace(checkpoint, weights={**stored, **reshaped}, optimizer_state={}, initial_scores={})
        return replace(checkpoint, step=0, position=0, elapsed_seconds=0, is_validation_pending=False)

    def _run_steps(self, packs: Iterator[list[Any]], signals: list[int]) -> None:
        config, schedule = self.config, self.schedule
        if schedule.step:
            self.logger.start_run(schedule, schedule.step)
        elif config.keep_best and self.task.starts_from_trained_model:
            self._validate_initial_model()
        if self._is_validation_pending and self._should_stop_after_validation():
            return
        # A time limit can end the run before the caches are full.
        setup = None if config.max_minutes else self.task.estimate_cache_seconds
        with show_progress(self.task.title, schedule.steps, int(schedule.position), estimate_setup=setup) as advance:
            while not schedule.is_finished:
                previous_position = schedule.position
                schedule.start_step()
                self._run_step(packs, step := schedule.step)
                if step == 1:
                    # Not earlier, so that a run that fails in its first step leaves its directory empty.
                    self.logger.start_run(schedule, last_kept_step=-1)
                    self.best.save_pending()
                is_save_overdue = time.monotonic() >= self._next_save_time
                stop_signal, is_save_due = distributed.all_reduce_max([max(signals, default=0), is_save_overdue])
                should_save = stop_signal or step % config.save_every == 0 or schedule.is_finished
                should_validate = self._is_validation_due(previous_position)
                if should_save or is_save_due or should_validate or step % config.log_every == 0:
                    self._check_failed_steps()
                if should_save or step % config.log_every == 0:
                    advance(0, self.logger.log_training(schedule, self.stream))
                if should_validate and not stop_signal and self._should_stop_after_validation():
                    return
                # Weights that just produced a non-finite gradient must not replace a good checkpoint.
                if (should_save or is_save_due) and not self._failed_step_count:
                    self._save_checkpoint(is_validation_pending=should_validate and bool(stop_signal))
                if stop_signal:
                    log_info(f"Stopped after step {step}. Continue with --resume.")
                    raise_for_signal(int(stop_signal))
                advance(int(schedule.position) - int(previous_position))

    def _run_step(self, stream: Iterator[list[Any]], step: int) -> None:
        start_time = time.perf_counter()
        packs = list(islice(stream, self.config.accumulation))
        wait_seconds = time.perf_counter() - start_time
        self.task.prepare_step((self.schedule.position - 1) / self.schedule.steps)
        metrics = self.engine.run_step(packs, step, self.schedule.lr_scale)
        self.logger.record_step(metrics, sum(sample.tokens for pack in packs for sample in pack), wait_seconds)
        # A float16 overflow is no failure while the loss scale can still be lowered.
        self._unchecked_failures.append(~metrics["gradient_norm"].isfinite() & (metrics.get("loss_scale", 1) <= 1))
        if self.device_context.device.type == "cuda":
            # The host stays at most one step ahead. The GPU never idles, and step times on the host are the GPU's.
            if self._previous_step_event is not None:
                self._previous_step_event.synchronize()
            self._previous_step_event = torch.cuda.current_stream(self.device_context.device).record_event()

    def _check_failed_steps(self) -> None:
        """Count consecutive non-finite steps. It synchronizes the device, so it does not run in every step."""
        failures, self._unchecked_failures = torch.stack(self._unchecked_failures).tolist(), []
        for step, has_failed in enumerate(failures, self.schedule.step - len(failures) + 1):
            self._failed_step_count = self._failed_step_count + 1 if has_failed else 0
            if has_failed:
                log_info(f"Step {step} was skipped: its gradient is not finite.")
            if self._failed_step_count >= min(_MAX_FAILED_STEPS, self.schedule.steps):
                raise UserError(
                    f"The gradient was not finite for {self._failed_step_count} steps in a row. The last checkpoint "
                    "is unchanged. Train again with a lower train.lr, or with train.precision=fp32."
                )

    def _save_checkpoint(self, *, is_validation_pending: bool) -> None:
        start_time, schedule = time.monotonic(), self.schedule
        Checkpoint(
            step=schedule.step,
            steps=schedule.steps,
            position=schedule.position,
            elapsed_seconds=schedule.elapsed_seconds,
            stream_states=distributed.gather_objects(self.stream.state),
            weights=self._frozen.get_stored_weights(self.task),
            optimizer_state=self.engine.get_optimizer_state(),
            frozen_checksums=self._frozen.checksums,
            initial_scores=self.task.initial_scores,
            is_validation_pending=is_validation_pending,
        ).save(self.run.checkpoints)
        # The launcher kills all ranks as soon as one exits, and rank 0 may still be writing.
        distributed.barrier()
        min_interval = _MIN_INTERVAL_PER_SAVE_SECOND * (time.monotonic() - start_time)
        self._next_save_time = time.monotonic() + max(60 * self.config.save_minutes, min_interval)

    def _is_validation_due(self, previous_position: float) -> bool:
        schedule = self.schedule
        is_due = schedule.step % self._validate_every == 0
        if self.config.keep_best and schedule.position != schedule.step:
            # The time limit has shortened the run, so its quarters are not known in steps.
            quarter = math.ceil(schedule.steps / _MIN_VALIDATIONS)
            is_due = schedule.step % self.config.validate_every == 0
            is_due |= schedule.position // quarter > previous_position // quarter
        return is_due and not schedule.is_finished

    def _validate_initial_model(self) -> None:
        with self.engine.use_eval_weights() as task:
            task.initial_scores = self.task.initial_scores = self._validate_weights(task)

    def _should_stop_after_validation(self) -> bool:
        with self.engine.use_eval_weights() as task:
            self._validate_weights(task)
        patience = self.task.patience
        return bool(patience and self.best.is_stale(self.schedule.step - patience * self._validate_every))

    def _validate_weights(self, task: Task[Any]) -> dict[str, float]:
        start_time = time.monotonic()
        if scores := _compute_scores(task):
            if self.config.keep_best or task.patience:
                self.best.update(task, self.schedule.step, scores)
            self.logger.log_validation(task, self.schedule.step, scores)
        self.schedule.reserved_seconds = time.monotonic() - start_time
        return scores

    def _export_model(self) -> None:
        step = self.schedule.step
        with self.engine.use_eval_weights() as task:
            scores = self._validate_weights(task) if self.schedule.is_finished else {}
            if self.best.restore_weights(task, step):
                source = f"the weights of step {self.best.step}" if self.best.step else "the initial weights"
                log_info(f"Exporting {source}, which had the best validation score.")
                # Validation also fits settings, such as a score threshold, which must match the exported weights.
                scores = _compute_scores(task)
                self.logger.log_validation(task, step, scores, kept_step=self.best.step)
            if distributed.get_rank() == 0:
                model = task.finalize_model()
                card = ModelCard(
                    data=self.run.data_names,
                    scores=scores,
                    initial_scores=dict(task.initial_scores),
                    validation_images=task.validation_image_count or None,
                ).inherit_from(model.config.card)
                model.config = model.config.model_copy(update={"card": card})
                if self._get_training_images:
                    model.training_image_record = self._get_training_images()
                model.save_pretrained(self.run.model)


@torch.no_grad()
def _compute_scores(task: Task[Any]) -> dict[str, float]:
    """Return the finite scores. A model card rejects NaN, which would lose the trained model at export."""
    return {name: value for name, value in task.validate().items() if value is not None and math.isfinite(value)}


def count_steps(task: Task[Any], config: TrainConfig) -> int:
    """Return the length of the schedule: `steps`, lowered by `max_epochs`. Every rank calls it."""
    if config.max_epochs is None:
        return config.steps
    samples_per_pack = 1.0
    if not hasattr(task.samples, "batch_size"):
        samples_per_pack = sum(len(pack) for pack in islice(_make_stream(task, config), 4)) / 4
    samples_per_step = sum(distributed.gather_objects(samples_per_pack)) * config.accumulation
    return min(config.steps, max(math.ceil(config.max_epochs * len(task.samples) / samples_per_step), config.min_steps))


def _make_stream(
    task: Task[Any], config: TrainConfig, workers: int = 0, device: torch.device | None = None
) -> PackStream[Any]:
    return PackStream(
        task.samples,
        config.tokens,
        config.seed,
        rank=distributed.get_rank(),
        world_size=distributed.get_world_size(),
        workers=workers,
        prefetch_count=config.accumulation + 1,
        device=device,
    )


@contextmanager
def _handle_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        is_out_of_memory = any(text in str(error) for text in ("out of memory", "can't allocate memory"))
        if not isinstance(error, torch.OutOfMemoryError) and not is_out_of_memory:
            raise
        sharding = " or train.shard=true" if distributed.get_world_size() > 1 else ""
        raise UserError(
            f"Out of memory. Set train.recompute=true{sharding}, which a resumed run may change. Or lower "
            "train.tokens, and raise train.accumulation to keep the batch size."
        ) from None
