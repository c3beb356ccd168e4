"""Exports a CLIP student to a directory that open_clip loads as `local-dir:DIRECTORY`."""

import json
from pathlib import Path

from deixis_core.errors import UserError
from deixis_core.serialization.files import write_atomically
from deixis_core.serialization.weights import save_weights
from deixis_distill.clip.model import TOKENIZER_FILE, Clip


def export_open_clip(model: Clip, output_directory: Path) -> None:
    image, text = model.config.image, model.config.text
    if image.kind != "open_clip" or text.kind != "open_clip":
        raise UserError(
            "open_clip has no class for this model's towers. Train with image.timm and text.transformer, as "
            "clip/one-gpu does, or truncate a teacher that is in open_clip's format."
        )
    settings = {"embed_dim": model.config.width, "custom_text": True, **image.settings, **text.settings}
    # open_clip has a single quick_gelu setting for both towers, which timm towers ignore.
    is_native = not settings["vision_cfg"].get("timm_model_name")
    if is_native and bool(image.settings.get("quick_gelu")) != bool(text.settings.get("quick_gelu")):
        raise UserError("Only one tower uses QuickGELU, which open_clip cannot represent. Set teacher_layers for both.")
    settings["quick_gelu"] = bool(text.settings.get("quick_gelu"))
    preprocessing = image.model_dump(include={"mean", "std", "resize_mode", "interpolation"})
    files = {"open_clip_config.json": json.dumps({"model_cfg": settings, "preprocess_cfg": preprocessing}, indent=2)}
    if (tokenizer := model.text.tokenizer) is not None:
        tokenizer_config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": tokenizer.id_to_token(text.pad_id),
        }
        files |= {TOKENIZER_FILE: tokenizer.to_str(), "tokenizer_config.json": json.dumps(tokenizer_config)}
    weights = model.image.network.state_dict(prefix="visual.") | model.text.network.state_dict(prefix="text.")
    with write_atomically(output_directory) as directory:
        directory.mkdir()
        save_weights(weights | {"logit_scale": model.logit_scale[0]}, directory / "open_clip_model.safetensors")
        for name, content in files.items():
            (directory / name).write_text(content, encoding="utf-8")
