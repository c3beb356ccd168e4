"""Converts SigLIP, SigLIP2, DINOv2 and DINOv3 ViTs to `Encoder`, so that they run on packed images."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deixis_core.data.packing import ImagePack
from deixis_core.device import make_autocast
from deixis_core.errors import UserError
from deixis_core.nn.config import BlockConfig, EncoderConfig, ExpertsConfig, PoolerConfig
from deixis_core.nn.encoder import Encoder
from deixis_core.nn.layers.linear import cast_linear_layers
from deixis_core.nn.pooler import Pooler
from deixis_core.pretrained import hub
from deixis_core.serialization.files import read_json
from deixis_core.serialization.weights import load_weights_strictly

CLASS_NAME_BY_MODEL_TYPE = {
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
    "siglip": "SiglipVisionModel",
    "siglip_vision_model": "SiglipVisionModel",
    "siglip2": "Siglip2VisionModel",
    "siglip2_vision_model": "Siglip2VisionModel",
}
# Weight names differ between model families and between releases of transformers.
_WEIGHT_NAME_RULES = {
    r"^vision_model\.": "",
    r"^(encoder\.|model\.)?layers?\.": "",
    r"self_attn": "attention",
    r"attention\.attention\.(q|k|v)(?:uery|ey|alue)": r"attention.\1_proj",
    r"(?<=\d\.)attention\.(output\.dense|out_proj)": "attention.o_proj",
    r"(?<=\d\.)mlp\.(fc1|weights_in|gate_up_proj)": "mlp.up_proj",
    r"(?<=\d\.)mlp\.(fc2|weights_out)": "mlp.down_proj",
    r"layer_norm(?=\d)": "norm",
    r"patch_embedding(s\.projection|s)?\.": "patch_embedding.",
    r"position_embedding\.weight": "position_embeddings",
    r"^(post_|final_)?layer_?norm": "norm",
}
_ACTIVATIONS = {(False, "gelu"): "gelu", (False, "gelu_pytorch_tanh"): "gelu_tanh", (True, "silu"): "swiglu"}


class VitFeatures(NamedTuple):
    """The class token or pooled output of B images, their P patch features, and R register tokens per image."""

    summary_BC: Tensor
    patches_PC: Tensor
    registers_BRC: Tensor


@dataclass
class PretrainedVit:
    """A frozen ViT. It is not an nn.Module, so no parent module can set it to training mode or checkpoint it."""

    source: str
    encoder: Encoder
    pooler: Pooler | None
    dtype: torch.dtype = torch.float32

    @property
    def model(self) -> nn.Module:
        return self.encoder

    @property
    def width(self) -> int:
        return self.encoder.config.width

    @property
    def patch_size(self) -> int:
        return self.encoder.config.patch_size

    def to_frozen(self, device: torch.device, dtype: torch.dtype) -> "PretrainedVit":
        """Return a copy on `device` whose linear layers are stored in `dtype`."""
        encoder = cast_linear_layers(self.encoder.to(device), dtype)
        return PretrainedVit(self.source, encoder, self.pooler and self.pooler.to(device), dtype)

    @torch.no_grad()
    def __call__(self, pack: ImagePack) -> VitFeatures:
        layout = self.encoder.make_layout(pack)
        with make_autocast(pack.device, self.dtype):
            x_TD = self.encoder(layout)
            prefix_BRD = layout.select_prefix(x_TD)
            summary_BD = prefix_BRD[:, 0] if self.pooler is None else self.pooler(x_TD, layout.tokens)
        return VitFeatures(*(x.to(self.dtype) for x in (summary_BD, layout.select_patches(x_TD), prefix_BRD[:, 1:])))


def load_vit(
    source: str, experts: ExpertsConfig | None = None, dense_layers: int = 0, *, experts_norm: bool = True
) -> PretrainedVit:
    """Load a pretrained ViT in float32.

    Args:
        source: A hub id or a directory.
        experts: Experts to add to the blocks. Their output is zero-initialized, so the features do not change.
        dense_layers: The number of bottom blocks that get no experts.
        experts_norm: Whether the experts normalize their input.
    """
    directory = hub.resolve_model(source)
    model_type = read_json(directory / "config.json").get("model_type")
    if model_type not in CLASS_NAME_BY_MODEL_TYPE:
        raise UserError(f"{source} is a {model_type} model. Give a SigLIP, SigLIP2, DINOv2 or DINOv3 ViT.")
    import transformers

    model = hub.load_pretrained(
        getattr(transformers, CLASS_NAME_BY_MODEL_TYPE[model_type]), directory, dtype=torch.float32
    )
    weights = {normalize_weight_name(name): tensor for name, tensor in model.state_dict().items()}
    mean, std = hub.read_pixel_statistics(directory)
    overrides = {"pixel_mean": mean, "pixel_std": std, "experts": experts, "dense_layers": dense_layers}
    overrides["experts_norm"] = experts_norm and experts is not None
    settings = read_block_settings(model.config, weights) | _read_encoder_settings(model.config, weights)
    encoder = Encoder(EncoderConfig(**settings | overrides))
    pooler = _pop_pooler(model.config, weights, source)

    initialized = {
        name: tensor for name, tensor in encoder.state_dict().items() if re.search(r"\.experts\.|^rotary", name)
    }
    converted = _pop_embeddings_and_norm(weights, encoder.config)
    converted |= pop_block_weights(weights, encoder.config, encoder.config.layers, encoder.config.positions == "axial")
    # Any tensor that remains in `weights` is reported as unexpected.
    load_weights_strictly(encoder, initialized | converted | weights, source)
    return PretrainedVit(source, encoder, pooler)


def normalize_weight_name(name: str) -> str:
    """Map a transformers weight name to one spelling for all supported models."""
    for pattern, replacement in _WEIGHT_NAME_RULES.items():
        name = re.sub(pattern, replacement, name)
    return name


def read_block_settings(config: Any, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return the `BlockConfig` fields and layer count for a transformers `config` and its normalized `weights`."""
    activation = (getattr(config, "use_gated_mlp", False), config.hidden_act)
    if getattr(config, "use_swiglu_ffn", False):
        activation = (True, "silu")
    if activation not in _ACTIVATIONS:
        raise UserError(f"{config.name_or_path} uses the activation {config.hidden_act}. Choose another model.")
    return {
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "head_width": config.hidden_size // config.num_attention_heads,
        "dense_width": weights["0.mlp.down_proj.weight"].shape[1],
        "activation": _ACTIVATIONS[activation],
        "norm": "layer",
        "norm_eps": config.layer_norm_eps,
        "bias": True,
        "qk_norm": False,
        "sinks": False,
        "experts": None,
    }


