"""Simulates CUDA graphs on a CPU, so that `CudaGraphRunner` and a task's static step can be tested without a GPU.

As on a GPU, a capture leaves all tensors unchanged, and a replay repeats the recorded operators on the same memory
without running any Python.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from deixis_core.cuda_graphs import CudaGraphRunner
from deixis_core.nn.moe import Experts


class SimulatedGraph(TorchDispatchMode):
    capturing = None

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def capture_begin(self, pool, capture_error_mode):
        self.rng_state = torch.get_rng_state()
        SimulatedGraph.capturing = self

    def capture_end(self):
        SimulatedGraph.capturing = None
        torch.set_rng_state(self.rng_state)
        with torch.inference_mode():
            for tensor, value in reversed(self.overwritten):
                tensor.copy_(value)

    def pool(self):
        return 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            indices = args[1] if operator is torch.ops.aten.index.Tensor else None
            if indices is None or any(index is not None and index.dtype == torch.bool for index in indices):
                raise RuntimeError(f"called a synchronizing CUDA operation: {operator}")
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        values = dict(zip((argument.name for argument in operator._schema.arguments), args)) | kwargs
        for argument in operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(make_alias(x), x.clone()) for x in tree_leaves(values[argument.name])]
        outputs = operator(*args, **kwargs)
        self.calls.append((operator, *tree_map_only(torch.Tensor, make_alias, (args, kwargs, outputs))))
        return outputs

    @torch.inference_mode()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, outputs in self.calls:
                for output, value in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs))):
                    if isinstance(output, torch.Tensor) and output.data_ptr() != value.data_ptr():
                        output.copy_(value)


def make_alias(tensor):
    return tensor.as_strided(tensor.shape, tensor.stride())


def simulate_cuda_graphs(monkeypatch):
    """Make every `CudaGraphRunner` that is created afterwards capture and replay on the CPU."""
    initialize = CudaGraphRunner.__init__

    def initialize_enabled(self, function, device, *, enabled=True, **options):
        def call_function(*inputs):
            with SimulatedGraph.capturing or contextlib.nullcontext():
                return function(*inputs)

        initialize(self, call_function, device, **options)
        self.is_enabled = enabled

    monkeypatch.setattr(CudaGraphRunner, "__init__", initialize_enabled)
    monkeypatch.setattr(CudaGraphRunner, "_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1, 1))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    for name in ("current_stream", "synchronize", "graph_pool_handle", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    # The CPU's grouped matmul reads the experts' row counts on the host, which a GPU does not.
    monkeypatch.setattr(Experts, "_run_grouped", Experts._run_dense)
