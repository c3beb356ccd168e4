"""Encodes a state dict as the files of a delta checkpoint."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from deixis_core.errors import UserError
from deixis_core.pretrained import hub
from deixis_core.pretrained.vision import CLASS_NAME_BY_MODEL_TYPE
from deixis_core.reporting.console import log_info
from deixis_core.serialization import tensor_codec as codec
from deixis_core.serialization.checksums import compute_file_digest
from deixis_core.serialization.delta_checkpoint import (
    DELTA_MANIFEST_FILE,
    BaseModelRecord,
    Manifest,
    TensorRecord,
    load_base_tensors,
)
from deixis_core.serialization.files import read_json

MAX_FILE_BYTES = 15_000_000
# By default, newly trained tensors are lossless up to this total size, and are otherwise rounded to about the
# precision of bfloat16.
MAX_LOSSLESS_BYTES = 100_000_000
DEFAULT_MAX_ERROR = 0.002

_MIN_ROUNDED_VALUES = 2**14
_CHUNKS_PER_FILE = 32
# An upper bound on an entry of a safetensors header (apart from the tensor's name) or of checksums.json.
_HEADER_ENTRY_BYTES = 100
# A tensor is a useful base if the difference from it has at most this norm, relative to the tensor's own.
_MAX_BASE_DISTANCE = 0.9


def encode_delta_checkpoint(
    weights: Mapping[str, Tensor],
    files: Mapping[str, bytes],
    base_models: Sequence[str],
    max_error: float | None = None,
    max_bytes: int | None = None,
) -> dict[str, bytes]:
    """Return the files of a delta checkpoint, except for config.json.

    A tensor that was decoded from a delta checkpoint is always reproduced exactly, whatever `max_error` is.

    Args:
        weights: The model's state dict.
        files: The model's other files. Those that a base model provides are left out.
        base_models: Hub ids of the pretrained ViTs whose tensors need not be stored.
        max_error: The bound on each tensor's rounding error, relative to its norm. 0 is lossless. None is lossless
            unless the model has a base model and over MAX_LOSSLESS_BYTES of newly trained tensors.
        max_bytes: If the files are larger than this in total, `max_error` is raised until they fit.
    """
    if max_error and not codec.MIN_ERROR_BOUND <= max_error <= codec.MAX_ERROR_BOUND:
        raise UserError(
            f"max_error must be 0 or between {codec.MIN_ERROR_BOUND} and {codec.MAX_ERROR_BOUND}, not {max_error}."
        )
    directories = {source: hub.resolve_model(source) for source in base_models}
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    reproduced = _Encoder(weights)
    for source, directory in directories.items():
        for name, tensor in load_base_tensors(directory).items():
            reproduced.add_base(tensor, base_model=source, base_tensor=name)
    reproduced.encode_reproducible_tensors()
    used_sources = {record.base_model for record in reproduced.records.values()}
    roundable = [tensor for tensor in reproduced.pending.values() if _is_roundable(tensor)]
    if max_error is None:
        is_too_large = sum(tensor.nbytes for tensor in roundable) > MAX_LOSSLESS_BYTES
        max_error = DEFAULT_MAX_ERROR if is_too_large and used_sources - {None} else 0

    while True:
        encoder = reproduced.copy()
        encoder.encode_remaining_tensors(max_error)
        output = _build_files(encoder, files, directories)
        size = sum(len(content) + _HEADER_ENTRY_BYTES for content in output.values())
        if max_bytes is None or size <= max_bytes:
            if max_error and roundable:
                log_info(f"The largest trained tensors are rounded, each by at most {max_error:.2%} of its norm.")
            return output
        if max_error >= codec.MAX_ERROR_BOUND or not roundable:
            raise UserError(
                f"At its smallest, the delta checkpoint is {(size - max_bytes) / 1e6:.2f} MB over the limit."
            )
        # Doubling the error saves at most one bit per value.
        excess_bits = 8 * (size - max_bytes) / sum(tensor.numel() for tensor in roundable)
        max_error = float(
            np.clip(1.05 * max_error * 2 ** min(excess_bits, 8), codec.MIN_ERROR_BOUND, codec.MAX_ERROR_BOUND)
        )


def find_base_models(sources: Iterable[str], weights: Mapping[str, Tensor]) -> list[str]:
    """Return those of a model card's `sources` that are ViTs on the hub and have the width of a block in `weights`.

    Cached models are preferred. If none of them matches, the others' configs are downloaded.
    """
    shapes = {tuple(tensor.shape) for tensor in weights.values()}

    def is_matching(snapshot: Path) -> bool:
        config = read_json(snapshot / "config.json") if (snapshot / "config.json").exists() else {}
        # SigLIP's config omits a `hidden_size` that equals its default.
        width = config.get("vision_config", config).get("hidden_size", 768)
        return config.get("model_type") in CLASS_NAME_BY_MODEL_TYPE and (3 * width, width) in shapes

    snapshots = {source: hub.find_cached_snapshot(source) for source in sources if hub.is_hub_id(source)}
    if matches := [source for source, snapshot in snapshots.items() if snapshot and is_matching(snapshot)]:
        return matches
    for source in (source for source, snapshot in snapshots.items() if snapshot is None):
        with suppress(UserError):
            if is_matching(hub.download_snapshot(source, patterns=["config.json"])):
                matches.append(source)
    return matches


@dataclass(frozen=True)
class _Base:
    """A candidate base: its fields of `TensorRecord`, its values, and a float32 sample of them."""

    fields: dict[str, Any]
    tensor: Tensor
    sample: Tensor


@dataclass(frozen=True)
class _EncodedTensor:
    record: TensorRecord
    content: bytes = b""
    decoded: Tensor | None = None
    """The decoded tensor, if it differs from its base."""


class _Encoder:
    """Moves tensors from `pending` to `records` and `contents`. An encoded tensor becomes a base for later ones."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.pending = dict(weights)
        self.records: dict[str, TensorRecord] = {}
        self.contents: dict[str, bytes] = {}
        self._bases_by_shape: defaultdict[torch.Size, tuple[_Base, ...]] = defaultdict(tuple)

    def copy(self) -> "_Encoder":
        encoder = _Encoder(self.pending)
        encoder.records, encoder.contents = dict(self.records), dict(self.contents)
        encoder._bases_by_shape = self._bases_by_shape.copy()
        return encoder

    def add_base(self, tensor: Tensor, **fields: Any) -> None:
        self._bases_by_shape[tensor.shape] += (_Base(fields, tensor, codec.sample_values(tensor).float()),)

    def encode_reproducible_tensors(self) -> None:
        """Encode the tensors that equal a base or lie on a grid around one."""
        encode_batch = partial(self._encode_in_parallel, self._find_exact_encoding)
        # Copies wait for their original, so that they are not stored twice.
        while encode_batch(self._list_independent()) or encode_batch(list(self.pending)):
            pass

    def encode_remaining_tensors(self, max_error: float) -> None:
        while self.pending:
            self._encode_in_parallel(partial(self._encode_difference, max_error=max_error), self._list_independent())

    def _encode_in_parallel(self, encode: Any, names: list[str]) -> bool:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            results = list(pool.map(encode, [self.pending[name] for name in names]))
        for name, encoded in zip(names, results):
            if encoded is not None:
                del self.pending[name]
                self.records[name], self.contents[name] = encoded.record, encoded.content
                if encoded.decoded is not None:
                    self.add_base(encoded.decoded, base_tensor=name)
        return any(results)

    def _list_independent(self) -> list[str]:
        """Return the pending tensors that are not a near copy of an earlier pending tensor."""
        names, samples_by_shape = [], defaultdict[torch.Size, list[Tensor]](list)
        for name, tensor in self.pending.items():
            sample, earlier = codec.sample_values(tensor).float(), samples_by_shape[tensor.shape]
            base_distance = next((distance for distance, _ in self._rank_bases(tensor)), 1.0)
            if not min(_compute_distances(sample, earlier), default=math.inf) < _MAX_BASE_DISTANCE * base_distance:
                names.append(name)
                earlier.append(sample)
        return names

    def _rank_bases(self, tensor: Tensor) -> list[tuple[float, _Base]]:
        """Return the bases that are nearer to `tensor` than zero is, with their relative distances, nearest first."""
        bases = self._bases_by_shape.get(tensor.shape, ())
        distances = _compute_distances(codec.sample_values(tensor).float(), [base.sample for base in bases])
        return sorted(
            ((distance, base) for distance, base in zip(distances, bases) if distance < 1), key=lambda x: x[0]
        )

    def _find_exact_encoding(self, tensor: Tensor) -> _EncodedTensor | None:
        first_value = float(tensor.flatten()[0]) if tensor.numel() else 0.0
        sample, bases = codec.sample_values(tensor).float(), [base for _, base in self._rank_bases(tensor)]
        candidates: list[tuple[dict[str, Any], Tensor | None]] = []
        for base in bases:
            if torch.equal(sample, base.sample):
                candidates.append((base.fields, base.tensor))
            elif torch.equal(sample, base.sample.bfloat16().float()):
                candidates.append((base.fields | {"through_bfloat16": True}, base.tensor))
        if abs(first_value) < 2**24 and (sample == first_value).all():
            candidates.append(({"constant": first_value}, None))
        if first_value == 1 and tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1]:
            candidates.append(({"identity": True}, None))
        for fields, base_tensor in candidates:
            record = _make_record(tensor, fields)
            if np.array_equal(codec.view_as_integers(record.build_base(base_tensor)), codec.view_as_integers(tensor)):
                return _EncodedTensor(record)
        for base_or_zero in [*bases, None] if _is_roundable(tensor) else ():
            record, base_values = _build_base(tensor, base_or_zero)
            if (step := codec.find_step(tensor, base_values)) is not None:
                content = codec.encode_tensor(tensor, base_values, step)
                return _EncodedTensor(record.model_copy(update={"step": step}), content, tensor)
        return None

    def _encode_difference(self, tensor: Tensor, max_error: float) -> _EncodedTensor:
        nearest = next((base for distance, base in self._rank_bases(tensor) if distance < _MAX_BASE_DISTANCE), None)
        record, base_values = _build_base(tensor, nearest)
        step = codec.choose_step(tensor, base_values, max_error) if max_error and _is_roundable(tensor) else None
        content = codec.encode_tensor(tensor, base_values, step)
        decoded = tensor if step is None else codec.decode_tensor(content, base_values, step)
        return _EncodedTensor(record.model_copy(update={"step": step}), content, decoded)


