"""Deixis against Grounding DINO-T, OWLv2-base, Florence-2-base and YOLOE, at their own input size and at Deixis's.

All contenders use the same matmul library and precision: float32 on a CPU, and on a GPU half-precision matrices under
autocast. The peers are their libraries' classes at the released sizes, with random weights and token ids, and run
eagerly. They pay for no tokenization, NMS or mask rendering, Florence-2 decodes greedily, and each reuses whatever its
interface allows of an earlier image or text. YOLOE needs `ultralytics`.
"""

import importlib.util
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from benchmarks.inference import (
    FIRST,
    FOLLOW_UP,
    IMAGE,
    NAMES,
    Jobs,
    build_jobs,
    load_predictors,
    make_parser,
    print_latencies,
)
from benchmarks.timing import DEVICE, ON_GPU, measure_matmul_rate
from deixis_core.data.images import Size
from deixis_core.device import get_inference_dtype, make_autocast
from deixis_core.nn.layers.linear import apply_linear

type Peer = Callable[[Size], Jobs]

DTYPE = get_inference_dtype(DEVICE)
_TEXT_TOKENS, _NAME_COUNT = 8, 80
_MAX_STRIDE = 32


def build_grounding_dino() -> Peer:
    """The text enters every layer of its encoder, so a follow-up costs as much as a new image."""
    model = _build_model(lambda: transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig()), 172)
    start, end, word, period = 101, 102, 2000, 1012
    text = torch.tensor([[start, *[word] * (_TEXT_TOKENS - 3), period, end]], device=DEVICE)
    names = torch.tensor([[start, *[word, period] * _NAME_COUNT, end]], device=DEVICE)

    def build_tasks(size: Size) -> Jobs:
        def detect_objects(ids: Tensor) -> object:
            return model(pixel_values=_load_pixels(size), input_ids=ids)

        detect_text = partial(detect_objects, text)
        return {FIRST: detect_text, FOLLOW_UP: detect_text, NAMES: partial(detect_objects, names)}

    return build_tasks


def build_owlv2() -> Peer:
    # The class's default is OWL-ViT's 768 pixels.
    config = transformers.Owlv2Config(vision_config={"image_size": 960})
    model = _build_model(lambda: transformers.Owlv2ForObjectDetection(config), 155)

    def encode_texts(count: int) -> Tensor:
        ids = _make_ids(count, config.text_config.max_position_embeddings)
        return model.owlv2.text_projection(model.owlv2.text_model(input_ids=ids).pooler_output)[None]

    def build_tasks(size: Size) -> Jobs:
        options = {"interpolate_pos_encoding": size[0] != config.vision_config.image_size}
        cached: dict[str, Tensor] = {}

        def detect_objects(queries: Tensor) -> object:
            feature_map = model.image_embedder(_load_pixels(size), **options)[0]
            cached["features"] = features = feature_map.flatten(1, 2)
            return model.box_predictor(features, feature_map, **options), model.class_predictor(features, queries)

        return {
            FIRST: lambda: detect_objects(encode_texts(1)),
            FOLLOW_UP: lambda: model.class_predictor(cached["features"], encode_texts(1)),
            NAMES: partial(detect_objects, encode_texts(_NAME_COUNT)),
        }

    return build_tasks


def build_florence2() -> Peer:
    # The class's default has BART-large, and the released base model BART-base.
    bart = {"model_type": "bart", "vocab_size": 51_328, "d_model": 768}
    for part in ("encoder", "decoder"):
        bart |= {f"{part}_layers": 6, f"{part}_attention_heads": 12, f"{part}_ffn_dim": 3072}
    config = transformers.Florence2Config(text_config=bart, vision_config={"projection_dim": 768})
    model = _build_model(lambda: transformers.Florence2ForConditionalGeneration(config), 231)

    def generate_boxes(features: Tensor, prompt_tokens: int, box_count: int) -> object:
        """It generates a name and four coordinates for each box."""
        prompt, length = model.get_input_embeddings()(_make_ids(1, prompt_tokens)), 2 + 5 * box_count
        encoded = model.get_encoder()(inputs_embeds=torch.cat([features, prompt], dim=1))
        start = torch.tensor([[config.text_config.decoder_start_token_id]], device=DEVICE)
        return model.generate(
            encoder_outputs=encoded, decoder_input_ids=start, min_new_tokens=length, max_new_tokens=length, num_beams=1
        )

    def build_tasks(size: Size) -> Jobs:
        cached: dict[str, Tensor] = {}

        def encode_image() -> Tensor:
            cached["features"] = model.get_image_features(_load_pixels(size)).pooler_output
            return cached["features"]

        return {
            FIRST: lambda: generate_boxes(encode_image(), _TEXT_TOKENS, 1),
            FOLLOW_UP: lambda: generate_boxes(cached["features"], _TEXT_TOKENS, 1),
            NAMES: lambda: generate_boxes(encode_image(), 2 * _NAME_COUNT, 5),
        }

    return build_tasks


