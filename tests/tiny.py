"""Tiny randomly initialized models of the real classes, and small inputs."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from deixis_core.data.packing import ImagePack
from deixis_core.nn.config import EncoderConfig

VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGENET_NORMALIZATION = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
SIGLIP_NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
WORDS = "the a photo of red green blue yellow purple white circle square triangle cross left right person"
ENCODER = {"width": 32, "layers": 2, "heads": 2, "head_width": 16, "experts": {"count": 4, "active": 2, "width": 16}}
FUSION = {
    "text_experts": {"count": 3, "active": 2, "width": 16},
    "shared_experts": {"count": 2, "active": 1, "width": 8},
}
HEAD = {"width": 32, "layers": 1, "candidates": 5, "mask_width": 8}
_REGION_HEAD = {
    "kind": "regions",
    "candidates": 16,
    "training_candidates": 8,
    "shortlist": 4,
    "layers": 3,
    "mask_layers": 2,
    "neck_layers": 1,
    "neck_blocks": 1,
    "refiners": ["votes", "samples"],
    "embeds_patches": True,
    "fuses_boxes": True,
    "exemplars": True,
}
REGIONS = {
    "head": _REGION_HEAD,
    "vlm": {"text_encoder": "teacher", "frozen_layers": 1, "taps": [1], "shared_experts": None, "hints": False},
    "resolution": {"max_pixels": 64**2, "square": True},
    "train": {"pretrained_lr_scale": 0},
    "crop": 0.5,
    "variants": 4,
    "redraws": True,
    "prior_share": 0.3,
}


def perturb_weights(module, std=0.1):
    """Add noise to every parameter, because zero-initialized layers would hide most bugs."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * std)
    return module


def make_encoder_config(**changes):
    return EncoderConfig(**{**ENCODER, "patch_size": 4, **changes})


def make_images(grids, patch_size=4, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 256, (r * patch_size, c * patch_size, 3), dtype=np.uint8) for r, c in grids]


def make_image_pack(grids, patch_size=4, seed=0):
    return ImagePack.from_images(make_images(grids, patch_size, seed), patch_size)


def make_stock_vit(family):
    import transformers as t

    wide = {**VIT, "intermediate_size": 64}
    text = {**wide, "vocab_size": 32, "bos_token_id": 2, "eos_token_id": 3}
    dinov2 = {**VIT, "patch_size": 14, "image_size": 70}
    make = {
        "dinov2": lambda: t.Dinov2Model(t.Dinov2Config(**dinov2)),
        "dinov2-swiglu": lambda: t.Dinov2Model(t.Dinov2Config(**dinov2, use_swiglu_ffn=True)),
        "dinov2-registers": lambda: t.Dinov2WithRegistersModel(t.Dinov2WithRegistersConfig(**dinov2)),
        "dinov3": lambda: t.DINOv3ViTModel(t.DINOv3ViTConfig(**wide, num_register_tokens=4)),
        "dinov3-gated": lambda: t.DINOv3ViTModel(t.DINOv3ViTConfig(**wide, use_gated_mlp=True, hidden_act="silu")),
        "siglip": lambda: t.SiglipModel(t.SiglipConfig(vision_config={**wide, "image_size": 64}, text_config=text)),
        "siglip2-naflex": lambda: t.Siglip2Model(
            t.Siglip2Config(vision_config={**wide, "num_patches": 16}, text_config=text)
        ),
    }
    torch.manual_seed(0)
    return perturb_weights(make[family]()).eval()


def save_vit(family, directory):
    model = make_stock_vit(family)
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(
        json.dumps(SIGLIP_NORMALIZATION if "siglip" in family else IMAGENET_NORMALIZATION)
    )
    if "siglip" in family:
        save_tokenizer(directory)
    return model


def save_sam(directory):
    """Save a SAM 2 with high predicted IoU and sharp logits, so that some of its masks pass the region filters."""
    import transformers

    stages = {"embed_dim_per_stage": [8, 16, 32, 64], "num_attention_heads_per_stage": [1, 1, 2, 2]}
    backbone = {"hidden_size": 8, "blocks_per_stage": [1, 1, 2, 1], "global_attention_blocks": [3], **stages}
    config = transformers.Sam2Config(
        vision_config={
            "backbone_config": transformers.Sam2HieraDetConfig(**backbone),
            "backbone_channel_list": [64, 32, 16, 8],
            "fpn_hidden_size": 32,
        },
        prompt_encoder_config={"hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
    )
    torch.manual_seed(0)
    model = perturb_weights(transformers.Sam2Model(config)).eval()
    with torch.no_grad():
        model.mask_decoder.iou_prediction_head.proj_out.bias += 3
        for hypernetwork in model.mask_decoder.output_hypernetworks_mlps:
            hypernetwork.proj_out.weight *= -3000
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(IMAGENET_NORMALIZATION))
    return model


def save_owlvit(directory):
    """Save an OWL-ViT with a character-level tokenizer, whose scores are high enough to give regions."""
    import transformers

    characters = "abcdefghijklmnopqrstuvwxyz-."
    tokens = [*characters, *(f"{character}</w>" for character in characters), "<|startoftext|>", "<|endoftext|>"]
    tower = VIT | {"intermediate_size": 32}
    text = tower | {"vocab_size": len(tokens), "max_position_embeddings": 32, "bos_token_id": 56, "eos_token_id": 57}
    vision = tower | {"image_size": 64, "patch_size": 16}
    torch.manual_seed(0)
    config = transformers.OwlViTConfig(
        text_config=text, vision_config=vision, projection_dim=32, initializer_factor=0.02
    )
    model = perturb_weights(transformers.OwlViTForObjectDetection(config)).eval()
    model.save_pretrained(directory)
    transformers.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, []).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(IMAGENET_NORMALIZATION))
    return model


def save_tokenizer(directory):
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS.split()])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(
        json.dumps({"pad_token": "[PAD]", "tokenizer_class": "PreTrainedTokenizerFast"})
    )


def save_bert(directory):
    import transformers

    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**VIT, intermediate_size=64, vocab_size=32)).eval()
    model.save_pretrained(directory)
    save_tokenizer(directory)
    return model


def save_all(directory):
    for family in ("siglip", "siglip2-naflex", "dinov2-registers", "dinov3"):
        save_vit(family, directory / family)
    save_sam(directory / "sam")
    save_owlvit(directory / "owlvit")
    save_bert(directory / "bert")


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
