"""The interface of image and text towers, whichever library implements them."""

import re
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor, nn

from deixis_core.nn.ragged import Ragged

_LAYER_NAME = re.compile(r"(.*\.)?(blocks|resblocks|layers?|layer\d)\.\d+")


class Tower(nn.Module, ABC):
    def __init__(self, spec: Any, network: nn.Module) -> None:
        super().__init__()
        self.spec, self.is_pretrained = spec, False
        self.network: Any = network

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def layers(self) -> list[nn.Module]:
        """The residual blocks, from the bottom up."""
        named = {name: module for name, module in self.network.named_modules() if _LAYER_NAME.fullmatch(name)}
        return [module for name, module in named.items() if not any(name.startswith(f"{outer}.") for outer in named)]

    @property
    def projection(self) -> nn.Linear | None:
        """The final linear layer, if calibration can fit it."""
        return None

    def get_head_layers(self) -> list[nn.Linear]:
        """Return the layers that calibration fits."""
        return [self.projection] if self.projection else []

    @abstractmethod
    def collate_items(self, items: list[Any]) -> Any:
        """Convert pixel arrays or strings to the argument of `forward`, on the tower's device."""

    @abstractmethod
    def make_example(self) -> Any:
        """Return a placeholder item."""

    def get_valid_tokens(self, inputs: Any) -> Ragged | None:
        """Return each item's number of non-padding tokens, or None if no token is masked."""
        return None

    def pool_tokens(self, hidden: Tensor, inputs: Any) -> Tensor:
        """Average a layer's output over tokens or pixels, to shape (items, width)."""
        if (tokens := self.get_valid_tokens(inputs)) is not None:
            return (hidden * tokens.valid[..., None]).sum(1) / tokens.sizes[:, None]
        return hidden.mean((2, 3)) if hidden.dim() == 4 else hidden.reshape(len(inputs), -1, hidden.shape[-1]).mean(1)

    def train(self, mode: bool = True) -> Self:
        """Keep transformers models in eval mode: the targets are noise-free, so dropout only hinders the fit."""
        super().train(mode)
        if hasattr(self.network, "main_input_name"):
            self.network.eval()
        return self
