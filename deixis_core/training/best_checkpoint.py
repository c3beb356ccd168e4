"""Tracks the weights with the best validation score. They are on disk, so that a resumed run keeps them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deixis_core.reporting.console import log_info
from deixis_core.serialization.files import write_atomically
from deixis_core.serialization.weights import read_checkpoint_tensors, save_weights
from deixis_core.training import distributed
from deixis_core.training.frozen_weights import FrozenWeightChecksums
from deixis_core.training.task import Task

_RECORD_KEY = "/step and loss"


class BestCheckpointTracker:
    """Maximizes the task's selection metric or, if the scores do not include it, minimizes `loss`."""

    def __init__(self, path: Path, frozen: FrozenWeightChecksums, *, resumed: bool) -> None:
        self._path, self._frozen, self.step, self._loss = path, frozen, 0, math.inf
        self._pending: dict[str, Tensor] = {}
        if resumed and path.exists():
            step, self._loss = read_checkpoint_tensors(path)[_RECORD_KEY].tolist()
            self.step = int(step)

    def update(self, task: Task[Any], step: int, scores: Mapping[str, float]) -> None:
        """Keep the weights of `task` if `scores` are the best so far. Those of step 0 wait for `save_pending`."""
        # All ranks use rank 0's scores, because their batch norm statistics may differ.
        scores, initial_scores = distributed.gather_objects((scores, task.initial_scores))[0]
        if (metric := task.selection_metric) in scores:
            loss = -scores[metric]
            # The tolerance favors later weights, but never ones that are worse than the initial model.
            is_best = loss <= min(self._loss + task.metric_tolerance, -initial_scores.get(metric, -math.inf))
        elif "loss" in scores:
            loss = scores["loss"]
            is_best = loss < self._loss
        else:
            return log_info(f"The validation scores include neither {metric} nor loss, so no weights are selected.")
        if is_best:
            self.step, self._loss = step, min(loss, self._loss)
            if distributed.get_rank() == 0:
                self._pending = {
                    key: x.to("cpu", copy=True) for key, x in self._frozen.get_stored_weights(task).items()
                }
            if step:
                self.save_pending()

    def save_pending(self) -> None:
        """Write the selected weights. Every rank calls it."""
        if distributed.get_rank() == 0 and self._loss == math.inf:
            # A run that started over must not inherit the weights of its earlier attempt.
            self._path.unlink(missing_ok=True)
        if weights := self._pending:
            self._pending, record = {}, torch.tensor([self.step, self._loss], dtype=torch.float64)
            with write_atomically(self._path) as path:
                save_weights(weights | {_RECORD_KEY: record}, path)
        distributed.barrier()

    def is_stale(self, step: int) -> bool:
        """Whether weights have been selected, and none after `step`."""
        return self._loss < math.inf and self.step <= step

    def restore_weights(self, task: Task[Any], step: int) -> bool:
        """Load the best weights into `task`, which holds those of `step`. Returns whether they are different ones."""
        if self.step == step or self._loss == math.inf:
            return False
        weights = read_checkpoint_tensors(self._path)
        del weights[_RECORD_KEY]
        self._frozen.load_stored_weights(task, weights, self._path)
        return True