def _read_encoder_settings(config: Any, weights: dict[str, Tensor]) -> dict[str, Any]:
    settings = {
        "patch_size": config.patch_size,
        "class_token": "embeddings.cls_token" in weights,
        "registers": getattr(config, "num_register_tokens", 0),
    }
    if config.model_type == "dinov3_vit":
        base = (getattr(config, "rope_parameters", None) or {}).get("rope_theta") or config.rope_theta
        return settings | {"positions": "axial", "rotary_base": base}
    return settings | {
        "positions": "learned",
        "position_grid": int(weights["embeddings.position_embeddings"].shape[-2] ** 0.5),
        "position_resize": "bilinear" if config.model_type == "siglip2_vision_model" else "bicubic",
        "position_antialias": config.model_type in ("dinov2_with_registers", "siglip2_vision_model"),
    }


def _pop_pooler(config: Any, weights: dict[str, Tensor], source: str) -> Pooler | None:
    if "embeddings.cls_token" in weights:
        return None
    heads, hidden_width, eps = config.num_attention_heads, config.intermediate_size, config.layer_norm_eps
    pooler = Pooler(config.hidden_size, PoolerConfig(heads=heads, hidden_width=hidden_width, norm_eps=eps))
    load_weights_strictly(
        pooler, {n.removeprefix("head."): weights.pop(n) for n in list(weights) if n.startswith("head.")}, source
    )
    return pooler


