"""Freezes a tower's bottom layers, and runs the tower with their output cached.

Towers come from four libraries, whose forward passes are not reimplemented here. Instead, each layer's `forward` is
wrapped for the duration of one call, and the autograd graph determines which parameters lie below which layer.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from deixis_core.device import get_compute_dtype
from deixis_core.nn.block import Block
from deixis_core.nn.compilation import compile_function
from deixis_core.training.config import TrainConfig
from deixis_core.training.feature_cache import FeatureCache, Features
from deixis_distill.clip.tower import Tower


class _StopForward(Exception):
    """Ends a forward pass after the last frozen layer."""


class LayerRunner:
    """Stores parameter names rather than modules, so that it also runs sharded copies of the tower.

    Depths count layers from 1. `intermediate_count` evenly spaced depths provide the intermediate features.
    """

    def __init__(self, tower: Tower, config: TrainConfig, intermediate_count: int, cache_gb: float) -> None:
        self._config, self._cache_gb, self._cache, self.frozen_count = config, cache_gb, FeatureCache(0), 0
        outputs: list[Any] = []
        inputs = tower.eval().collate_items([tower.make_example()])
        with _wrap_layers(tower.layers, partial(_record_output, outputs)), torch.enable_grad():
            embedding = tower(inputs)
        states, self.layer_count = [_get_hidden_state(output) for output in outputs], len(outputs)
        interval_count = intermediate_count + 1
        self.intermediate_depths = [max(1, len(states) * i // interval_count) for i in range(1, interval_count)]
        self.intermediate_widths = [tower.pool_tokens(states[d - 1], inputs).shape[1] for d in self.intermediate_depths]
        # Some layers return a tuple, which a skipped layer must imitate.
        self._tuple_padding = [None] * (len(outputs[0]) - 1) if outputs and isinstance(outputs[0], tuple) else None
        depths = _find_parameter_depths([*states, embedding])
        self._depth_by_name = {name: depths.get(weight, 0) for name, weight in tower.named_parameters()}
        self._trainable_names: set[str] | None = None
        for name, weight in tower.named_parameters():
            weight.requires_grad_(self._depth_by_name[name] > 0)

    def freeze_layers(self, tower: Tower, count: int, *, permanent: bool = False) -> None:
        """Freeze the bottom `count` layers and unfreeze the others. `layer_count + 1` also freezes the projection.

        Parameters that were frozen before the first call, or by a `permanent` call, stay frozen.
        """
        weights = dict(tower.named_parameters())
        if self._trainable_names is None:
            self._trainable_names = {name for name, weight in weights.items() if weight.requires_grad}
        for name in self._trainable_names:
            weights[name].requires_grad_(self._depth_by_name[name] > count)
        if permanent:
            self._trainable_names = None
        self.frozen_count, self._cache = min(count, self.layer_count), FeatureCache(self._cache_gb)

    def run_tower(
        self, tower: Tower, items: list[Any], keys: Sequence[Hashable] | None = None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the embeddings (items, width), and the mean token at each unfrozen intermediate depth.

        With cache `keys`, the frozen layers run only on items that are not cached.
        """
        inputs, mean_tokens, layers, cached = tower.collate_items(items), {}, tower.layers, None
        if keys and self.frozen_count and self._cache.is_enabled:
            cached = self._get_frozen_output(tower, items, inputs, keys)

        def run_layer(depth: int, forward: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
            if cached is not None and depth <= self.frozen_count:
                state = cached.to(x.dtype) if depth == self.frozen_count else x
                return state if self._tuple_padding is None else (state, *self._tuple_padding)
            output = self._configure_forward(layers[depth - 1], forward)(x, *arguments, **options)
            if depth in self.intermediate_depths and depth > self.frozen_count:
                mean_tokens[depth] = tower.pool_tokens(_get_hidden_state(output), inputs)
            return output

        with _wrap_layers(layers, run_layer):
            return tower(inputs), mean_tokens

    def _configure_forward(self, layer: nn.Module, forward: Any) -> Any:
        """Apply compilation and gradient checkpointing, which `Block` handles by itself."""
        if isinstance(layer, Block) or not torch.is_grad_enabled():
            return forward
        forward = partial(compile_function(type(layer).forward), layer) if self._config.compile else forward
        return partial(checkpoint, forward, use_reentrant=False) if self._config.recompute else forward

    @torch.no_grad()
    def _get_frozen_output(self, tower: Tower, items: list[Any], inputs: Any, keys: Sequence[Hashable]) -> Tensor:
        last_frozen = [tower.layers[self.frozen_count - 1]]

        def compute_states(indices: list[int]) -> list[Features]:
            outputs: list[Any] = []
            missing_inputs = tower.collate_items([items[index] for index in indices])
            with _wrap_layers(last_frozen, partial(_record_output, outputs, stop=True)), suppress(_StopForward):
                tower(missing_inputs)
            state = _get_hidden_state(outputs[0])
            state = state.to(get_compute_dtype(state))
            if (tokens := tower.get_valid_tokens(missing_inputs)) is not None:
                return [(rows,) for rows in tokens.unpad(state).split(tokens.lengths)]
            return [(rows,) for rows in state.chunk(len(indices))]

        (state,) = self._cache.get_or_compute(keys, compute_states, tower.device)
        return state if (tokens := tower.get_valid_tokens(inputs)) is None else tokens.pad(state)


def set_frozen_modules_to_eval(module: nn.Module) -> None:
    """Keep frozen batch norm layers from updating their running statistics."""
    weights = list(module.parameters())
    if weights and not any(weight.requires_grad for weight in weights):
        module.eval()
    elif any(True for _ in module.buffers()):
        for child in module.children():
            set_frozen_modules_to_eval(child)


@contextmanager
def _wrap_layers(layers: Sequence[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace each layer's `forward(...)` by `wrapper(depth, forward, ...)`."""
    for depth, layer in enumerate(layers, 1):
        layer.forward = partial(wrapper, depth, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _record_output(outputs: list[Any], _: int, forward: Any, *inputs: Any, stop: bool = False, **options: Any) -> Any:
    outputs.append(forward(*inputs, **options))
    if stop:
        raise _StopForward
    return outputs[-1]


def _get_hidden_state(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _find_parameter_depths(outputs: Sequence[Tensor]) -> dict[Tensor, int]:
    """Map each parameter to the 1-based index of the first output that depends on it."""
    depths, visited = {}, {None}
    for depth, output in enumerate(outputs, 1):
        stack: list[Any] = [output.grad_fn]
        while stack:
            if (node := stack.pop()) not in visited:
                visited.add(node)
                stack += [parent for parent, _ in node.next_functions]
                if hasattr(node, "variable"):
                    depths[node.variable] = depth
    return depths