def build_yoloe(scale: str) -> Peer:
    """Its text encoder is MobileCLIP-B's. Its interface caches text embeddings, but nothing of an image."""
    import open_clip
    from ultralytics.nn.tasks import YOLOESegModel

    model = _build_model(lambda: YOLOESegModel(f"yoloe-11{scale}-seg.yaml", verbose=False).eval().fuse(verbose=False))
    settings: Any = open_clip.get_model_config("MobileCLIP-B")
    tower = _build_model(lambda: open_clip.create_model("MobileCLIP-B", pretrained=None).text)

    def encode_texts(count: int) -> Tensor:
        return tower(_make_ids(count, settings["text_cfg"]["context_length"]))[None]

    def build_tasks(size: Size) -> Jobs:
        def detect_objects(queries: Tensor) -> object:
            model.model[-1].nc = queries.shape[1]
            return model.predict(_load_pixels(size), tpe=queries)

        def detect_text() -> object:
            return detect_objects(encode_texts(1))

        return {FIRST: detect_text, FOLLOW_UP: detect_text, NAMES: partial(detect_objects, encode_texts(_NAME_COUNT))}

    return build_tasks


def _build_model(construct: Callable[[], nn.Module], released_millions: int | None = None) -> Any:
    model = construct().eval().to(DEVICE).requires_grad_(False)
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    if released_millions and abs(millions - released_millions) > 2:
        raise SystemExit(
            f"{type(model).__name__} has {millions:.0f}M parameters, but {released_millions}M as released."
        )
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            # A weight that is tied to an embedding table stays in float32 there.
            layer.weight = nn.Parameter(layer.weight.to(DTYPE), requires_grad=False)
            layer.forward = partial(apply_linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]
    return model


def _make_ids(count: int, length: int) -> Tensor:
    return torch.randint(4, 40_000, (count, length), device=DEVICE)


def _load_pixels(size: Size) -> Tensor:
    pixels = torch.from_numpy(np.array(IMAGE.resize(size, Image.Resampling.BILINEAR))).to(DEVICE)
    return pixels.permute(2, 0, 1)[None].contiguous() / 255


# Each peer's constructor, and its input size for an image of 640 by 480.
PEERS: dict[str, tuple[Callable[[], Peer], Size]] = {
    "grounding-dino-t": (build_grounding_dino, (1066, 800)),
    "owlv2-base": (build_owlv2, (960, 960)),
    "florence-2-base": (build_florence2, (768, 768)),
    "yoloe-11s": (partial(build_yoloe, "s"), (640, 480)),
    "yoloe-11l": (partial(build_yoloe, "l"), (640, 480)),
}


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    installed = [name for name in PEERS if "yoloe" not in name or importlib.util.find_spec("ultralytics")]
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=installed)
    parser.set_defaults(rounds=7 if ON_GPU else 3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=directory)
        predictors = load_predictors(arguments, Path(directory))
        side = round(predictors["Deixis"].config.resolution.max_pixels ** 0.5 / _MAX_STRIDE) * _MAX_STRIDE
        contenders = {name: build_jobs(predictor) for name, predictor in predictors.items()}
        with make_autocast(DEVICE, DTYPE):
            for name in arguments.peers:
                build_tasks = PEERS[name][0]()
                for width, height in (PEERS[name][1], (side, side)):
                    contenders[f"{name}, {width}x{height}"] = build_tasks((width, height))
            print_latencies(contenders, arguments.rounds)
    rate = measure_matmul_rate(DTYPE) / 1e9
    print(f"Deixis runs at {side}x{side}. {DEVICE}, {DTYPE}, {torch.get_num_threads()} threads, {rate:,.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
