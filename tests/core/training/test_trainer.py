"""The training loop, on a one-parameter task whose results can be computed by hand."""

import gc
import importlib.machinery
import json
import os
import signal
import sys
import weakref
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from deixis_core.config import Config
from deixis_core.errors import UserError
from deixis_core.serialization.model_card import ModelCard
from deixis_core.training import schedule, trainer
from deixis_core.training.config import TrainConfig
from deixis_core.training.run_directory import RunDirectory
from deixis_core.training.task import DeviceContext, Task
from deixis_core.training.trainer import Trainer


class ScalarConfig(Config):
    card: ModelCard = ModelCard()
    threshold: float = 0


class ScalarModel(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.config, self.trained = ScalarConfig(), nn.Parameter(torch.zeros(()))
        self.frozen, self.fitted = (nn.Parameter(torch.tensor(value), requires_grad=False) for value in (frozen, 0.0))

    def save_pretrained(self, directory):
        directory.mkdir()
        save_file(self.state_dict(), directory / "model.safetensors")
        (directory / "config.json").write_text(self.config.model_dump_json())


class Recipe(Config):
    train: TrainConfig


class UnitSamples:
    chunk = 1

    def __len__(self):
        return 10

    def load(self, position, rng):
        return SimpleNamespace(tokens=1)


class ScalarTask(Task):
    """AdamW increases `trained` by about the learning rate in each step. The validation score peaks at 4."""

    title, SHARED_ATTRIBUTES = "Scalar", ()

    def __init__(self, device_context, frozen=7.0):
        super().__init__()
        self.model, self.samples, self.device_context = ScalarModel(frozen), UnitSamples(), device_context

    def count_loss_units(self, samples):
        return {"packs": 1}

    def compute_losses(self, inputs, loss_scales):
        return {"loss": -self.model.trained * self.model.fitted * (1 + 0.01 * torch.rand(()))}

    def get_frozen_helpers(self):
        return []

    def get_pretrained_parameters(self):
        return set()

    def calibrate(self):
        self.model.fitted.data.fill_(0.5)

    def validate(self):
        value = float(self.model.trained)
        self.model.config = self.model.config.model_copy(update={"threshold": value})
        return {"merit": -10 * abs(value - 4), "drift/patches": value / 10, "class/cat/ap": 1, "nan": float("nan")}

    def render_summary(self):
        return [f"<h2>Headline</h2>initial score {self.initial_scores.get('merit')}"]

    def render_samples(self):
        return [(f"<b>value</b> {float(self.model.trained):.0f}", Image.new("RGBA", (900, 30), "red"))]

    def finalize_model(self):
        return self.model


def make_trainer(directory, frozen=7.0, resume=False, **keys):
    defaults = {"steps": 8, "tokens": 1, "lr": 1, "warmup": 0, "final_lr_scale": 1, "workers": 0, "log_every": 1}
    config = TrainConfig(**defaults | {"precision": "fp32"} | keys)
    context = DeviceContext.from_config(config)
    run = RunDirectory(directory, Recipe(train=config), "data")
    return Trainer(ScalarTask(context, frozen), config, run, context, resume=resume)


def run_training(directory, before_step=None, **keys):
    """`before_step(step)` runs at the start of each step. Returns the exported weights."""
    instance = make_trainer(directory, **keys)
    if before_step:
        instance.task.prepare_step = lambda progress: before_step(instance.schedule.step)
    instance.train()
    return {name: float(x) for name, x in load_file(directory / "model/model.safetensors").items()}


def run_until_signal(directory, stop_step, numbers=(signal.SIGTERM,), **keys):
    def send_signals(step):
        for number in numbers if step == stop_step else ():
            os.kill(os.getpid(), number)

    with pytest.raises((SystemExit, KeyboardInterrupt)) as raised:
        run_training(directory, send_signals, **keys)
    return raised.value


def read_metrics(directory, key):
    return [line for line in map(json.loads, (directory / "metrics.jsonl").read_text().splitlines()) if key in line]


def list_validated_steps(directory):
    return [line.get("kept_step", line["step"]) for line in read_metrics(directory, "val/merit")]


def list_checkpoint_steps(directory):
    return [int(path.name.removeprefix("step-")) for path in directory.glob("checkpoints/step-*")]


def set_scores(monkeypatch, scores):
    monkeypatch.setattr(ScalarTask, "validate", lambda self: {"merit": scores[round(float(self.model.trained))]})


@pytest.fixture
def clock(monkeypatch):
    """A simulated `time.monotonic`, which advances only when a test changes `clock.now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(schedule, "monotonic", clock.monotonic)
    return clock


def test_last_weights_are_exported_by_default(tmp_path):
    assert run_training(tmp_path)["trained"] == pytest.approx(8, abs=0.05)


@pytest.mark.parametrize(("min_steps", "steps"), [(5, 5), (100, 8)])
def test_max_epochs_lowers_steps_to_at_least_min_steps(tmp_path, min_steps, steps):
    assert run_training(tmp_path, max_epochs=1e-6, min_steps=min_steps)["trained"] == pytest.approx(steps, abs=0.05)


@pytest.mark.parametrize("average", [0, 0.01])
def test_best_weights_are_exported_with_their_own_threshold(tmp_path, average):
    weights = run_training(tmp_path, keep_best=True, average=average)
    assert weights == pytest.approx({"trained": 4, "frozen": 7, "fitted": 0.5}, abs=0.05)
    assert json.loads((tmp_path / "model/config.json").read_text())["threshold"] == weights["trained"]
    assert list_validated_steps(tmp_path) == [2, 4, 6, 8, 4]
    assert "model.frozen" not in load_file(tmp_path / "best.safetensors")


@pytest.mark.parametrize(
    ("scores", "tolerance", "expected_step"),
    [
        ({2: 40, 4: 50, 6: 48.8, 8: 47.6}, 2, 6),
        ({2: 85, 4: 67, 6: 57, 8: 65}, 25, 8),
        ({0: 50, 2: 49.9, 4: 49, 6: 30, 8: 49.9}, 2, 0),
        ({0: 50, 2: 51, 4: 50.5, 6: 49.9, 8: 49.9}, 2, 4),
    ],
)
def test_ties_favor_later_weights_but_never_below_initial_model(
    tmp_path, monkeypatch, scores, tolerance, expected_step
):
    set_scores(monkeypatch, scores)
    monkeypatch.setattr(ScalarTask, "metric_tolerance", tolerance)
    monkeypatch.setattr(ScalarTask, "starts_from_trained_model", 0 in scores)
    run_until_signal(tmp_path, 1, keep_best=True)
    assert run_training(tmp_path, keep_best=True)["trained"] == pytest.approx(expected_step, abs=0.05)
    assert list_validated_steps(tmp_path) == [*scores, *[expected_step] * (expected_step != 8)]
    page = (tmp_path / "report.html").read_text()
    assert f"initial score {scores.get(0)}" in page
    assert ("<th>step 0</th>" in page) == (0 in scores)


def test_failure_in_first_step_leaves_directory_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(ScalarTask, "starts_from_trained_model", True)
    with pytest.raises(UserError, match=r"Out of memory.*train\.tokens"):
        run_training(tmp_path, lambda step: torch.empty(2**50), keep_best=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("stop_step", "number"), [(3, signal.SIGTERM), (4, signal.SIGINT), (5, signal.SIGTERM)])
def test_run_stopped_by_signal_resumes_to_identical_weights(tmp_path, stop_step, number):
    handler, stopped, reference = signal.getsignal(number), tmp_path / "stopped", tmp_path / "reference"
    error = run_until_signal(stopped, stop_step, [number], keep_best=True)
    assert isinstance(error, KeyboardInterrupt) if number == signal.SIGINT else error.code == 143
    assert (list_checkpoint_steps(stopped), signal.getsignal(number)) == ([stop_step], handler)
    assert run_training(stopped, keep_best=True) == run_training(reference, keep_best=True)
    assert list_validated_steps(stopped) == list_validated_steps(reference)


def test_second_sigint_exits_without_saving_and_resume_reports_restart(tmp_path, capsys):
    assert isinstance(run_until_signal(tmp_path, 3, [signal.SIGINT] * 2), KeyboardInterrupt)
    assert list_checkpoint_steps(tmp_path) == []
    run_training(tmp_path)
    assert [line["step"] for line in read_metrics(tmp_path, "loss")] == list(range(1, 9))
    make_trainer(tmp_path / "new", resume=True)
    assert capsys.readouterr().err.count("no checkpoint to resume from") == 2


def test_checkpoints_are_saved_by_elapsed_time(tmp_path, clock):
    saved_steps = []

    def update_clock(step):
        clock.now += 25
        saved_steps.append(list_checkpoint_steps(tmp_path))

    run_training(tmp_path, update_clock)
    assert saved_steps == [[], [], [], [3], [3], [3], [6], [6]]


@pytest.mark.parametrize("stop_step", [None, 20])
def test_time_limit_fits_whole_schedule_despite_slow_first_step(tmp_path, clock, stop_step):
    keys = {"steps": 10**6, "max_minutes": 1.5, "warmup": 0.2, "final_lr_scale": 0.02, "keep_best": True}

    def update_clock(step):
        clock.now += 30 if step == 1 else 1
        if step == stop_step:
            os.kill(os.getpid(), signal.SIGTERM)

    if stop_step:
        with pytest.raises(SystemExit):
            run_training(tmp_path, update_clock, **keys)
    run_training(tmp_path, update_clock, **keys)
    rates = [line["lr"] for line in read_metrics(tmp_path, "lr")]
    assert (clock.now, len(rates), rates[-1]) == (90, 61, pytest.approx(0.02))
    assert max(rates) > 0.95
    assert max(abs(after - before) for before, after in pairwise(rates)) < 0.1
    assert len({line["step"] for line in read_metrics(tmp_path, "val/merit")}) == 4


def test_time_limit_never_adds_steps(tmp_path):
    assert run_training(tmp_path, max_minutes=100)["trained"] == pytest.approx(8, abs=0.05)


def test_float16_overflow_lowers_loss_scale_without_failing_and_scale_is_resumed(tmp_path, monkeypatch, capsys):
    # The float16 gradient is 2**8 times the loss scale, which overflows from a scale of 2**8.
    def compute_losses(self, inputs, loss_scales):
        return {"loss": -256 * self.model.trained.half().float()}

    monkeypatch.setattr(ScalarTask, "compute_losses", compute_losses)
    run_until_signal(tmp_path, 4, steps=10, precision="fp16")
    assert run_training(tmp_path, steps=10, precision="fp16")["trained"] == pytest.approx(3, abs=0.01)
    assert [(x["loss_scale"], x["gradient_norm"]) for x in read_metrics(tmp_path, "loss_scale")] == [(128, 256)] * 3
    assert "skipped" not in capsys.readouterr().err


def test_saved_accelerate_precision_is_ignored(tmp_path, monkeypatch):
    dtypes, compute_losses = set(), ScalarTask.compute_losses

    def record_dtype(self, *arguments):
        dtypes.add((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
        return compute_losses(self, *arguments)

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setattr(ScalarTask, "compute_losses", record_dtype)
    run_training(tmp_path, steps=1)
    assert dtypes == {torch.float32}


def test_finished_task_is_freed_without_garbage_collection(tmp_path):
    instance = make_trainer(tmp_path, average=0.5, keep_best=True)
    instance.train()
    gc.collect()
    reference = weakref.ref(instance.task.model.trained)
    del instance
    assert reference() is None


def test_checkpoint_omits_frozen_weights_and_detects_their_change(tmp_path):
    run_until_signal(tmp_path, 2)
    weights = load_file(tmp_path / "checkpoints/step-000000002/weights.safetensors")
    assert set(weights) == {"model.trained", "model.fitted"}
    with pytest.raises(UserError, match=r"other frozen weights.*model\.frozen"):
        run_training(tmp_path, frozen=6.0)


@pytest.mark.parametrize("stop_step", [2, 3])
def test_reshaped_tensor_restarts_schedule_only_in_migrated_run(tmp_path, capsys, stop_step):
    run_until_signal(tmp_path, 3, keep_best=True)
    path = tmp_path / "checkpoints/step-000000003/weights.safetensors"
    save_file({"model.trained": torch.zeros(2), "model.fitted": torch.tensor(0.25)}, path)
    with pytest.raises(UserError, match=r"model\.trained has shape"):
        run_training(tmp_path, keep_best=True)
    metadata = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(metadata | {"migrated": True}))
    run_until_signal(tmp_path, stop_step, keep_best=True)
    assert list_checkpoint_steps(tmp_path) == [stop_step]
    weights = run_training(tmp_path, keep_best=True)
    assert weights == pytest.approx({"trained": 4, "frozen": 7, "fitted": 0.25}, abs=0.05)
    assert [line["step"] for line in read_metrics(tmp_path, "loss")] == list(range(1, 9))
    assert capsys.readouterr().err.count("schedule restarts") == 1


def test_resumed_run_may_change_only_runtime_keys(tmp_path):
    run_until_signal(tmp_path, 2)
    make_trainer(tmp_path, cuda_graphs=False, max_minutes=3, save_minutes=9).run.check_compatible(resume=True)
    with pytest.raises(UserError, match=r"another run.*train\.layer_decay"):
        make_trainer(tmp_path, layer_decay=0.5).run.check_compatible(resume=True)


def test_report_is_current_during_training_and_survives_stop(tmp_path):
    pages = {}

    def read_page(step):
        pages[step] = (tmp_path / "report.html").read_text()

    run_until_signal(tmp_path, 3, keep_best=True)
    assert "Stopped, at step 3 of 8" in (tmp_path / "report.html").read_text()
    run_training(tmp_path, read_page, keep_best=True)
    assert "&lt;b&gt;value&lt;/b&gt; 2" in pages[4]
    assert all(text in pages[7] for text in ("Training, at step 6 of 8", "&lt;/b&gt; 6"))
    page = (tmp_path / "report.html").read_text()
    ordered_texts = ["Finished", "Headline", "&lt;/b&gt; 4", "step 4, kept as the best", "<h2>Drift"]
    assert sorted(ordered_texts, key=page.index) == ordered_texts
    assert not any(text in page for text in ("refresh", "class/cat"))


def test_resumed_run_continues_same_wandb_run(tmp_path, monkeypatch):
    wandb = mock.Mock(__spec__=importlib.machinery.ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    run_until_signal(tmp_path / "a", 2, trackers=["wandb"])
    for name in "ab":
        run_training(tmp_path / name, trackers=["wandb"])
    first, resumed, other = (call.kwargs for call in wandb.init.call_args_list)
    assert first == resumed == {"project": "deixis", "id": first["id"], "name": f"{tmp_path.name}/a", "resume": "allow"}
    assert other["id"] != first["id"]


def test_tensorboard_receives_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_training(tmp_path, trackers=["tensorboard"])
    events = EventAccumulator(str(tmp_path / "deixis")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in read_metrics(tmp_path, "loss")])


def set_nan_steps(monkeypatch, steps):
    calls, compute_losses = [], ScalarTask.compute_losses

    def compute_nan_losses(self, *arguments):
        calls.append(None)
        return {"loss": compute_losses(self, *arguments)["loss"] * (torch.nan if len(calls) in steps else 1)}

    monkeypatch.setattr(ScalarTask, "compute_losses", compute_nan_losses)


def test_single_non_finite_step_is_skipped(tmp_path, monkeypatch, capsys):
    set_nan_steps(monkeypatch, {3})
    assert run_training(tmp_path)["trained"] == pytest.approx(7, abs=0.05)
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    assert "Step 3 was skipped" in capsys.readouterr().err


def test_repeated_non_finite_steps_stop_run_and_keep_last_checkpoint(tmp_path, monkeypatch):
    set_nan_steps(monkeypatch, range(3, 99))
    with pytest.raises(UserError, match="5 steps in a row"):
        run_training(tmp_path, steps=20, save_every=2)
    assert list_checkpoint_steps(tmp_path) == [2]


def test_eval_model_shares_only_frozen_weights():
    task = ScalarTask(None)
    eval_model = task.make_eval_model()
    assert eval_model.model.frozen is task.model.frozen
    assert eval_model.model.trained.data_ptr() != task.model.trained.data_ptr()
