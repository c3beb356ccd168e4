"""A small task with static shapes: collated batches in two image sizes, dropout, experts, and text with a context."""

from typing import NamedTuple

import torch
from torch import nn

from deixis_core.nn.attention import DenseAttention
from deixis_core.nn.block import Block
from deixis_core.nn.config import EncoderConfig, ExpertsConfig
from deixis_core.nn.encoder import Encoder
from deixis_core.training.config import TrainConfig
from deixis_core.training.engine import TrainingEngine
from deixis_core.training.task import DeviceContext, Task

CONFIG = EncoderConfig.make_standard(
    32,
    16,
    48,
    layers=2,
    dense_layers=1,
    patch_size=4,
    positions="learned",
    experts=ExpertsConfig(count=3, active=1, width=16),
)


class Batch(NamedTuple):
    pixel_values: torch.Tensor
    text: torch.Tensor
    key_mask: torch.Tensor
    targets: torch.Tensor
    tokens: int = 1


class Batches:
    chunk, batch_size = 1, 3

    def __len__(self):
        return 20

    def load(self, position, rng):
        generator, side = torch.Generator().manual_seed(position), (8, 12)[position // 3 % 2]
        pixel_values = torch.randint(256, (3, 3, side, side), dtype=torch.uint8, generator=generator)
        key_count = CONFIG.prefix_tokens + (side // 4) ** 2 + 4
        key_mask = torch.arange(key_count) < key_count - torch.randint(4, (3, 1, 1, 1), generator=generator)
        text, targets = torch.randn(2, 3, 4, 32, generator=generator)
        return Batch(pixel_values, text, key_mask, targets)


class StaticTask(Task):
    title, SHARED_ATTRIBUTES, has_static_shapes = "Static", (), True

    def __init__(self, device_context, dropout):
        super().__init__()
        self.samples, self.device_context = Batches(), device_context
        self.encoder, self.decoder, self.dropout = Encoder(CONFIG), Block(CONFIG), nn.Dropout(dropout)
        for parameter in self.parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))

    def count_loss_units(self, samples):
        return {"tokens": sum(int(batch.key_mask.sum()) for batch in samples)}

    def prepare_inputs(self, samples):
        (batch,) = samples
        return Batch(*(tensor.to(self.device_context.device) for tensor in batch[:4]))

    def compute_losses(self, inputs, loss_scales):
        x = self.encoder.embed_batch(inputs.pixel_values)
        for block in self.encoder.blocks:
            x, context = block(x, DenseAttention())
        text, _ = self.decoder(self.dropout(inputs.text), DenseAttention(inputs.key_mask), context=context)
        errors = (text - inputs.targets).square().sum() + self.encoder.norm(x).sin().sum()
        return {"loss": errors * loss_scales["tokens"]}

    def get_frozen_helpers(self):
        return []

    def get_pretrained_parameters(self):
        return set(self.encoder.parameters())

    def validate(self):
        return {"loss": float(self([self.samples.load(99, None)])["loss"])}

    def finalize_model(self):
        return self


def make_engine(dropout=0.2, **keys):
    config = TrainConfig(**{"optimizer": "muon", "average": 0.5, "precision": "fp32", "lr": 0.003} | keys)
    context = DeviceContext.from_config(config)
    task = StaticTask(context, dropout).to(context.device)
    return task, TrainingEngine(task, config, context)


def run_steps(task, engine, steps, positions=(0, 1)):
    """Train with a validation after every fourth step, and return all metrics, scores and final weights."""
    results = []
    for step in range(1, steps + 1):
        packs = [[task.samples.load(2 * step + position, None)] for position in positions]
        results.append(engine.run_step(packs, step, 1 / step))
        if step % 4 == 0:
            with engine.use_eval_weights() as eval_task, torch.no_grad():
                results.append(eval_task.validate())
    with engine.use_eval_weights() as eval_task:
        return results, {name: tensor.cpu() for name, tensor in eval_task.state_dict().items()}
