"""Small random CLIP teachers on the real classes, tiny towers, and captions for generated scenes."""

import json

import open_clip
import timm
import tiny
import torch
import transformers
from safetensors.torch import save_file

WIDE = {**tiny.VIT, "num_hidden_layers": 3, "intermediate_size": 64}
TEXT = {"width": 32, "heads": 2, "layers": 3, "context_length": 12}
TIMM_VIT = {"embed_dim": 32, "depth": 3, "num_heads": 2}
OPEN_CLIP = {
    "open-clip": {
        "quick_gelu": True,
        "vision_cfg": {"image_size": 48, "patch_size": 16, "width": 32, "head_width": 16, "layers": 3},
        "text_cfg": TEXT,
    },
    "open-siglip": {
        "custom_text": True,
        "init_logit_bias": -10,
        "vision_cfg": {
            "image_size": 48,
            "timm_model_name": "vit_base_patch16_siglip_224",
            "timm_pool": "map",
            "timm_proj": "none",
            "timm_model_kwargs": TIMM_VIT | {"img_size": 48},
        },
        "text_cfg": TEXT
        | {"vocab_size": 32, "hf_tokenizer_name": "some/name", "tokenizer_kwargs": {"clean": "canonicalize"}}
        | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
    },
}


def save_all(directory):
    torch.manual_seed(0)
    for name, settings in OPEN_CLIP.items():
        (directory / name).mkdir()
        options = {key: value for key, value in settings.items() if key != "custom_text"}
        model = (open_clip.CustomTextCLIP if "custom_text" in settings else open_clip.CLIP)(32, **options)
        save_file(tiny.perturb_weights(model).state_dict(), directory / name / "open_clip_model.safetensors")
        preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"} if "siglip" in name else {}
        config = {"model_cfg": {"embed_dim": 32, **settings}, "preprocess_cfg": preprocessing}
        (directory / name / "open_clip_config.json").write_text(json.dumps(config))
    tiny.save_tokenizer(directory / "open-siglip")

    words = {**WIDE, "vocab_size": 32, "bos_token_id": 2, "eos_token_id": 3, "max_position_embeddings": 12}
    config = transformers.CLIPConfig(
        vision_config={**WIDE, "image_size": 48, "patch_size": 16}, text_config=words, projection_dim=24
    )
    tiny.perturb_weights(transformers.CLIPModel(config)).save_pretrained(directory / "clip")
    (directory / "clip/preprocessor_config.json").write_text(json.dumps(tiny.IMAGENET_NORMALIZATION))
    tiny.save_tokenizer(directory / "clip")

    for name, arguments in {"test_resnet": {}, "vit_tiny_patch16_224": TIMM_VIT}.items():
        (directory / name).mkdir()
        model = tiny.perturb_weights(timm.create_model(name, **arguments))
        save_file(model.state_dict(), directory / name / "model.safetensors")
        config = {"architecture": name, "model_args": arguments, "pretrained_cfg": model.pretrained_cfg}
        (directory / name / "config.json").write_text(json.dumps(config))


def write_captions(scenes, path):
    words = tiny.WORDS.split()
    rows = [
        {"image": str(image_path), "text": " ".join(words[n % 7 : n % 7 + 2 + n % 5] + words[n // 7 + 9 :][:1])}
        for n, image_path in enumerate(sorted((scenes / "train").iterdir()))
    ]
    return tiny.write_json_lines(path, rows)
