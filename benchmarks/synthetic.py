"""Synthetic inputs for benchmarks: randomly initialized stock models and generated images."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from benchmarks.timing import DEVICE


def build_paper_teachers(directory: Path, depth_divisor: int = 1) -> dict[str, Any]:
    """Return random DINOv3 ViT-L and SigLIP2 So400m NaFlex models, and save each under its name in `directory`."""
    import transformers as t

    large = {"hidden_size": 1024, "num_hidden_layers": 24 // depth_divisor, "intermediate_size": 4096}
    so400m = {"hidden_size": 1152, "num_hidden_layers": 27 // depth_divisor, "intermediate_size": 4304}
    with DEVICE:
        teachers = {
            "dinov3": t.DINOv3ViTModel(t.DINOv3ViTConfig(**large, num_attention_heads=16, num_register_tokens=4)),
            "siglip2": t.Siglip2VisionModel(t.Siglip2VisionConfig(**so400m, num_attention_heads=16)),
        }
    for name, model in teachers.items():
        model.eval().requires_grad_(False).save_pretrained(directory / name)
        statistics = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (directory / name / "preprocessor_config.json").write_text(json.dumps(statistics))
    return teachers


@torch.no_grad()
def fill_zeros(model: nn.Module) -> None:
    """Randomize zero-initialized layers, which would hide numerical differences and run faster on a GPU."""
    for weight in model.parameters():
        if not weight.any():
            weight.normal_(std=0.01)


def generate_image(size: tuple[int, int], seed: int) -> Image.Image:
    """Return multi-scale noise, whose JPEG is about as large as a real photograph's."""
    rng = np.random.default_rng(seed)
    layers = []
    for cell in (64, 8, 2):
        noise = rng.integers(0, 256, (size[1] // cell + 2, size[0] // cell + 2, 3), dtype=np.uint8)
        layers.append(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR))
    return Image.blend(Image.blend(layers[0], layers[1], 0.2), layers[2], 0.08)


def write_images(directory: Path, count: int, side: int) -> Path:
    """Write `count` JPEGs of about `side` squared pixels, with common camera aspect ratios."""
    directory.mkdir(parents=True)

    def write_image(index: int) -> None:
        aspect_root = (4 / 3, 3 / 2, 3 / 4, 1, 16 / 9, 2 / 3)[index % 6] ** 0.5
        generate_image((round(side * aspect_root), round(side / aspect_root)), index).save(
            directory / f"{index:06d}.jpg", quality=90
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_image, range(count)))
    return directory


def write_siglip_base(directory: Path) -> Path:
    """Save a random SigLIP2-base with both towers and a word-level tokenizer."""
    import transformers as t
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    from deixis_grounding.expressions.flipping import list_known_words

    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *sorted(list_known_words())])}
    with DEVICE:
        t.SiglipModel(t.SiglipConfig(text_config={"vocab_size": len(vocabulary)})).save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return directory
