"""Optimizer steps on the static-shape task, against plain torch."""

import copy
from functools import partial

import pytest
import torch
from static_task import StaticTask, make_engine, run_steps


def compute_gradients(**keys):
    task, engine = make_engine(dropout=0, **keys)
    loss = engine.accumulate_gradients([[task.samples.load(position, None)] for position in (0, 3)])["loss"]
    return {name: parameter.grad for name, parameter in task.named_parameters()} | {"loss": loss}


@pytest.mark.parametrize("keys", [{}, {"recompute": True}, {"compile": True}])
def test_accumulated_gradient_is_that_of_global_mean(keys, monkeypatch):
    # Tracing is what can fail. Generating C++ from the trace would only take minutes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    task, _ = make_engine(dropout=0)
    batches = [task.samples.load(position, None) for position in (0, 3)]
    loss = sum(task.compute_losses(task.prepare_inputs([batch]), {"tokens": 1})["loss"] for batch in batches)
    loss = loss / task.count_loss_units(batches)["tokens"]
    expected = dict(zip(dict(task.named_parameters()), torch.autograd.grad(loss, list(task.parameters()))))
    torch.testing.assert_close(compute_gradients(**keys), expected | {"loss": loss.detach()}, atol=1e-5, rtol=1e-4)


def test_flat_gradient_buffer_gives_same_steps_as_separate_gradients(monkeypatch):
    flat = run_steps(*make_engine(), 4)
    monkeypatch.setattr(StaticTask, "has_static_shapes", False)
    torch.testing.assert_close(flat, run_steps(*make_engine(), 4), atol=1e-6, rtol=1e-5)


def test_eval_weights_are_ema_with_warmup():
    task, engine = make_engine(average=0.3)
    expected = task.decoder.attention.qkv.weight.detach().clone()
    for step in range(1, 7):
        engine.run_step([[task.samples.load(step, None)]], step, 1)
        decay = min(0.3, step / (9 + step))
        expected = decay * expected + (1 - decay) * task.decoder.attention.qkv.weight.detach()
    with engine.use_eval_weights() as eval_task:
        torch.testing.assert_close(eval_task.decoder.attention.qkv.weight, expected, atol=1e-6, rtol=0)
    assert not torch.allclose(task.decoder.attention.qkv.weight, expected, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_layer_decay_scales_updates_by_depth(optimizer, monkeypatch):
    def get_depths(self):
        return {p: 2 - index for index, block in enumerate(self.encoder.blocks) for p in block.parameters()}

    monkeypatch.setattr(StaticTask, "get_parameter_depths", get_depths)
    norms = []
    for layer_decay in (1, 0.5):
        task, engine = make_engine(optimizer=optimizer, layer_decay=layer_decay)
        weights = [block.attention.qkv.weight for block in (*task.encoder.blocks, task.decoder)]
        initial = [weight.detach().clone() for weight in weights]
        engine.run_step([[task.samples.load(0, None)]], 1, 1)
        norms.append(torch.stack([(after - before).norm() for after, before in zip(weights, initial)]))
    assert (norms[1] / norms[0]).tolist() == pytest.approx([0.25, 0.5, 1], rel=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_non_finite_step_changes_no_weights_and_no_optimizer_state(optimizer):
    task, engine = make_engine(optimizer=optimizer, average=0)
    batch = task.samples.load(0, None)
    engine.run_step([[batch]], 1, 1)
    before = copy.deepcopy([task.state_dict(), engine.get_optimizer_state()])
    assert engine.run_step([[batch._replace(targets=batch.targets * torch.nan)]], 2, 1)["gradient_norm"].isnan()
    torch.testing.assert_close([task.state_dict(), engine.get_optimizer_state()], before, atol=0, rtol=0)
    assert engine.run_step([[batch]], 3, 1)["gradient_norm"].isfinite()
