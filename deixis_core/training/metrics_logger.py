"""Writes a run's metrics to metrics.jsonl, report.html and the experiment trackers."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deixis_core.data.loader import PackStream
from deixis_core.reporting.console import log_info
from deixis_core.training import distributed
from deixis_core.training.config import TrainConfig
from deixis_core.training.run_directory import RunDirectory
from deixis_core.training.run_report import DETAIL_PREFIX, RunReport
from deixis_core.training.schedule import Schedule
from deixis_core.training.task import DeviceContext, Task


class MetricsLogger:
    """Step metrics stay on the device until they are logged, so that a step never waits for them."""

    def __init__(self, run: RunDirectory, config: TrainConfig, device_context: DeviceContext, title: str) -> None:
        self._run, self._config, self._device_context, self._title = run, config, device_context, title
        self._report: RunReport | None = None
        """Only rank 0 has one, from `start_run` on."""
        self._trackers: list[Any] = []
        self._deferred_writes: list[Callable[[], None]] = []
        self._reset_window()

    def start_run(self, schedule: Schedule, last_kept_step: int) -> None:
        """Make the first write to the run directory, and discard the metrics after `last_kept_step`."""
        if distributed.get_rank() != 0:
            return
        run_id = self._run.write_metadata()
        self._run.truncate_metrics(last_kept_step)
        self._report = RunReport(self._run, self._title, self._device_context.description, schedule)
        log_info(f"The training report is {self._run.path / 'report.html'}.")
        self._trackers = [_start_tracker(name, self._run, run_id) for name in self._config.trackers]
        while self._deferred_writes:
            self._deferred_writes.pop()()

    def record_step(self, metrics: Mapping[str, Tensor], token_count: int, wait_seconds: float) -> None:
        """Add one step's scalar metrics, its tokens, and the time for which it waited for data."""
        for name, value in metrics.items():
            self._history[name].append(value.float())
        self._token_count += token_count
        self._wait_seconds += wait_seconds

    def log_training(self, schedule: Schedule, stream: PackStream[Any]) -> str:
        """Log the means over all ranks and finite steps since the last call, and return a short summary."""
        is_finite = torch.stack(self._history["gradient_norm"]).isfinite()
        history = self._history if is_finite.any() else {}
        means = [torch.stack(values)[is_finite].mean() / distributed.get_world_size() for values in history.values()]
        metrics = dict(zip(history, distributed.all_reduce_sum(torch.stack(means)).tolist())) if means else {}
        token_count, unreadable_count = distributed.all_reduce_counts([self._token_count, stream.unreadable_count])
        seconds = time.perf_counter() - self._window_start
        metrics |= {"tokens_per_second": token_count / seconds, "seconds": seconds}
        metrics |= {"waiting_for_data": self._wait_seconds / seconds, "lr": self._config.lr * schedule.lr_scale}
        self._reset_window()
        self._write_metrics(schedule.step, metrics | {"epoch": stream.epochs, "unreadable_images": unreadable_count})
        summary = f"loss {metrics.get('loss', math.nan):.3f}  {token_count / seconds:,.0f} tokens/s"
        return summary if schedule.position == schedule.step else f"step {schedule.step:,}  {summary}"

    def log_validation(
        self, task: Task[Any], step: int, scores: Mapping[str, float], kept_step: int | None = None
    ) -> None:
        """Log `scores` and the task's report sections. With `kept_step`, they are those of that step's weights."""
        if distributed.get_rank() != 0:
            return
        weights_step = step if kept_step is None else kept_step
        listed = (f"{name} {value:.3g}" for name, value in scores.items() if not name.startswith(DETAIL_PREFIX))
        log_info(f"Validation at step {weights_step}: {', '.join(listed)}")
        metrics = {f"val/{name}": value for name, value in scores.items()}
        metrics |= {} if kept_step is None else {"kept_step": kept_step}
        with torch.no_grad():
            sections = task.render_summary(), task.render_samples(), weights_step
        write = partial(self._write_metrics, step, metrics, sections)
        write() if self._report else self._deferred_writes.append(write)

    def close(self) -> None:
        self._deferred_writes.clear()
        for tracker in self._trackers:
            tracker.finish()
        # If a full disk is ending the run, that earlier error is the one to show.
        with suppress(OSError):
            if self._report:
                self._report.write_page("Finished" if self._run.is_finished else "Stopped")

    def _reset_window(self) -> None:
        self._history: dict[str, list[Tensor]] = defaultdict(list)
        self._token_count, self._wait_seconds, self._window_start = 0, 0.0, time.perf_counter()

    def _write_metrics(self, step: int, metrics: Mapping[str, float], sections: Any = None) -> None:
        if self._report:
            self._run.append_metrics(step, metrics)
            self._report.add_metrics({"step": step, **metrics})
            if sections:
                self._report.set_task_sections(*sections)
            for tracker in self._trackers:
                tracker.log(dict(metrics), step=step)


def _start_tracker(name: str, run: RunDirectory, run_id: str) -> Any:
    from accelerate import PartialState
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    # The trackers need Accelerate's process state, which exists already if there are several ranks.
    PartialState()
    tracker: Any = (
        TensorBoardTracker("deixis", run.path)
        if name == "tensorboard"
        else WandBTracker("deixis", id=run_id, name=run.name, resume="allow")
    )
    tracker.start()
    return tracker
