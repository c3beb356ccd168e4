"""dino.txt, which aligns DINOv3's features with text: a text tower, and two blocks on top of the image tokens."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from deixis_core.data.packing import ImagePack
from deixis_core.errors import UserError
from deixis_core.nn.block import Block
from deixis_core.nn.config import BlockConfig, TextTowerConfig
from deixis_core.nn.encoder import TokenLayout
from deixis_core.pretrained.text import TextTower
from deixis_core.pretrained.vision import VitFeatures, pop_block_weights
from deixis_core.serialization.weights import SkipWeightInit, load_weights_strictly
from deixis_distill.heads import concat_class_and_mean
from deixis_distill.importer import read_state_dict
from deixis_distill.open_clip_models import import_open_clip

_HEAD_WIDTH = 64
# Maps the checkpoint's block key names, in both the text tower and the image head, to those of `pop_block_weights`.
_KEY_RENAMES = {
    r"attention_norm": "norm1",
    r"ffn_norm": "norm2",
    r"attn\.": "attention.",
    r"\.proj\.": ".o_proj.",
    r"mlp\.w1": "mlp.gate_proj",
    r"mlp\.w2|feed_forward\.fc1": "mlp.up_proj",
    r"mlp\.w3|feed_forward\.fc2": "mlp.down_proj",
    r"ls(\d)\.gamma": r"layer_scale\1.lambda1",
}


class DinoTxt(nn.Module):
    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__()
        weights = {name: tensor.float() for name, tensor in read_state_dict(path).items()}
        try:
            self._text = _build_text_tower(weights, path)
            config, layers, image_weights = _read_blocks(weights, "visual_model.head")
        except KeyError as error:
            raise UserError(f"{path} lacks {error}. Give dino.txt's vision_head_and_text_encoder file.") from None
        with SkipWeightInit():
            self.blocks = nn.ModuleList(Block(config) for _ in range(layers))
        self.norm, self.image_width = nn.LayerNorm(config.width), config.width
        load_weights_strictly(nn.ModuleDict({"blocks": self.blocks, "norm": self.norm}), image_weights, path)
        self.to(device).eval()

    def forward(self, texts: Sequence[str]) -> Tensor:
        """Return unit text embeddings of shape (texts, width), on the CPU."""
        tokenize = import_open_clip("dino.txt's tokenizer").tokenize
        return self._text.embed_in_batches(tokenize(list(texts), self._text.config.length))

    @torch.no_grad()
    def embed_images(self, features: VitFeatures, pack: ImagePack) -> Tensor:
        """Run the image head on DINOv3 tokens, and return its class token and mean patch, as (images, 2 x width)."""
        prefix_BRC = torch.cat([features.summary_BC[:, None], features.registers_BRC], dim=1)
        layout = TokenLayout(pack, prefix_BRC.shape[1])
        per_image = zip(prefix_BRC, features.patches_PC.split(pack.patches.lengths))
        x_TC = torch.cat([part for pair in per_image for part in pair]).float()
        for block in self.blocks:
            x_TC, _ = block(x_TC, layout.pattern)
        return concat_class_and_mean(self.norm(x_TC), layout)


def _build_text_tower(weights: dict[str, Tensor], origin: Path) -> TextTower:
    block, layers, converted = _read_blocks(weights, "text_model.backbone")
    converted["token_table"] = weights["text_model.backbone.token_embedding.weight"]
    converted["position_table"] = weights["text_model.backbone.positional_embedding"]
    converted["head.weight"] = weights["text_model.head.linear_projection.weight"]
    converted["head.bias"] = torch.zeros(len(converted["head.weight"]))
    config = TextTowerConfig(
        **block.model_dump(),
        layers=layers,
        vocabulary=len(converted["token_table"]),
        length=len(converted["position_table"]),
        embedding_width=len(converted["head.bias"]),
    )
    with SkipWeightInit():
        tower = TextTower(config, causal=True)
    load_weights_strictly(tower, converted, origin)
    return tower


def _read_blocks(weights: dict[str, Tensor], prefix: str) -> tuple[BlockConfig, int, dict[str, Tensor]]:
    """Return the config, count and converted weights (with the final norm) of the blocks under `prefix`."""
    final_norm = {f"norm.{kind}": weights[f"{prefix}.ln_final.{kind}"] for kind in ("weight", "bias")}
    source = _rename_block_weights(weights, f"{prefix}.blocks.")
    width, hidden_width = source["0.mlp.down_proj.weight"].shape
    activation = "swiglu" if "0.mlp.gate_proj.weight" in source else "gelu"
    config = BlockConfig.make_standard(width, _HEAD_WIDTH, hidden_width, bias=True, activation=activation)
    layers = len({name.split(".")[0] for name in source})
    return config, layers, pop_block_weights(source, config, layers) | final_norm


def _rename_block_weights(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        if not name.startswith(prefix):
            continue
        name = name.removeprefix(prefix)
        for pattern, replacement in _KEY_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if ".qkv." in name:
            renamed |= {name.replace("qkv", f"{part}_proj"): third for part, third in zip("qkv", tensor.chunk(3))}
        else:
            renamed[name] = tensor
    return renamed
