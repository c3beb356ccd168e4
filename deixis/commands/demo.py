"""`deixis demo`."""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from deixis import api
from deixis.commands.options import Device, Model
from deixis_core.errors import UserError


def run_demo(
    model: Model = api.DEFAULT_MODEL,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: the first free port from 7860.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    share: Annotated[bool, Option("--share", help="Also open a public link through Gradio's servers.")] = False,
    examples: Annotated[Path | None, Option(help="A directory of example images, visible to every user.")] = None,
    device: Device = None,
) -> None:
    """Serve a web demo of a grounder or a student."""
    from deixis_core.serialization.model_directory import ModelDirectory
    from deixis_demo.server import serve_demo

    directory = ModelDirectory.open(model)
    if directory.is_export:
        raise UserError(f"{model} is an ONNX export, which exposes no features. Pass the model it was exported from.")
    if directory.kind == "clip":
        raise UserError(f"{model} is a CLIP student. The demo requires a grounder or a distilled encoder.")
    with serve_demo(api.load(model, device), port=port, host=host, share=share, examples=examples) as url:
        _wait_until_interrupted(url)


def _wait_until_interrupted(url: str) -> None:
    # Handle SIGTERM like Ctrl+C, so that the server deletes its uploads in both cases.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        print(f"The demo is at {url}. Stop it with Ctrl+C.", flush=True)
        while True:
            time.sleep(3600)
