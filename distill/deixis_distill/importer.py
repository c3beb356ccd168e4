"""Converts one of SigLino's released checkpoints into a student."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from deixis_core.config import describe_validation_error
from deixis_core.data.config import Resolution
from deixis_core.errors import UserError
from deixis_core.nn.config import EncoderConfig, ExpertsConfig, FeatureHeadConfig, PoolerConfig
from deixis_core.serialization.model_card import ModelCard
from deixis_core.serialization.weights import SkipWeightInit, load_weights_strictly
from deixis_distill.config import StudentConfig
from deixis_distill.student import Student

TEACHERS = {"dinov3": "facebook/dinov3-vitl16-pretrain-lvd1689m", "siglip2": "google/siglip2-so400m-patch16-naflex"}
_POOLER = "siglip2_multihead_attention_pooling_head"
_POOLER_HEADS = 16
_TOP_K_BY_MODEL_SIZE = {"0.3b": 6, "0.15b": 2}
_KEY_RENAMES = {
    r"^freqs_cis_golden$": "encoder.rotary.frequencies",
    r"^img_projector": "encoder.patch_projection",
    r"^norm\.": "encoder.norm.",
    r"^layers\.": "encoder.blocks.",
    r"ffn_norm": "pool_norm",
    r"attention\.wo": "attention.out",
    r"moe\.expert_bias": "pools.experts.balance",
    r"moe\.router\.gate\.weight": "pools.experts.router",
    r"moe\.experts\.w2": "pools.experts.down",
    r"feed_forward\.w2": "pools.dense.down",
    r"^(\w+)_adapter\.fc1": r"heads.\1.hidden",
    r"^(\w+)_adapter\.fc2": r"heads.\1.out",
    r"^(\w+)_adapter\.norm": r"heads.\1.norm",
    f"^{_POOLER}": "heads.siglip2.pooler",
}


def import_checkpoint(path: Path, top_k: int | None = None) -> Student:
    """Read a released checkpoint. `top_k`, the number of active experts, defaults to what its file name implies."""
    weights = read_state_dict(path)
    if top_k is None:
        top_k = next((k for size, k in _TOP_K_BY_MODEL_SIZE.items() if f"-{size}" in path.name.lower()), None)
    return convert_state_dict(weights, top_k, str(path))


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a flat state dict from safetensors or from `torch.save`, without executing pickled code."""
    if not path.is_file():
        raise UserError(f"No file at {path}. Check the path.")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        weights = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, IndexError, KeyError, OSError):
        raise UserError(f"{path} is not a complete file of plain tensors. Download it again.") from None
    if not isinstance(weights, Mapping) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise UserError(f"{path} is not a flat state dict. Give the file as it was released.")
    return dict(weights)


def convert_state_dict(weights: Mapping[str, Tensor], top_k: int | None, origin: str) -> Student:
    """Build a student from a state dict in the released format. `origin` names the file in error messages."""
    try:
        config = _infer_config(weights, top_k, origin)
        converted = _convert_weights(dict(weights), config)
    except KeyError as error:
        raise UserError(f"{origin} lacks the tensor {error}. Give a released SigLino checkpoint.") from None
    except ValidationError as error:
        raise UserError(f"{origin}: {describe_validation_error(error)}. Check --top-k.") from None
    with SkipWeightInit():
        student = Student(config)
    load_weights_strictly(student, converted, origin)
    return student.eval()


def _infer_config(weights: Mapping[str, Tensor], top_k: int | None, origin: str) -> StudentConfig:
    heads, frequency_count, _ = weights["freqs_cis_golden"].shape
    experts, dense_width = None, 0
    if (expert_weights := weights.get("layers.0.moe.experts.w1")) is None:
        dense_width = len(weights["layers.0.feed_forward.w1.weight"])
    elif top_k is None:
        raise UserError(f"{origin} does not store the number of active experts. Add --top-k: 6 for 0.3B, 2 for 0.15B.")
    else:
        experts = ExpertsConfig(count=len(expert_weights), active=top_k, width=expert_weights.shape[1])
    encoder = EncoderConfig(
        width=weights["cls_token"].shape[2],
        layers=sum(name.endswith(".attention.wq.weight") for name in weights),
        heads=heads,
        head_width=4 * frequency_count,
        norm="rms" if "layers.0.ffn_norm.weight" in weights else "rms_weightless",
        dense_width=dense_width,
        experts=experts,
        patch_size=round((weights["img_projector.weight"].shape[1] / 3) ** 0.5),
        registers=weights["storage_tokens"].shape[1],
    )
    pooler = PoolerConfig(heads=_POOLER_HEADS, hidden_width=len(weights[f"{_POOLER}.mlp.fc1.bias"]), norm_eps=1e-5)
    teacher_heads = {
        name: FeatureHeadConfig(
            source=source, width=len(weights[f"{name}_adapter.fc1.bias"]), pooler=pooler if name == "siglip2" else None
        )
        for name, source in TEACHERS.items()
    }
    return StudentConfig(
        encoder=encoder,
        heads=teacher_heads,
        resolution=Resolution(max_pixels=768**2),
        card=ModelCard(sources=("SigLino, as released", *TEACHERS.values())),
    )


def _convert_weights(released: dict[str, Tensor], config: StudentConfig) -> dict[str, Tensor]:
    converted = {"encoder.prefix": torch.cat([released.pop("cls_token")[0], released.pop("storage_tokens")[0]])}
    fused = {"attention.qkv.weight": [f"attention.w{part}.weight" for part in "qkv"]}
    if config.encoder.experts:
        fused["pools.experts.up"] = ["moe.experts.w1", "moe.experts.w3"]
    else:
        fused["pools.dense.up.weight"] = ["feed_forward.w1.weight", "feed_forward.w3.weight"]
    for layer in range(config.encoder.layers):
        block, source = f"encoder.blocks.{layer}", f"layers.{layer}"
        for fused_name, part_names in fused.items():
            converted[f"{block}.{fused_name}"] = torch.cat(
                [released.pop(f"{source}.{name}") for name in part_names], -2
            )
    for name, head in config.heads.items():
        converted[f"heads.{name}.out.bias"] = converted["encoder.prefix"].new_zeros(head.width)
    for name, tensor in released.items():
        # The released forward pass never calls this norm.
        if not name.startswith("layer_norm_dinov3."):
            for pattern, replacement in _KEY_RENAMES.items():
                name = re.sub(pattern, replacement, name)
            converted[name] = tensor
    return converted
