"""The manifest of a delta checkpoint, and its assembly into a complete model directory.

A delta checkpoint stores what was trained, and names the third-party base models that provide the rest. Each tensor
is a base plus an optional stored difference. The base is a base model's tensor, an earlier tensor of the checkpoint,
a constant or the identity. Opening a checkpoint that is already assembled does not import torch.
"""

import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import NonNegativeInt, PositiveFloat, StringConstraints, ValidationError

from deixis_core.config import Config, describe_validation_error
from deixis_core.errors import UserError
from deixis_core.pretrained import hub
from deixis_core.reporting.console import log_info
from deixis_core.serialization import migrations
from deixis_core.serialization.checksums import CHECKSUMS_FILE, compute_cache_key, compute_file_digest
from deixis_core.serialization.disk_cache import DiskCache
from deixis_core.serialization.files import read_json

if TYPE_CHECKING:
    from torch import Tensor

DELTA_MANIFEST_FILE = "thin.json"
ASSEMBLED_MODELS_CACHE = "models-v1"

FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class BaseModelRecord(Config):
    revision: str | None
    """The commit on the hub, so that a later upload changes nothing."""
    sha256: dict[FileName, str]
    shared_files: tuple[FileName, ...] = ()
    """Files that the model contains unchanged, such as the tokenizer."""


