"""`CudaGraphRunner` and graphed training steps, on a simulated graph and on a GPU."""

from dataclasses import dataclass

import pytest
import torch
from cuda_graph_simulator import simulate_cuda_graphs
from static_task import make_engine, run_steps

from deixis_core.cuda_graphs import CudaGraphRunner
from deixis_core.device import use_device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        simulate_cuda_graphs(monkeypatch)
    with use_device(request.param):
        yield torch.device(request.param)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_call_has_its_own_result_and_one_side_effect(device, mode):
    total, python_calls = torch.zeros((), device=device), []

    def add_and_scale(inputs, factor):
        python_calls.append(None)
        total.add_(inputs["x"].sum())
        return inputs["x"] * factor

    runner = CudaGraphRunner(add_and_scale, device)
    cases = [(torch.randn(size).to(device), factor) for _ in range(6) for size, factor in ((2, 3), (5, 3), (5, 4))]
    with mode():
        outputs = [runner({"x": x}, factor) for x, factor in cases]
    torch.testing.assert_close(outputs, [x * factor for x, factor in cases])
    torch.testing.assert_close(total, sum(x.sum() for x, _ in cases))
    assert (len(runner.graphs), len(python_calls)) == (3, 9)


def test_signatures_beyond_the_limit_run_eagerly(device):
    runner = CudaGraphRunner(torch.neg, device, max_graphs=1)
    outputs = [runner(torch.ones(size, device=device)).sum().item() for size in (1, 2) * 4]
    assert (outputs, len(runner.graphs)) == ([-1, -2] * 4, 1)


def test_graphs_are_released_for_a_warm_up_that_may_not_fit(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (-1, 0))
    runner, graph_counts = CudaGraphRunner(torch.neg, device), []
    for size in (1, 1, 1, 2, 2, 2, 1):
        assert runner(torch.ones(size, device=device)).sum() == -size
        graph_counts.append(len(runner.graphs))
    assert graph_counts == [0, 0, 1, 0, 0, 1, 2]


def test_failed_capture_warns_once_and_runs_eagerly(device, capsys):
    call_count = torch.zeros((), device=device)

    def read_value(x):
        call_count.add_(1)
        return torch.rand_like(x) * 0 + x.sum().item()

    runner = CudaGraphRunner(read_value, device)
    assert [runner(torch.full((1,), float(n), device=device)).item() for n in range(6)] == list(range(6))
    assert call_count == 6
    assert capsys.readouterr().err.count("capture failed") == 1


def test_dataclass_inputs_are_rejected_on_every_device():
    @dataclass
    class Inputs:
        x: torch.Tensor

    with pytest.raises(TypeError, match="holds a Inputs"):
        CudaGraphRunner(print, torch.device("cpu"))(Inputs(torch.ones(1)))


@pytest.mark.parametrize("keys", [{}, {"recompute": True, "average": 0}, {"precision": "fp16"}])
def test_graphed_steps_equal_eager_steps(device, keys):
    assert_graphed_equals_eager(keys, 0 if device.type == "cpu" else 2e-2)


@pytest.mark.gpu
def test_compiled_bfloat16_graphed_steps_equal_eager_steps():
    assert_graphed_equals_eager({"compile": True, "precision": "bf16"}, 5e-2)


def assert_graphed_equals_eager(keys, tolerance):
    expected = run_steps(*make_engine(cuda_graphs=False, **keys), 8)
    task, engine = make_engine(**keys)
    actual = run_steps(task, engine, 8)
    assert len(engine.accumulator.graph_runner.graphs) == 2
    for metrics in (*actual[0], *expected[0]) if tolerance else ():
        # With rounding differences, a token near a routing tie may choose another expert.
        metrics.pop("expert_load_min", None), metrics.pop("expert_load_max", None)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
