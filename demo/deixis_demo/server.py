"""Runs the demo's Gradio server, on the loopback interface by default."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deixis_core.errors import UserError
from deixis_core.extras import require_extra

MAX_QUEUE_SIZE = 32
MAX_CACHED_SESSIONS = 32


@contextmanager
def serve_demo(
    model: Any, *, port: int | None = None, host: str = "127.0.0.1", share: bool = False, examples: Path | None = None
) -> Iterator[str]:
    """Serve the demo in a background thread and yield its URL. Uploads are deleted on exit.

    Args:
        model: A Grounder or a Student.
        port: By default, the first free port from 7860.
        host: The address to listen on.
        share: Also open a public link through Gradio's servers.
        examples: A directory of images that replace the built-in examples.
    """
    with tempfile.TemporaryDirectory(prefix="deixis-demo-") as temp_name:
        temp_directory = Path(temp_name).resolve()
        # Gradio reads these on import and in component constructors. All Gradio apps share its default directory.
        os.environ.update(
            GRADIO_TEMP_DIR=str(temp_directory), GRADIO_ANALYTICS_ENABLED="False", GRADIO_ALLOWED_PATHS=""
        )
        with _bypass_proxy(f"{host},localhost" if share else "*"):
            blocks, url = _launch_server(model, temp_directory, examples, host, port, share)
        try:
            yield url
        finally:
            blocks.close(verbose=False)


@contextmanager
def _bypass_proxy(hosts: str) -> Iterator[None]:
    """Gradio sends a request to its own server at start-up, which fails behind a proxy."""
    previous = os.environ.get("no_proxy")  # The lower-case variable takes precedence over NO_PROXY.
    os.environ.update(no_proxy=hosts)
    try:
        yield
    finally:
        os.environ.pop("no_proxy")
        if previous is not None:
            os.environ.update(no_proxy=previous)


def _launch_server(
    model: Any, temp_directory: Path, examples: Path | None, host: str, port: int | None, share: bool
) -> tuple[Any, str]:
    with require_extra("demo", "The demo"):
        import gradio as gr

    from deixis_demo.page import MAX_UPLOAD_MB, Page
    from deixis_demo.uploads import create_file_route

    # The default theme loads fonts from Google, and its subdued text fails WCAG's contrast ratio.
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    for color in ("body_text_color_subdued", "block_info_text_color", "input_placeholder_color"):
        theme.set(**{color: "*neutral_600", f"{color}_dark": "*neutral_300"})
    blocks = Page(model, temp_directory, examples).blocks.queue(max_size=MAX_QUEUE_SIZE, api_open=False)
    try:
        _, local_url, public_url = blocks.launch(
            server_name=host,
            server_port=port,
            share=share,
            max_file_size=f"{MAX_UPLOAD_MB}mb",
            state_session_capacity=MAX_CACHED_SESSIONS,
            theme=theme,
            head=f"<script>{Path(__file__).with_name('page.js').read_text('utf-8')}</script>",
            css_paths=Path(__file__).with_name("page.css"),
            app_kwargs={"routes": [create_file_route(temp_directory)]},
            footer_links=["api"],
            enable_monitoring=False,
            run_history=False,
            mcp_server=False,
            ssr_mode=False,
            prevent_thread_lock=True,
            quiet=True,
        )
    except OSError:
        raise UserError(f"Cannot listen on {host}, port {port or 7860}. Choose another with --port.") from None
    return blocks, public_url or local_url
