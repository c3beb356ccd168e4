"""Replays a function of static-shape tensors as CUDA graphs, which removes its Python and launch overhead."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from deixis_core.garbage_collection import pause_garbage_collection
from deixis_core.reporting.console import log_warning

# Compilation, autotuning and lazy initialization must finish before capture.
_WARMUP_CALLS = 2


@dataclass
class _Recording:
    """The static buffers and the graph of one input signature."""

    inputs: tuple[Any, ...]
    call_count: int = 0
    synchronizes: bool = False
    graph: torch.cuda.CUDAGraph | None = None
    outputs: Any = None


class CudaGraphRunner:
    """Calls `function(*inputs)`, with one CUDA graph per input signature. On other devices it calls it directly.

    Inputs and outputs are pytrees (tuples, named tuples, lists and dicts) of device tensors. None, numbers and
    strings are also allowed, and each new value is a new signature. The first two calls with a signature run eagerly,
    so each call has its side effects exactly once. Outputs are copies, which later calls do not overwrite.

    A replay runs no Python. `function` must therefore not synchronize, copy from the host or depend on Python state
    that changes, and parameters and buffers may only be updated in place. If a capture fails, the runner logs one
    warning and runs eagerly from then on. It is not thread-safe.
    """

    def __init__(
        self, function: Callable[..., Any], device: torch.device, *, enabled: bool = True, max_graphs: int = 16
    ) -> None:
        """Signatures after the first `max_graphs` run eagerly."""
        self.is_enabled = enabled and device.type == "cuda"
        self._function, self._device, self._max_graphs = function, device, max_graphs
        self._recordings: dict[Hashable, _Recording] = {}
        self._failed_graph: torch.cuda.CUDAGraph | None = None

    @property
    def graphs(self) -> list[torch.cuda.CUDAGraph]:
        return [recording.graph for recording in self._recordings.values() if recording.graph is not None]

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def __call__(self, *inputs: Any) -> Any:
        leaves, structure = tree_flatten(inputs)
        # Computed on every device, so that a CPU run also rejects inputs that a graph could not update.
        signature = str(structure), *map(_describe_leaf, leaves)
        if not self.is_enabled or (signature not in self._recordings and len(self._recordings) >= self._max_graphs):
            return self._function(*inputs)
        if signature not in self._recordings:
            with torch.inference_mode(False):
                self._recordings[signature] = _Recording(tree_map_only(Tensor, self._allocate_like, inputs))
        recording = self._recordings[signature]
        for buffer, leaf in zip(tree_flatten(recording.inputs)[0], leaves):
            if isinstance(leaf, Tensor):
                buffer.copy_(leaf.detach(), non_blocking=True)
        recording.call_count += 1
        if recording.call_count <= _WARMUP_CALLS:
            return tree_map_only(Tensor, torch.clone, self._run_warmup(recording))
        if recording.graph is None:
            self._record_graph(recording)
        if recording.graph is None:
            return self._function(*inputs)
        recording.graph.replay()
        # The graphs share one memory pool, so replaying any of them may overwrite these outputs.
        return tree_map_only(Tensor, torch.clone, recording.outputs)

    def _allocate_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device=self._device)

    @contextmanager
    def _use_capture_settings(self) -> Iterator[None]:
        """Warm-up and capture use the same stream and settings, so that torch.compile's guards hold in both."""
        with ExitStack() as stack:
            current_stream = torch.cuda.current_stream(self._device)
            self._stream.wait_stream(current_stream)
            stack.callback(current_stream.wait_stream, self._stream)
            stack.enter_context(torch.cuda.stream(self._stream))
            # A cast that autocast cached before the capture would be missing from the graph.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            yield

    def _run_warmup(self, recording: _Recording) -> Any:
        if self.graphs and torch.cuda.mem_get_info(self._device)[0] < torch.cuda.memory_reserved(self._device):
            # An eager call cannot use the graphs' pool, and may not fit beside it. They are captured again when needed.
            self._release_graphs()
        with self._use_capture_settings():
            if recording.call_count < _WARMUP_CALLS:
                return self._function(*recording.inputs)
            with _use_sync_debug_mode("warn"), warnings.catch_warnings(record=True, action="always") as caught:
                outputs = self._function(*recording.inputs)
        recording.synchronizes = any("synchronizing CUDA operation" in str(each.message) for each in caught)
        return outputs

    def _release_graphs(self) -> None:
        torch.cuda.synchronize(self._device)
        for recording in self._recordings.values():
            recording.graph = recording.outputs = None

    def _record_graph(self, recording: _Recording) -> None:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        pool = self.graphs[0].pool() if self.graphs else torch.cuda.graph_pool_handle()
        # The debug mode raises before a synchronization can invalidate the capture, which is harder to recover from.
        # It is not always on, because torch may itself synchronize another stream during a valid capture.
        sync_debug_mode = "error" if recording.synchronizes else "default"
        try:
            with (
                self._use_capture_settings(),
                _use_sync_debug_mode(sync_debug_mode),
                # Destroying an unreachable graph during a capture would invalidate the capture.
                pause_garbage_collection(freeze_survivors=False),
            ):
                # The generator's graph state is allocated here, and is later updated outside inference mode.
                with torch.inference_mode(False):
                    # In the default mode, pinning memory in the data loader's thread would invalidate the capture.
                    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    outputs = self._function(*recording.inputs)
                finally:
                    self._stop_capture(graph, pool)
        except Exception as error:
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            log_warning(f"CUDA graph capture failed, so all calls run eagerly: {cause}")
            self.is_enabled = False
            self._release_graphs()
        else:
            recording.graph, recording.outputs = graph, outputs

    def _stop_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # After an invalidated capture, torch 2.11 leaves the allocators and the generator in capture mode.
            # The pinned-memory allocator keeps a pointer to the graph, which must therefore stay alive.
            self._failed_graph, index = graph, torch.cuda.current_device()
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(index, pool)
            generator = torch.cuda.default_generators[index]
            generator.graphsafe_set_state(generator.clone_state())
            raise


def _describe_leaf(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if leaf is None or isinstance(leaf, int | float | str):
        return leaf
    raise TypeError(f"A CUDA graph input holds a {type(leaf).__name__}. Use tensors in named tuples, lists or dicts.")


@contextmanager
def _use_sync_debug_mode(mode: str) -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
