"""torch.compile with dynamic leading dimensions and static widths."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# One function serves the student, each teacher and each modality, in training and in validation.
_RECOMPILE_LIMIT = 64


@cache
def compile_function(function: Callable[..., Any], dynamic_dims: int = 1) -> Callable[..., Any]:
    """Compile `function` so that the first `dynamic_dims` sizes of its tensor arguments vary without recompilation."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _RECOMPILE_LIMIT)
    compiled = torch.compile(function, dynamic=False)

    def call_compiled(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, list(range(dynamic_dims)))
        return compiled(*arguments)

    return call_compiled