class TensorRecord(Config):
    shape: tuple[NonNegativeInt, ...]
    dtype: Literal["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    base_model: str | None = None
    base_tensor: str | None = None
    """A name from `load_base_tensors` or, without a `base_model`, an earlier tensor of this checkpoint."""
    through_bfloat16: bool = False
    """Whether `base_tensor` is rounded to bfloat16 first."""
    identity: bool = False
    constant: float = 0
    step: PositiveFloat | None = None
    """The stored difference is a multiple of this step. None means a lossless difference."""
    chunks: NonNegativeInt = 0
    """The encoded difference is split into the shards' byte tensors NAME:0, NAME:1 and so on."""

    def build_base(self, base_tensor: "Tensor | None" = None) -> "Tensor":
        """Return the tensor that the stored difference is added to."""
        import torch

        dtype = getattr(torch, self.dtype)
        if base_tensor is not None:
            return (base_tensor.bfloat16() if self.through_bfloat16 else base_tensor).to(dtype)
        if self.identity:
            return torch.eye(self.shape[0], dtype=dtype)
        return torch.full(self.shape, self.constant, dtype=dtype)


class Manifest(Config):
    base_models: dict[str, BaseModelRecord]
    shards: tuple[FileName, ...]
    tensors: dict[str, TensorRecord]


def load_base_tensors(directory: Path) -> dict[str, "Tensor"]:
    """Return a third-party model's tensors, converted to the layout of Deixis modules."""
    import torch

    from deixis_core.pretrained.text import has_text_tower, load_text_tower
    from deixis_core.pretrained.vision import load_vit
    from deixis_core.serialization.weights import SkipWeightInit

    # Building modules draws random numbers, and a seeded run must not depend on what the cache contained.
    with torch.random.fork_rng(devices=[]), SkipWeightInit():
        vit = load_vit(str(directory))
        tensors = vit.encoder.state_dict(prefix="vision.")
        if vit.pooler is not None:
            tensors |= vit.pooler.state_dict(prefix="pooler.")
        if has_text_tower(str(directory)):
            tensors |= load_text_tower(str(directory)).state_dict(prefix="text.")
    return tensors


def assemble_checkpoint(directory: Path, version: int) -> Path:
    """Return the complete model directory, in the user's cache. Only the first call needs the base models.

    The result keeps the checkpoint's format `version` and is byte-identical in every release, so its digest is stable.
    """
    files = sorted(path for path in directory.glob("[!.]*") if path.is_file())
    key = compute_cache_key([(path.name, compute_file_digest(path)) for path in files if path.name != "README.md"])

    def write_model(output_directory: Path) -> None:
        from deixis_core.serialization.weights import read_weights, save_weights

        manifest = _read_manifest(directory / DELTA_MANIFEST_FILE, version)
        stored = {name: chunk for shard in manifest.shards for name, chunk in read_weights(directory / shard).items()}
        if manifest.base_models:
            sources = ", ".join(manifest.base_models)
            log_info(f"First use of {directory.name}: assembling it from {sources}. Later uses work offline.")
        output_directory.mkdir()
        base_tensors, copied_files = {}, list(files)
        for source, record in manifest.base_models.items():
            base_directory = _fetch_base_model(source, record)
            copied_files += [base_directory / name for name in record.shared_files]
            base_tensors[source] = load_base_tensors(base_directory)
        for path in copied_files:
            if path.name not in (DELTA_MANIFEST_FILE, CHECKSUMS_FILE, *manifest.shards):
                shutil.copyfile(path, output_directory / path.name)
        try:
            weights = _decode_weights(manifest, stored, base_tensors, version)
        except (KeyError, ValueError) as error:
            raise UserError(
                f"{directory} does not match its {DELTA_MANIFEST_FILE} ({error!r}). Copy it again."
            ) from None
        save_weights(weights, output_directory / "model.safetensors", with_checksum=False)

    return DiskCache(ASSEMBLED_MODELS_CACHE).ensure_entry(key, write_model)


def _read_manifest(path: Path, version: int) -> Manifest:
    try:
        return Manifest.model_validate(migrations.migrate_manifest(read_json(path), version))
    except ValidationError as error:
        raise UserError(f"{path}: {describe_validation_error(error)}. Restore the file.") from None


def _fetch_base_model(source: str, record: BaseModelRecord) -> Path:
    directory = hub.resolve_model(source, revision=record.revision)
    if (names := _find_mismatched_files(directory, record)) and hub.is_hub_id(source):
        directory = hub.download_snapshot(source, record.revision, names, force=True)
    if names := _find_mismatched_files(directory, record):
        raise UserError(
            f"{directory / names[0]} is not the file of {source} that the model was trained with: it is missing, or "
            "its SHA-256 differs. Restore the original file."
        )
    return directory


def _find_mismatched_files(directory: Path, record: BaseModelRecord) -> list[str]:
    digests = {name: compute_file_digest(directory / name) for name in record.sha256 if (directory / name).is_file()}
    return [name for name, expected in record.sha256.items() if digests.get(name) != expected]


def _decode_weights(
    manifest: Manifest,
    stored: Mapping[str, "Tensor"],
    base_tensors: Mapping[str, Mapping[str, "Tensor"]],
    version: int,
) -> dict[str, "Tensor"]:
    import torch

    from deixis_core.serialization.tensor_codec import decode_tensor

    def decode_record(name: str, record: TensorRecord, parent: "Future[Tensor] | None") -> "Tensor":
        base_tensor = parent.result() if parent else None
        if record.base_model is not None:
            base_tensor = base_tensors[record.base_model][str(record.base_tensor)]
        base = record.build_base(base_tensor)
        if version < migrations.FORMAT_VERSION:
            return migrations.decode_format_2_tensor(name, base, stored)
        content = b"".join(stored[f"{name}:{index}"].numpy().tobytes() for index in range(record.chunks))
        return decode_tensor(content, base, record.step)

    futures: dict[str, Future[Tensor]] = {}
    # The pool starts tasks in order, so a task only ever waits for one that has started.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for name, record in manifest.tensors.items():
            parent = futures[record.base_tensor] if record.base_tensor and not record.base_model else None
            futures[name] = pool.submit(decode_record, name, record, parent)
    weights, addresses = {}, set()
    for name, future in futures.items():
        # safetensors rejects tensors that share memory.
        tensor = future.result()
        weights[name] = tensor.clone() if tensor.data_ptr() in addresses else tensor
        addresses.add(tensor.data_ptr())
    return weights