def _pop_embeddings_and_norm(weights: dict[str, Tensor], config: EncoderConfig) -> dict[str, Tensor]:
    weights.pop("embeddings.mask_token", None)
    no_tokens = torch.zeros(1, 0, config.width)
    class_token, registers = (
        weights.pop(f"embeddings.{name}", no_tokens)[0] for name in ("cls_token", "register_tokens")
    )
    projection = weights.pop("embeddings.patch_embedding.weight")
    converted = {
        "patch_projection.weight": projection.permute(0, 2, 3, 1).flatten(1) if projection.dim() == 4 else projection,
        "patch_projection.bias": weights.pop("embeddings.patch_embedding.bias"),
        "norm.weight": weights.pop("norm.weight"),
        "norm.bias": weights.pop("norm.bias"),
    }
    if config.positions == "learned":
        table = weights.pop("embeddings.position_embeddings").flatten(0, -2)
        class_token = class_token + table[: len(class_token)]
        converted["position_table"] = table[len(class_token) :].unflatten(0, (config.position_grid, -1))
    return converted | {"prefix": torch.cat([class_token, registers])}


def pop_block_weights(
    weights: dict[str, Tensor], config: BlockConfig, layers: int, has_split_rope: bool = False
) -> dict[str, Tensor]:
    """Remove the weights of `layers` blocks from normalized `weights`, and return them as a state dict of `Block`s.

    `has_split_rope` says that the source's RoPE rotates channel i of a head with channel i + d/2, as DINOv3's does.
    """
    blocks = (_pop_block(weights, layer, config, has_split_rope) for layer in range(layers))
    return {f"blocks.{layer}.{name}": weight for layer, block in enumerate(blocks) for name, weight in block.items()}


def _pop_block(weights: dict[str, Tensor], layer: int, config: BlockConfig, has_split_rope: bool) -> dict[str, Tensor]:
    def pop_linear(name: str) -> Tensor:
        """Return the weight with the bias as its last column, so that both are permuted and scaled together."""
        weight = weights.pop(f"{layer}.{name}.weight")
        return torch.column_stack([weight, weights.pop(f"{layer}.{name}.bias", weight.new_zeros(len(weight)))])

    q, k, v = (pop_linear(f"attention.{part}_proj") for part in "qkv")
    if has_split_rope:
        # Our RoPE rotates adjacent channels.
        q, k = (x.unflatten(0, (config.heads, 2, -1)).transpose(1, 2).flatten(0, 2) for x in (q, k))
    gate = [pop_linear("mlp.gate_proj")] if f"{layer}.mlp.gate_proj.weight" in weights else []
    scale1, scale2 = (weights.pop(f"{layer}.layer_scale{n}.lambda1", torch.ones(config.width)) for n in (1, 2))
    linears = {
        "attention.qkv": torch.cat([q, k, v]),
        "attention.out": pop_linear("attention.o_proj") * scale1[:, None],
        "pools.dense.up": torch.cat([*gate, pop_linear("mlp.up_proj")]),
        "pools.dense.down": pop_linear("mlp.down_proj") * scale2[:, None],
    }
    converted = {f"{name}.weight": linear[:, :-1] for name, linear in linears.items()}
    converted |= {f"{name}.bias": linear[:, -1] for name, linear in linears.items()}
    for target_name, source_name in (("attention_norm", "norm1"), ("pool_norm", "norm2")):
        converted |= {
            f"{target_name}.{part}": weights.pop(f"{layer}.{source_name}.{part}") for part in ("weight", "bias")
        }
    return converted
