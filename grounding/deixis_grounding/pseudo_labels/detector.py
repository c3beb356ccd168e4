"""OWL-ViT with a fixed vocabulary. It predicts one box for each patch, and scores every box against every noun.

Shapes: B images, S image side, N patches, K detections, V nouns, D width, E embedding width.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis_core.device import move_to_device
from deixis_core.errors import UserError
from deixis_core.pretrained import hub
from deixis_core.serialization.job_identity import compute_model_cache_key
from deixis_grounding.pseudo_labels.shards import load_text_embeddings

_PROMPTS = ("{}", "a photo of a {}.")
_MAX_DETECTIONS = 128
_TEXT_BATCH_SIZE = 256
# CLIP's activation is x * sigmoid(1.702 x), which equals silu(1.702 x) / 1.702.
_QUICK_GELU_SCALE = 1.702


class Detections(NamedTuple):
    """The highest-scoring boxes, in descending order, each with its best noun."""

    boxes_BK4: Tensor
    """x1, y1, x2, y2 as fractions of the image."""
    scores_BK: Tensor
    nouns_BK: Tensor
    max_scores_BV: Tensor
    """Each noun's highest score on any box."""


class Detector:
    def __init__(self, source: str, size: int, nouns: Sequence[str], device: torch.device, dtype: torch.dtype) -> None:
        """Load the model at `source` for images resized to `size` pixels, and embed `nouns`."""
        directory = hub.resolve_model(source)
        if hub.read_json(directory / "config.json").get("model_type") != "owlvit":
            raise UserError(
                f"The detector {source} is not an OWL-ViT model. Use one such as google/owlvit-base-patch32."
            )
        from transformers import CLIPTokenizer, OwlViTForObjectDetection

        model: Any = hub.load_pretrained(OwlViTForObjectDetection, directory, dtype=torch.float32).to(device)
        config, vision = model.config.vision_config, model.owlvit.vision_model
        if config.hidden_act != "quick_gelu":
            raise UserError(f"The detector {source} uses the activation {config.hidden_act}, not quick_gelu.")

        def embed_prompts(prompts: list[str]) -> Tensor:
            max_length = model.config.text_config.max_position_embeddings
            tokenizer = CLIPTokenizer.from_pretrained(directory)
            tokens = tokenizer(prompts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
            batches = zip(*(tokens[key].to(device).split(_TEXT_BATCH_SIZE) for key in ("input_ids", "attention_mask")))
            pooled = [
                model.owlvit.text_model(input_ids=ids, attention_mask=mask).pooler_output for ids, mask in batches
            ]
            return F.normalize(model.owlvit.text_projection(torch.cat(pooled)))

        prompts = [prompt.format(noun) for noun in nouns for prompt in _PROMPTS]
        embeddings = load_text_embeddings(compute_model_cache_key(source), prompts, embed_prompts)
        self._nouns_VE = F.normalize(embeddings.unflatten(0, (len(nouns), -1)).sum(1)).to(device, dtype)

        self._grid_side = max(1, round(size / config.patch_size))
        self._patch_size, self._head_count, self._dtype = config.patch_size, config.num_attention_heads, dtype
        side, tokens = self._grid_side * config.patch_size, torch.empty(1, self._grid_side**2 + 1, config.hidden_size)
        self._positions_1ND = vision.embeddings.interpolate_pos_encoding(tokens, side, side).to(dtype)
        self._box_bias_N4 = model.compute_box_bias(self._grid_side, self._grid_side).to(device)
        self._mean, self._std = (
            255 * move_to_device(values, device).float().view(3, 1, 1)
            for values in hub.read_pixel_statistics(directory)
        )
        # Folding the scale into the weights replaces three elementwise kernels with one.
        for layer in vision.encoder.layers:
            layer.mlp.fc1.weight *= _QUICK_GELU_SCALE
            layer.mlp.fc1.bias *= _QUICK_GELU_SCALE
            layer.mlp.fc2.weight /= _QUICK_GELU_SCALE
        # The box head stays in float32, since bfloat16 cannot resolve one pixel.
        self._vision, self._norm, self._class_head = (x.to(dtype) for x in (vision, model.layer_norm, model.class_head))
        self._box_head = model.box_head

    @torch.no_grad()
    def __call__(self, pixels_B3SS: Tensor) -> Detections:
        """Detect objects in uint8 images of any size, without waiting for the device."""
        features_BND, head = self._encode_images(pixels_B3SS), self._class_head
        cosines_BNV = F.normalize(head.dense0(features_BND), dim=2) @ self._nouns_VE.T
        scales_BN1 = F.elu(head.logit_scale(features_BND).float()) + 1
        logits_BNV = (cosines_BNV + head.logit_shift(features_BND).float()) * scales_BN1
        logits_BN, nouns_BN = logits_BNV.max(2)
        logits_BK, patches_BK = logits_BN.topk(min(_MAX_DETECTIONS, logits_BN.shape[1]))
        selected_BKD = features_BND.take_along_dim(patches_BK[..., None], dim=1).float()
        centers_BK2, sizes_BK2 = (
            (self._box_head(selected_BKD) + self._box_bias_N4[patches_BK]).sigmoid().chunk(2, dim=2)
        )
        boxes_BK4 = torch.cat([centers_BK2 - sizes_BK2 / 2, centers_BK2 + sizes_BK2 / 2], dim=2).clamp(0, 1)
        return Detections(boxes_BK4, logits_BK.sigmoid(), nouns_BN.gather(1, patches_BK), logits_BNV.amax(1).sigmoid())

    def _encode_images(self, pixels_B3SS: Tensor) -> Tensor:
        """Equals the stock `image_embedder`, with fused attention whatever the version of transformers."""
        vision, grid_side, patch_size = self._vision, self._grid_side, self._patch_size
        normalized_B3SS = ((pixels_B3SS - self._mean) / self._std).contiguous()
        resized_B3SS = F.interpolate(normalized_B3SS, grid_side * patch_size, mode="bicubic").to(self._dtype)
        patches = resized_B3SS.reshape(-1, 3, grid_side, patch_size, grid_side, patch_size).permute(0, 2, 4, 1, 3, 5)
        x_BND = F.linear(patches.flatten(3).flatten(1, 2), vision.embeddings.patch_embedding.weight.flatten(1))
        class_token_B1D = vision.embeddings.class_embedding.expand(len(x_BND), 1, -1)
        x_BND = vision.pre_layernorm(torch.cat([class_token_B1D, x_BND], dim=1) + self._positions_1ND)
        for layer in vision.encoder.layers:
            attention, normed_BND = layer.self_attn, layer.layer_norm1(x_BND)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            q, k, v = (each(normed_BND).unflatten(2, (self._head_count, -1)).transpose(1, 2) for each in projections)
            x_BND += attention.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            x_BND += layer.mlp.fc2(F.silu(layer.mlp.fc1(layer.layer_norm2(x_BND)), inplace=True))
        x_BND = vision.post_layernorm(x_BND)
        return self._norm(x_BND[:, 1:] * x_BND[:, :1])
