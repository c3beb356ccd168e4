"""The early-fusion vision-language model: one stack of blocks, with separate experts for image and text tokens.

Image tokens never attend to text, and a query attends to its image and to itself. So an image is encoded once, and
its keys and values serve any number of queries.
"""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from deixis_core.errors import UserError
from deixis_core.nn.attention import DenseAttention
from deixis_core.nn.block import make_norm
from deixis_core.nn.layers.linear import Linear
from deixis_core.nn.layers.standardizer import Standardizer
from deixis_core.nn.moe import Experts
from deixis_core.serialization.model_card import get_public_name
from deixis_vlm.backbone import Backbone
from deixis_vlm.config import TEACHER, FusionConfig, VlmConfig
from deixis_vlm.image_encoder import FINAL_LAYER, ImageEncoder, ImageFeatures
from deixis_vlm.position_features import POSITION_COLOR_WIDTH, compute_token_positions
from deixis_vlm.text_encoders import PAD_ID, TextEncoder
from deixis_vlm.text_features import TextFeatures, locate_tokens


class Vlm(ImageEncoder):
    """Adds a text input and text experts to `backbone`, in place.

    Every module added to the image path starts at zero, so a new VLM gives exactly its backbone's patch features.
    """

    def __init__(self, backbone: Backbone, fusion: FusionConfig, text: TextEncoder) -> None:
        aligned_head = backbone.aligned_head if fusion.text_encoder == TEACHER else None
        super().__init__(backbone.encoder, fusion, backbone.heads, aligned_head)
        encoder_config = backbone.encoder.config
        width, layers = encoder_config.width, encoder_config.layers
        if fusion.frozen_layers >= layers or max(fusion.taps, default=0) > layers:
            raise UserError(
                f"vlm.frozen_layers is {fusion.frozen_layers} and vlm.taps is {list(fusion.taps)}, "
                f"but the student has {layers} layers. Lower them."
            )
        heads = {
            name: head.config.model_copy(update={"source": get_public_name(head.config.source)})
            for name, head in backbone.heads.items()
        }
        self.config = VlmConfig(encoder=encoder_config, fusion=fusion, heads=heads, **text.get_config_fields())
        self.text = text
        for block in self.fusion_blocks:
            block.add_pool("text_experts", Experts(width, fusion.text_experts, norm=fusion.experts_norm), "text")
            if fusion.shared_experts:
                block.add_pool(
                    "shared_experts", Experts(width, fusion.shared_experts, norm=fusion.experts_norm), "image", "text"
                )
        if fusion.hints:
            self.position_color = nn.Sequential(
                Linear(POSITION_COLOR_WIDTH, width), nn.GELU(), Linear(width, width, std=0)
            )
        input_norm = Standardizer(text.width) if self.config.text_tower else nn.LayerNorm(text.width)
        self.text_projection = nn.Sequential(input_norm, Linear(text.width, width))
        self.text_norm = make_norm(encoder_config, final=True)

    @property
    def feature_widths(self) -> dict[str, int]:
        """The channel count of each feature map in `ImageFeatures.patches`, teacher heads included."""
        names = [FINAL_LAYER, *(f"layer{layer}" for layer in self.fusion.taps)]
        teacher_widths = {name: head.width for name, head in self.config.heads.items()}
        return dict.fromkeys(names, self.config.encoder.width) | teacher_widths

    def extract_image_encoder(self, blocks: Iterable[nn.Module] | None = None) -> ImageEncoder:
        """Return the image path alone, sharing this model's parameters. `blocks` replace the fusion blocks."""
        path = ImageEncoder(self.encoder, self.fusion, dict(self.heads.items()), self.aligned_head)
        path.position_color = self.position_color
        path = _copy_modules(path)
        for index, block in enumerate(blocks or (), self.fusion.frozen_layers):
            path.encoder.blocks[index] = _copy_modules(block)
        for block in path.fusion_blocks:
            block.remove_pool("text_experts")
        return path

    def encode_text(self, input_ids: Tensor) -> TextFeatures:
        """Run the text encoder on token ids of shape (B, Q, L), which are padded with `PAD_ID`."""
        lengths_BQ = (input_ids != PAD_ID).sum(2)
        states, embeddings = self.text(input_ids.flatten(0, 1))
        query_BT, position_BT = locate_tokens(lengths_BQ, int(lengths_BQ.sum(1).max()))
        image_B1 = torch.arange(len(input_ids), device=input_ids.device)[:, None]
        states_BTC = states.unflatten(0, lengths_BQ.shape)[image_B1, query_BT, position_BT]
        embeddings_BQE = None if embeddings is None else embeddings.unflatten(0, lengths_BQ.shape)
        return TextFeatures(states_BTC, lengths_BQ, embeddings_BQE)

    def fuse_text(self, images: ImageFeatures, text: TextFeatures, blocks: Iterable[nn.Module] | None = None) -> Tensor:
        """Run the text tokens through the fusion blocks, or through `blocks`, and return their states (B, T, D)."""
        query_BT, position_BT = locate_tokens(text.lengths_BQ, text.states_BTC.shape[1])
        same_query_BTT = text.get_token_mask().take_along_dim(query_BT[..., None], dim=1)
        image_BTS = same_query_BTT.new_ones(*query_BT.shape, images.keys_values[0][0].shape[1])
        pattern = DenseAttention(torch.cat([image_BTS, same_query_BTT], dim=2)[:, None])
        x_BTD = self.text_projection(text.states_BTC) + compute_token_positions(position_BT, self.config.encoder.width)
        for block, context in zip(blocks or self.fusion_blocks, images.keys_values):
            x_BTD, _ = block(x_BTD, pattern, context=context, modality="text")
        return self.text_norm(x_BTD)


def _copy_modules[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Return a copy of the module tree that shares the original's parameters."""
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
