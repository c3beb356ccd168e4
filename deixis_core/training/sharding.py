"""FSDP2, and conversion between sharded and full tensors."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from deixis_core.nn.block import Block
from deixis_core.training import distributed


def shard_model(model: nn.Module, device: torch.device) -> None:
    """Shard the trainable parameters over all ranks, in place. Frozen parameters stay replicated."""
    from torch.distributed import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # A block's keys and values are views of one projection, and are never modified in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPBlock\) returned a view")
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
    blocks = [block for block in model.modules() if isinstance(block, Block) and not set(block.parameters()) <= frozen]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, ignored_params=frozen)


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the unsharded tensor. If `tensor` is sharded, every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's shard as a plain tensor that shares its memory."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def shard_like(tensor: Tensor, reference: Any) -> Tensor:
    """Move a full tensor to the device of `reference` and, if their shapes are equal, shard it in the same way."""
    tensor = tensor.to(reference.device)
    if not hasattr(reference, "placements") or tensor.shape != reference.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, reference.device_mesh, reference.placements, src_data_rank=None)
