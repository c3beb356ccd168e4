"""Reads and builds open_clip and timm models. A timm model is represented as an open_clip image tower."""

from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from deixis_core.errors import UserError
from deixis_core.extras import require_extra
from deixis_core.serialization.files import read_json
from deixis_core.serialization.weights import read_weights

TRUNK_PREFIX = "visual.trunk."
_PLACEHOLDER_TOWERS = {
    "vision_cfg": {"width": 8, "head_width": 8, "layers": 1, "patch_size": 1, "image_size": 1},
    "text_cfg": {"width": 8, "heads": 1, "layers": 1, "vocab_size": 2},
}


class UnsupportedTowerError(UserError):
    """open_clip or timm cannot build the tower that a config describes."""


class OpenClipCheckpoint(NamedTuple):
    """A model's `model_cfg`, `preprocess_cfg` and state dict, with open_clip's key names."""

    settings: dict[str, Any]
    preprocessing: dict[str, Any]
    weights: dict[str, Tensor]

    def get_weights(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): weight for name, weight in self.weights.items() if name.startswith(prefix)}


def import_open_clip(feature: str = "An open_clip or timm model") -> ModuleType:
    """Return the open_clip module, or raise a UserError saying that `feature` needs the `clip` extra."""
    with require_extra("clip", feature):
        import open_clip
    return open_clip


def import_timm(feature: str = "A timm model") -> ModuleType:
    with require_extra("clip", feature):
        import timm
    return timm


def read_open_clip(directory: Path) -> OpenClipCheckpoint | None:
    """Read an open_clip model. Return None if `directory` has another format."""
    config_path, weights_path = directory / "open_clip_config.json", directory / "open_clip_model.safetensors"
    if not config_path.exists() or not weights_path.exists():
        return None
    open_clip, config = import_open_clip(), read_json(config_path)
    defaults = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD}
    weights = open_clip.model.convert_to_custom_text_state_dict(read_weights(weights_path))
    return OpenClipCheckpoint(config["model_cfg"], defaults | config.get("preprocess_cfg", {}), weights)


def read_timm(directory: Path) -> OpenClipCheckpoint | None:
    """Read a timm model without its classifier. Return None if `directory` has another format."""
    config, path = read_json(directory / "config.json"), directory / "model.safetensors"
    if "pretrained_cfg" not in config:
        return None
    if not path.exists():
        raise UserError(f"{path} is missing. Only safetensors files are read: convert the weights.")
    arguments = config.get("model_args", {}) | {key: config[key] for key in config.keys() & {"global_pool"}}
    classifiers = config["pretrained_cfg"].get("classifier") or "head"
    dropped = tuple(f"{name}." for name in ([classifiers] if isinstance(classifiers, str) else classifiers))
    weights = {TRUNK_PREFIX + name: x for name, x in read_weights(path).items() if not name.startswith(dropped)}
    vision = add_timm_arguments(make_timm_config(config["architecture"]), **arguments)
    return OpenClipCheckpoint({"vision_cfg": vision}, config["pretrained_cfg"], weights)


def make_timm_config(name: str) -> dict[str, Any]:
    """Return the `vision_cfg` of a timm model with its own pooling, followed by a linear projection."""
    return {"timm_model_name": name, "timm_pool": "", "timm_proj": "linear", "timm_proj_bias": True}


def add_timm_arguments(vision: dict[str, Any], /, **arguments: Any) -> dict[str, Any]:
    """Return a copy of a `vision_cfg` with further keyword arguments for `timm.create_model`."""
    merged = (vision.get("timm_model_kwargs") or {}) | arguments
    return vision | {"timm_model_kwargs": merged} if merged else vision


def build_open_clip(width: int, settings: dict[str, Any]) -> Any:
    """Build an open_clip model with random weights and embeddings of `width`, without any download.

    `settings` is a `model_cfg`. A tower that it omits is replaced by a minimal placeholder.
    """
    open_clip = import_open_clip()
    vision, text = ({**settings.get(key, placeholder)} for key, placeholder in _PLACEHOLDER_TOWERS.items())
    if name := text.get("hf_model_name"):
        raise UnsupportedTowerError(f"The text tower wraps the transformers model {name}. Choose a model without one.")
    if name := vision.get("timm_model_name"):
        if ":" in name or not import_timm().is_model(name):
            raise UnsupportedTowerError(f"timm has no model {name}. Choose another, or upgrade timm.")
        # These arguments would make timm open a file or a repository that an untrusted config names.
        arguments = vision.get("timm_model_kwargs") or {}
        safe = {key: value for key, value in arguments.items() if not key.startswith(("pretrained", "checkpoint"))}
        vision |= {"timm_model_kwargs": safe, "timm_model_pretrained": False, "timm_drop_path": None}
    try:
        return open_clip.CustomTextCLIP(width, vision | {"patch_dropout": 0.0}, text, settings.get("quick_gelu", False))
    except TypeError as error:
        raise UnsupportedTowerError(f"open_clip cannot build this tower ({error}). Choose another.") from None
