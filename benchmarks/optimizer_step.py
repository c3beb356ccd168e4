"""Host time and operator count of one optimizer step: clipping, Muon, AdamW, EMA and expert load balancing.

On a GPU, the model has 63M parameters. On a CPU it has the same tensors at 1/16 of each width, so that the time is
mostly dispatch overhead, as it is for a GPU's host.
"""

import statistics
import time
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import ON_GPU, measure_seconds
from deixis_core.nn.block import Block
from deixis_core.nn.config import BlockConfig, ExpertsConfig
from deixis_core.reporting.console import print_tables
from deixis_core.training.config import TrainConfig
from deixis_core.training.engine import TrainingEngine
from deixis_core.training.task import DeviceContext, Task

DIVISOR = 1 if ON_GPU else 16
ROUNDS = 20


class ParameterTask(Task[Any]):
    """Six ViT-B blocks with experts and layer-wise decay, and 26 narrower head blocks. It has no data and no loss."""

    SHARED_ATTRIBUTES, has_static_shapes = (), True

    def __init__(self, device_context: DeviceContext) -> None:
        super().__init__()
        self.samples, self.device_context = None, device_context
        experts = ExpertsConfig(count=4, active=1, width=128 // DIVISOR)
        encoder = BlockConfig.make_standard(768 // DIVISOR, 16, 3072 // DIVISOR, bias=True, experts=experts)
        self.encoder = nn.ModuleList(Block(encoder) for _ in range(6))
        heads = (
            BlockConfig.make_standard(256 // DIVISOR, 16, 512 * (1 + n % 2) // DIVISOR, bias=True) for n in range(26)
        )
        self.head = nn.ModuleList(map(Block, heads))

    def get_pretrained_parameters(self) -> set[nn.Parameter]:
        return set(self.encoder.parameters())

    def get_parameter_depths(self) -> dict[nn.Parameter, int]:
        return {parameter: depth for depth, block in enumerate(self.encoder) for parameter in block.parameters()}

    count_loss_units = compute_losses = get_frozen_helpers = validate = finalize_model = None


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that launch kernels, that is, all but views."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[str(operator)] += not operator.is_view
        return operator(*args, **kwargs or {})


def measure_optimizer(optimizer: str) -> list[str]:
    config = TrainConfig(optimizer=optimizer, average=0.999, layer_decay=0.8)
    context = DeviceContext.from_config(config)
    task = ParameterTask(context).to(context.device)
    engine, host_seconds, total_seconds = TrainingEngine(task, config, context), [], []

    def update_weights() -> None:
        start_time = time.thread_time()
        engine.update_weights(100, 1.0)
        host_seconds.append(time.thread_time() - start_time)

    for _ in range(ROUNDS):
        for parameter in task.parameters():
            parameter.grad.normal_()
        total_seconds.append(measure_seconds(update_weights))
    with OperatorCounter() as counter:
        engine.update_weights(100, 1.0)
    sizes = [parameter.numel() for parameter in task.parameters()]
    times = (f"{1000 * statistics.median(seconds):.1f}" for seconds in (host_seconds, total_seconds))
    return [optimizer, f"{sum(sizes):,}", str(len(sizes)), str(counter.counts.total()), *times]


def main() -> None:
    header = ["optimizer", "parameters", "tensors", "operators", "host ms", "total ms"]
    print_tables([[header, *map(measure_optimizer, ("muon", "adamw"))]])


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