def _is_roundable(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.dim() >= 2 and tensor.numel() >= _MIN_ROUNDED_VALUES


def _compute_distances(sample: Tensor, others: Sequence[Tensor]) -> list[float]:
    if not others:
        return []
    return ((torch.stack(list(others)) - sample).norm(dim=1) / sample.norm().clamp(min=1e-30)).tolist()


def _make_record(tensor: Tensor, fields: Mapping[str, Any]) -> TensorRecord:
    return TensorRecord.model_validate({"shape": tensor.shape, "dtype": str(tensor.dtype).split(".")[1], **fields})


def _build_base(tensor: Tensor, base: _Base | None) -> tuple[TensorRecord, Tensor]:
    record = _make_record(tensor, base.fields if base else {})
    return record, record.build_base(base.tensor if base else None)


def _build_files(encoder: _Encoder, files: Mapping[str, bytes], directories: Mapping[str, Path]) -> dict[str, bytes]:
    used_sources = {record.base_model for record in encoder.records.values()}
    base_models = {
        source: _describe_base_model(directory, files)
        for source, directory in directories.items()
        if source in used_sources
    }
    chunks, records, chunk_bytes = dict[str, np.ndarray](), {}, MAX_FILE_BYTES // _CHUNKS_PER_FILE
    for name, record in encoder.records.items():
        content = np.frombuffer(encoder.contents[name], np.uint8)
        starts = range(0, len(content), chunk_bytes)
        chunks |= {f"{name}:{index}": content[start : start + chunk_bytes] for index, start in enumerate(starts)}
        records[name] = record.model_copy(update={"chunks": len(starts)})
    shards = {
        f"trained-{number}.safetensors": safetensors.numpy.save(shard)
        for number, shard in enumerate(_split_into_shards(chunks), 1)
    }
    manifest = Manifest(base_models=base_models, shards=tuple(shards), tensors=records)
    shared_files = {name for record in base_models.values() for name in record.shared_files}
    own_files = {name: content for name, content in files.items() if name not in shared_files}
    return own_files | shards | {DELTA_MANIFEST_FILE: manifest.model_dump_json(exclude_defaults=True).encode()}


def _describe_base_model(directory: Path, files: Mapping[str, bytes]) -> BaseModelRecord:
    sha256 = {name: compute_file_digest(directory / name) for name in hub.list_required_files(directory)}
    return BaseModelRecord(
        revision=directory.name if re.fullmatch(r"[0-9a-f]{40}", directory.name) else None,
        sha256=sha256,
        shared_files=tuple(name for name in sha256 if name in files and files[name] == (directory / name).read_bytes()),
    )


def _split_into_shards(chunks: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    shard, shard_bytes = dict[str, np.ndarray](), 0
    for name, chunk in chunks.items():
        size = chunk.nbytes + len(name.encode()) + _HEADER_ENTRY_BYTES
        if shard_bytes + size > MAX_FILE_BYTES:
            yield shard
            shard, shard_bytes = {}, 0
        shard[name] = chunk
        shard_bytes += size
    yield shard
