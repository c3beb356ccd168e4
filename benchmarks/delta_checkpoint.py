"""Size and speed of the delta checkpoint encoding, on Gaussian tensors shaped like those of a fine-tuned ViT-B."""

import time

import torch

from deixis_core.reporting.console import print_tables
from deixis_core.serialization import tensor_codec as codec

MATRIX_SHAPE = 3072, 768
MAX_ERRORS = 0, 0.002, 0.015
# The norm of the difference from the base, relative to the base's. None is a new tensor, whose base is zero.
CHANGES = 0.03, 0.17, None


def measure_encoding(change: float | None, max_error: float) -> list[str]:
    base, noise = 0.02 * torch.randn(2, *MATRIX_SHAPE, generator=torch.Generator().manual_seed(0))
    tensor, base = (noise, torch.zeros_like(base)) if change is None else (base + change * noise, base)
    start_time = time.process_time()
    step = codec.choose_step(tensor, base, max_error) if max_error else None
    content = codec.encode_tensor(tensor, base, step)
    encoded_time = time.process_time()
    decoded = codec.decode_tensor(content, base, step)
    seconds = encoded_time - start_time, time.process_time() - encoded_time
    return [
        "new tensor" if change is None else f"{change:.0%}",
        f"{max_error:g}",
        f"{(decoded - tensor).norm() / tensor.norm():.4f}",
        f"{8 * len(content) / tensor.numel():.1f}",
        *(f"{tensor.numel() / duration / 1e6:.0f}" for duration in seconds),
    ]


def main() -> None:
    torch.set_num_threads(1)
    header = ["change", "max_error", "error", "bits per value", "encode, M values/s", "decode, M values/s"]
    print_tables([[header, *(measure_encoding(change, max_error) for change in CHANGES for max_error in MAX_ERRORS)]])


if __name__ == "__main__":
    main()
