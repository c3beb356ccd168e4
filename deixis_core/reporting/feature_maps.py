"""Visualizations of patch features and expert routing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from deixis_core.nn.encoder import Encoder
from deixis_core.nn.moe import Experts

_PANEL_SIDE = 320
_CAPTION_HEIGHT = 22


def find_image_experts(encoder: Encoder) -> dict[int, Experts]:
    """Return the first pool of image experts of each layer that has one, keyed by the 1-based layer number."""
    pools: dict[int, Experts] = {}
    for layer, block in enumerate(encoder.blocks, 1):
        for name, module in block.named_modules():
            if isinstance(module, Experts) and not name.endswith("text_experts"):
                pools.setdefault(layer, module)
    return pools


@contextmanager
def record_expert_routes(encoder: Encoder) -> Iterator[dict[int, np.ndarray]]:
    """Yield a dict that the next forward pass fills with each token's top expert, keyed by 1-based layer number."""
    routes: dict[int, np.ndarray] = {}

    def record_routes(layer: int, experts: Experts, inputs: tuple[torch.Tensor, ...]) -> None:
        indices_Tk, weights_Tk = experts.route_tokens(inputs[0].flatten(0, -2))
        routes.setdefault(layer, indices_Tk.gather(1, weights_Tk.argmax(1, keepdim=True))[:, 0].cpu().numpy())

    hooks = [
        pool.register_forward_pre_hook(partial(record_routes, layer))
        for layer, pool in find_image_experts(encoder).items()
    ]
    try:
        yield routes
    finally:
        for hook in hooks:
            hook.remove()


def render_pca_map(patches_YXC: np.ndarray) -> Image.Image:
    """Render the first three principal components of (rows, columns, channels) features as RGB, one pixel per patch."""
    features_PC = torch.nn.functional.normalize(torch.from_numpy(patches_YXC).flatten(0, 1).float())
    features_PC = features_PC - features_PC.mean(0)
    if len(features_PC) < features_PC.shape[1]:
        components_P3 = torch.linalg.eigh(features_PC @ features_PC.T).eigenvectors.flip(1)[:, :3]
    else:
        components_P3 = features_PC @ torch.linalg.eigh(features_PC.T @ features_PC).eigenvectors.flip(1)[:, :3]
    # An eigenvector's sign is arbitrary. Fix it by the skewness, so that the colors are reproducible.
    components_P3 = (
        components_P3 * components_P3.pow(3).sum(0).sign() / components_P3.square().mean(0).sqrt().clamp(min=1e-9)
    )
    colors_P3 = torch.nn.functional.pad(torch.sigmoid(1.5 * components_P3), (0, 3 - components_P3.shape[1]))
    return Image.fromarray((255 * colors_P3).byte().view(*patches_YXC.shape[:2], 3).numpy())


def render_side_by_side(pixels: np.ndarray, maps: Mapping[str, Image.Image]) -> Image.Image:
    """Render an RGB image of shape (height, width, 3) with its captioned feature maps to the right of it."""
    scale = _PANEL_SIDE / max(pixels.shape[:2])
    width, height = (max(1, round(side * scale)) for side in pixels.shape[1::-1])
    panels = {"": Image.fromarray(pixels).resize((width, height))}
    panels |= {
        name: feature_map.resize((width, height), Image.Resampling.NEAREST) for name, feature_map in maps.items()
    }
    canvas = Image.new("RGB", ((width + 4) * len(panels) - 4, height + _CAPTION_HEIGHT), "white")
    for index, (name, panel) in enumerate(panels.items()):
        canvas.paste(panel, ((width + 4) * index, _CAPTION_HEIGHT))
        ImageDraw.Draw(canvas).text(((width + 4) * index + 2, 2), name, fill="black", font=ImageFont.load_default(15))
    return canvas
