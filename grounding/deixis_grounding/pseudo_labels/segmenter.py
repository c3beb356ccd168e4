"""SAM 2 with box prompts, at a lower resolution than its own 1024 pixels.

Shapes: B images, K boxes, S image side, s mask side, which is a quarter of the model's input side.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from deixis_core.device import move_to_device
from deixis_core.errors import UserError
from deixis_core.pretrained import hub

_STRIDE = 16
# The decoder copies an image's features for every prompt. This many feature cells are decoded at once.
_CPU_CHUNK_CELLS, _GPU_CHUNK_CELLS = 2**13, 2**18
# cuDNN plans each new shape anew, so attention avoids it, and a GPU's chunks are padded to one size.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Segmenter:
    def __init__(self, source: str, side: int, device: torch.device, dtype: torch.dtype) -> None:
        """Load the model at `source` for images resized to `side` pixels."""
        directory = hub.resolve_model(source)
        if hub.read_json(directory / "config.json").get("model_type") not in ("sam2", "sam2_video"):
            raise UserError(f"The segmenter {source} is not a SAM 2 model. Use one such as facebook/sam2.1-hiera-tiny.")
        from transformers import Sam2Model

        model: Any = hub.load_pretrained(Sam2Model, directory, dtype=torch.float32).to(device)
        # The image counts as the top left corner of SAM's full-size input, so that position embeddings keep their
        # scale. At 320 pixels this gives five points more mask IoU than stretching them over the image.
        grid_side = side // _STRIDE
        self._positions = model.get_image_wide_positional_embeddings()[..., :grid_side, :grid_side].to(dtype)
        # The prompt encoder stays in float32, since bfloat16 cannot resolve one pixel.
        self._prompt_encoder, self._side, self._dtype = model.prompt_encoder, side, dtype
        self._prompt_encoder.image_embedding_size = (grid_side, grid_side)
        self._no_memory = model.no_memory_embedding.view(1, -1, 1, 1).to(dtype)
        self._encoder, self._decoder = model.vision_encoder.to(dtype), model.mask_decoder.to(dtype)
        self._chunk_size = max(1, (_CPU_CHUNK_CELLS if device.type == "cpu" else _GPU_CHUNK_CELLS) // grid_side**2)
        self._mean, self._std = (
            255 * move_to_device(values, device).float().view(3, 1, 1)
            for values in hub.read_pixel_statistics(directory)
        )

    @torch.no_grad()
    def __call__(self, pixels_B3SS: Tensor, boxes_K4: Tensor, image_indices_K: Tensor) -> tuple[Tensor, Tensor]:
        """Return each box's mask logits (K, s, s) and predicted IoU (K,), without waiting for the device.

        Args:
            pixels_B3SS: Images of any size, with values from 0 to 255.
            boxes_K4: x1, y1, x2, y2 as fractions of the image that `image_indices_K` gives.
        """
        normalized_B3SS = ((pixels_B3SS - self._mean) / self._std).contiguous()
        resized_B3SS = F.interpolate(normalized_B3SS, self._side, mode="bicubic").to(self._dtype)
        sparse, dense = self._prompt_encoder(None, None, boxes_K4[:, None] * self._side - 0.5, None)
        count, logits, ious = len(boxes_K4), [], []
        padded_count = count if boxes_K4.is_cpu else count + -count % self._chunk_size
        with sdpa_kernel(_ATTENTION_BACKENDS):
            fine, middle, coarse = self._encoder(resized_B3SS, return_dict=True).fpn_hidden_states
            features = (self._decoder.conv_s0(fine), self._decoder.conv_s1(middle), coarse + self._no_memory)
            for chunk in (
                torch.arange(padded_count, device=boxes_K4.device).clamp(max=count - 1).split(self._chunk_size)
            ):
                fine, middle, coarse = (level[image_indices_K[chunk]] for level in features)
                chunk_logits, chunk_ious, *_ = self._decoder(
                    image_embeddings=coarse,
                    image_positional_embeddings=self._positions.expand_as(coarse),
                    sparse_prompt_embeddings=sparse[chunk].to(self._dtype),
                    dense_prompt_embeddings=dense[:1].to(self._dtype),
                    multimask_output=False,
                    high_resolution_features=[fine, middle],
                )
                logits.append(chunk_logits[:, 0, 0])
                ious.append(chunk_ious[:, 0, 0])
        return torch.cat(logits)[:count].float(), torch.cat(ious)[:count].float()
