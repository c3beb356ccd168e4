"""Compares a job with a stored one, to decide whether it may resume the stored job's work."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deixis_core.errors import UserError
from deixis_core.pretrained import hub
from deixis_core.serialization.checksums import compute_file_digest
from deixis_core.serialization.delta_checkpoint import ASSEMBLED_MODELS_CACHE
from deixis_core.serialization.disk_cache import DiskCache
from deixis_core.serialization.model_directory import ModelDirectory

_MODEL_FILE_PATTERNS = ("config.json", "*.safetensors", "*.onnx", "*.onnx.data", "tokenizer*")


@dataclass(frozen=True)
class JobIdentity:
    """Everything that determines a job's result.

    Attributes:
        settings: JSON-compatible settings, which may be nested.
        inputs: A content digest of each input, so that inputs may be moved or renamed. None if it is unknown.
    """

    settings: Mapping[str, Any]
    inputs: Mapping[str, str | None]

    def describe_difference(self, stored: "JobIdentity", ignored_keys: Collection[str] = ()) -> str | None:
        """Describe the first difference from `stored`, or return None. `ignored_keys` are dotted settings keys."""
        old, new = (dict(_flatten_settings(json.loads(json.dumps(job.settings)))) for job in (stored, self))
        for key in old | new:
            if key not in ignored_keys and old.get(key) != new.get(key):
                return f"its {key} is {old.get(key)}, not {new.get(key)}"
        for name, digest in self.inputs.items():
            # An earlier release may not have recorded this input.
            if digest and stored.inputs.get(name) not in (None, digest):
                return f"it was made with other {name}"
        return None


def compute_model_digest(directory: Path) -> str:
    """Return a digest of the config, weights and tokenizer files of a model directory."""
    return _compute_files_digest(path for pattern in _MODEL_FILE_PATTERNS for path in directory.glob(pattern))


def compute_source_digest(source: str) -> str | None:
    """Return a digest of a Deixis or third-party model, given as a path or hub id. None if it is unavailable."""
    try:
        if ModelDirectory.is_deixis_model(source):
            return compute_model_digest(ModelDirectory.open(source).path)
        directory = hub.resolve_model(source)
        # Only the required files, because other libraries may add files to the hub's cache.
        return _compute_files_digest(directory / name for name in hub.list_required_files(directory))
    except UserError:
        return None


def compute_model_cache_key(source: str) -> str | None:
    """Return what identifies a model in a cache key: a hub id itself, or the digest of a local directory."""
    return compute_source_digest(source) if Path(source).is_dir() else source


def find_assembled_model(digest: str) -> Path | None:
    """Return the cached, assembled delta checkpoint with this model digest, such as an earlier `deixis-base`."""
    directories = DiskCache(ASSEMBLED_MODELS_CACHE).directory.glob("[!.]*")
    return next((directory for directory in directories if compute_model_digest(directory) == digest), None)


def _compute_files_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted({path for path in paths if path.is_file()}):
        digest.update(bytes.fromhex(compute_file_digest(path)))
    return digest.hexdigest()[:16]


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
