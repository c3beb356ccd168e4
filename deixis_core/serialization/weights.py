"""Reading, writing and loading weights in the safetensors format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deixis_core.errors import UserError
from deixis_core.serialization import checksums
from deixis_core.serialization.files import attach_path_to_errors
from deixis_core.serialization.migrations import check_format_version, migrate_tensor_names

# Smaller tensors are copied out of a memory-mapped file. That is cheap, and unlike the file it aligns them.
_MIN_MAPPED_BYTES = 2**20


class SkipWeightInit(TorchFunctionMode):
    """A context in which new modules skip random initialization, which otherwise dominates a model's load time."""

    _INITIALIZERS = (nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_, Tensor.zero_)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `trunc_normal_` passes a generator. Its rejection sampling reads the values, so it must not be skipped.
        if func is Tensor.normal_ and "generator" not in kwargs:
            return args[0]
        if func in self._INITIALIZERS and isinstance(tensor := args[0] if args else kwargs["tensor"], nn.Parameter):
            return tensor
        return func(*args, **kwargs)


def load_weights_strictly(
    module: nn.Module, weights: Mapping[str, Tensor], source: object, *, assign: bool = False
) -> None:
    """Load a state dict. Raises UserError, naming `source`, for a missing, unexpected or misshapen tensor.

    With `assign`, large tensors are adopted without a copy, so unused parts of a memory-mapped file are never read.
    """
    expected = module.state_dict(keep_vars=assign)
    problems = [f"{name} is missing" for name in expected if name not in weights]
    problems += [f"{name} is unexpected" for name in weights if name not in expected]
    problems += [
        f"{name} has shape {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in expected.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    if problems:
        raise UserError(f"{source} does not match its config: tensor {problems[0]} ({len(problems)} in all).")
    if not assign:
        module.load_state_dict(weights)
        return
    for name, tensor in expected.items():
        # `load_state_dict(assign=True)` would untie tied weights and adopt the file's dtype.
        tensor.data = weights[name].to(tensor, copy=tensor.nbytes < _MIN_MAPPED_BYTES)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Verify a safetensors file and map it into memory. Modifying the tensors does not modify the file."""
    checksums.verify_tensor_file(path)
    return load_file(path)


def read_checkpoint_tensors(path: Path) -> dict[str, Tensor]:
    """Like `read_weights`, for a file of a run's checkpoint. Tensor names are migrated from the file's own format."""
    tensors, version = read_weights(path), checksums.read_format_version(path)
    check_format_version(version, path)
    return migrate_tensor_names(tensors, version)


def save_weights(weights: Mapping[str, Tensor], path: Path, *, with_checksum: bool = True) -> None:
    """Write a safetensors file, by default with a checksum and the format version in its metadata."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    with attach_path_to_errors(path):
        save_file(tensors, path, checksums.TENSOR_FILE_METADATA if with_checksum else None)
        if with_checksum:
            checksums.embed_checksum(path)
