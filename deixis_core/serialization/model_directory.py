"""Model directories: config.json, model.safetensors and any further files. They contain no pickle and no teacher.

An export has ONNX graphs instead of model.safetensors and runs without torch, so torch is imported only for weights.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from deixis_core.config import Config, describe_validation_error
from deixis_core.errors import UserError
from deixis_core.pretrained import hub
from deixis_core.serialization import migrations
from deixis_core.serialization.checksums import verify_checksums, write_checksums
from deixis_core.serialization.delta_checkpoint import DELTA_MANIFEST_FILE, assemble_checkpoint
from deixis_core.serialization.files import is_empty_directory, read_json, write_atomically

if TYPE_CHECKING:
    from torch import Tensor

# The model's location within a model directory, a run, or a pipeline's run (the last stage first).
_MODEL_SUBDIRECTORIES = (".", "model", "grounder/model", "student/model")


@dataclass(frozen=True)
class ModelDirectory:
    """An opened model directory.

    Attributes:
        path: The directory. For a delta checkpoint, the assembled directory in the cache.
        kind: "grounder", "student" or "clip".
        settings: The model's config, migrated to the current format.
        is_export: Whether it contains ONNX graphs instead of weights.
        format_version: The format of the files on disk.
    """

    path: Path
    kind: str
    settings: dict[str, Any]
    is_export: bool = False
    format_version: int = migrations.FORMAT_VERSION

    @classmethod
    def open(cls, source: str | Path, kind: str | None = None) -> "ModelDirectory":
        """Open a model directory, a run, a bundled model or a hub id. With `kind`, require that kind of model."""
        root = hub.resolve_model(source, check_for_updates=True)
        models = [cls._read_config(path) for path in _find_config_files(root)]
        if not models or (kind != "student" and (root / "grounder").is_dir() and models[0].kind != "grounder"):
            raise UserError(
                f"{source} holds no finished model. Give a model or run directory; finish a run with --resume."
            )
        model = next((model for model in models if kind in (None, model.kind)), None)
        if model is None:
            raise UserError(
                f"{source} holds a {models[0].kind}, but this needs a {kind}. Train one with `deixis train`."
            )
        verify_checksums(model.path)
        if (model.path / DELTA_MANIFEST_FILE).exists():
            return replace(model, path=assemble_checkpoint(model.path, model.format_version))
        return model

    @staticmethod
    def is_deixis_model(source: str | Path) -> bool:
        """Return whether `source` was written by Deixis rather than by another library."""
        return any("format_version" in read_json(path) for path in _find_config_files(hub.resolve_model(source)))

    @classmethod
    def _read_config(cls, path: Path) -> "ModelDirectory":
        settings = read_json(path)
        version, kind = settings.pop("format_version", None), settings.pop("kind", None)
        if not isinstance(version, int) or kind is None:
            raise UserError(f"{path.parent} is not a Deixis model. Give a directory that `deixis train` wrote.")
        migrations.check_format_version(version, path.parent)
        is_export = settings.pop("is_export", False)
        try:
            settings = migrations.migrate_model_config(settings, version, kind)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not a valid config of format {version} ({error!r}). Restore it.") from None
        return cls(path.parent, kind, settings, is_export, version)

    def parse_config[ConfigT: Config](self, config_class: type[ConfigT], key: str | None = None) -> ConfigT:
        """Validate the config, or with `key` one of its sections, as `config_class`."""
        try:
            return config_class.model_validate(self.settings.get(key, {}) if key else self.settings)
        except ValidationError as error:
            problem = describe_validation_error(error)
            raise UserError(f"{self.path / 'config.json'}: {problem}. Restore the file.") from None

    def check_has_weights(self) -> None:
        """Raise UserError if this is an export."""
        if self.is_export:
            raise UserError(f"{self.path} is an export, which can only predict. Give the model that it was made from.")

    def load_weights(self) -> dict[str, "Tensor"]:
        """Return the verified, memory-mapped state dict, with the current tensor names."""
        from deixis_core.serialization.weights import read_weights

        self.check_has_weights()
        weights = read_weights(self.path / "model.safetensors")
        return migrations.migrate_tensor_names(weights, self.format_version, self.kind)


def _find_config_files(root: Path) -> list[Path]:
    return [path for name in _MODEL_SUBDIRECTORIES if (path := root / name / "config.json").is_file()]


def check_output_is_empty(path: Path) -> None:
    """Raise UserError unless `path` is absent or an empty directory."""
    if path.exists() and not is_empty_directory(path):
        raise UserError(f"{path} is not empty. Choose a new directory.")


def save_model(
    path: Path, kind: str, config: Config, weights: Mapping[str, "Tensor"] | None, files: Mapping[str, bytes]
) -> None:
    """Write a model directory atomically. For a delta checkpoint, `weights` is None and `files` has the shards."""
    from deixis_core.serialization.weights import save_weights

    check_output_is_empty(path)
    with write_atomically(path) as staging_path:
        staging_path.mkdir()
        write_config(staging_path, kind, config)
        if weights is not None:
            save_weights(weights, staging_path / "model.safetensors")
        for name, content in files.items():
            (staging_path / name).write_bytes(content)
        if names := files.keys() - {"README.md"}:
            write_checksums(staging_path, names)


def write_config(directory: Path, kind: str, config: Config, **extra_keys: Any) -> None:
    """Write config.json in the current format."""
    header = {"format_version": migrations.FORMAT_VERSION, "kind": kind, **extra_keys}
    content = json.dumps(header | config.model_dump(mode="json"), indent=2)
    (directory / "config.json").write_text(content + "\n", encoding="utf-8")
