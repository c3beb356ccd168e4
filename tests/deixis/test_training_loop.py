"""The training loop through `deixis.train` and the command line."""

import resource
from unittest import mock

import pytest
import tiny
import torch
from cuda_graph_simulator import SimulatedGraph, simulate_cuda_graphs
from safetensors.torch import load_file

import deixis
from deixis_core.training.trainer import Trainer
from deixis_grounding.training import builder


@pytest.fixture
def train_student(recipes, scenes, tmp_path):
    def run_training(name, *overrides):
        return deixis.train(recipes["student"], scenes / "test", out=tmp_path / name, overrides=overrides, resume=True)

    return run_training


def test_failed_save_keeps_previous_checkpoint(train_student, monkeypatch, tmp_path):
    limits, save_checkpoint = resource.getrlimit(resource.RLIMIT_FSIZE), Trainer._save_checkpoint

    def save_with_size_limit(self, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]) if self.schedule.step == 4 else limits)
        try:
            save_checkpoint(self, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(deixis.UserError, match=r"Cannot write.*step-000000004"):
        patch.setattr(Trainer, "_save_checkpoint", save_with_size_limit)
        train_student("resumed")
    assert [path.name for path in (tmp_path / "resumed/checkpoints").iterdir()] == ["step-000000002"]
    weights = (load_file(train_student(name) / "model/model.safetensors") for name in ("resumed", "reference"))
    torch.testing.assert_close(*weights)


def test_training_logs_device_and_preserves_random_state(train_student, capsys):
    rng_state = torch.get_rng_state()
    train_student("run", "train.steps=1", "train.seed=5")
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert " in float32" in capsys.readouterr().err


def test_dry_run_reports_every_stage_and_writes_nothing(recipes, run, command, tmp_path):
    arguments = ["--data", run / "scenes/train.json", "--out", tmp_path / "run", "--dry-run"]
    status, output = command("train", recipes["pipeline"], *arguments)
    assert status == 0
    assert output.count("estimated memory") == output.count(" on 1 process") == 2
    assert f"{sum(p.numel() for p in deixis.load(run / 'student').parameters()):,} (" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("head", ["voting", "regions"])
def test_grounder_trained_with_simulated_cuda_graphs_equals_eager(head, recipes, run, tmp_path, monkeypatch, capsys):
    dataset_class, replays = (
        builder.GroundingDataset,
        mock.create_autospec(SimulatedGraph.replay, side_effect=SimulatedGraph.replay),
    )
    monkeypatch.setattr(
        builder, "GroundingDataset", lambda *x, **keys: dataset_class(*x, **keys | {"static_shapes": True})
    )
    simulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr(SimulatedGraph, "replay", replays)
    overrides = (tiny.REGIONS if head == "regions" else {}) | {"student": run, "scales": [1, 0.75]}
    overrides |= {"resolution": {"max_pixels": 64**2, "square": True}}
    weights = []
    for uses_graphs in (False, True):
        train = {"steps": 12, "validate_every": 8, "save_every": 12, "tokens": 48, "cuda_graphs": uses_graphs}
        directory = tmp_path / str(uses_graphs)
        deixis.train(
            recipes["grounder"], run / "scenes/train.json", out=directory, overrides=overrides | {"train": train}
        )
        weights.append(load_file(directory / "model/model.safetensors"))
    assert "capture failed" not in capsys.readouterr().err
    assert replays.call_count == 8
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
