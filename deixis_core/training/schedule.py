"""The learning rate schedule, and a run's position in it."""

import statistics
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from time import monotonic

from deixis_core.training import distributed
from deixis_core.training.config import TrainConfig

_TIMED_STEP_COUNT, _MIN_TIMED_STEP_COUNT = 50, 3
# A step that takes longer than this many medians includes compilation or a validation, and is not timed.
_MAX_RELATIVE_DURATION = 10


def compute_lr_scale(position: float, steps: int, config: TrainConfig) -> float:
    """Return the fraction of the peak learning rate at a `position` from 1 to `steps`."""
    warmup_steps = int(config.warmup * steps)
    if position <= warmup_steps:
        return position / warmup_steps
    return 1 - (1 - config.final_lr_scale) * max(0, position - warmup_steps - 1) / max(1, steps - warmup_steps - 1)


@dataclass
class Schedule:
    """Each step advances the position by 1, or by more if that is needed to reach `steps` within `max_minutes`.

    The remaining positions are spread evenly over the steps that still fit. Time that is lost to compilation or
    validation therefore never makes the learning rate jump, and never skips the warm-up.
    """

    config: TrainConfig
    steps: int
    step: int = 0
    position: float = 0
    start_time: float = 0
    """The value of `time.monotonic` at which the time limit began."""
    reserved_seconds: float = 0
    """Time to leave for the final validation."""

    def __post_init__(self) -> None:
        self._step_times = deque[float](maxlen=_TIMED_STEP_COUNT + 1)

    @property
    def is_finished(self) -> bool:
        return self.position >= self.steps

    @property
    def elapsed_seconds(self) -> float:
        return monotonic() - self.start_time

    @property
    def lr_scale(self) -> float:
        return compute_lr_scale(self.position, self.steps, self.config)

    def start_step(self) -> None:
        """Advance `step` and `position`. Every rank calls it, and all get the same position."""
        increment = 1.0
        if self.config.max_minutes is not None:
            self._step_times.append(monotonic())
            remaining_seconds = 60 * self.config.max_minutes - self.elapsed_seconds - self.reserved_seconds
            if remaining_seconds <= 0:
                increment = self.steps
            elif len(self._step_times) > _MIN_TIMED_STEP_COUNT:
                remaining_steps = remaining_seconds // self._estimate_step_seconds()
                increment = (self.steps - self.position) / remaining_steps if remaining_steps > 1 else self.steps
            (increment,) = distributed.all_reduce_max([max(1, increment)])
        self.step, self.position = self.step + 1, min(self.steps, self.position + increment)

    def _estimate_step_seconds(self) -> float:
        durations = [end - start for start, end in pairwise(self._step_times)]
        max_duration = _MAX_RELATIVE_DURATION * statistics.median(durations)
        return max(1e-6, statistics.fmean(duration for duration in durations if duration <= max_duration))
