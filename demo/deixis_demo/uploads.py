"""Uploads and the file route. All files are in the server's private directory, and only our decoder opens images."""

import io
import threading
from pathlib import Path
from typing import Any

import gradio as gr
from gradio_client.utils import is_http_url_like
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from deixis_core.data.images import load_preview
from deixis_core.errors import UserError

DOWNLOAD_DIRECTORY = "downloads"
THUMBNAIL_SIDE = 640


def create_image_input(**options: Any) -> Any:
    """Create a `gr.Image` that passes the path of the unmodified upload to handlers, and rejects URLs."""
    image = gr.Image(type="filepath", image_mode=None, sources=["upload", "webcam", "clipboard"], buttons=[], **options)
    move_to_cache = image.async_move_resource_to_block_cache

    async def move_upload_to_cache(path: Any) -> Any:
        if is_http_url_like(str(path)):
            raise gr.Error("Upload the image. The demo does not accept URLs.", print_exception=False)
        return await move_to_cache(path)

    # By default, Gradio downloads URLs and decodes the file itself. The methods are replaced on the instance, because
    # Gradio writes a .pyi stub into the package of every subclass.
    image.async_move_resource_to_block_cache = move_upload_to_cache
    image.preprocess = lambda payload: payload.path if payload else None
    return image


def resolve_upload(path: str | None, temp_directory: Path) -> Path:
    """Validate that the `path` in a request is an uploaded file, and return it."""
    if not path:
        raise UserError("Choose an image first.")
    if not _is_file_in(temp_directory, path):
        raise UserError("The upload has expired, or the server has restarted. Upload the image again.")
    return Path(path)


def create_file_route(temp_directory: Path) -> Route:
    """Override Gradio's file route, to serve uploads as JPEG thumbnails: browsers cannot display HEIC or TIFF."""
    decode_lock = threading.Lock()

    def serve_file(request: Request) -> Response:
        path = request.path_params["path"]
        if _is_file_in(temp_directory / DOWNLOAD_DIRECTORY, path):
            return FileResponse(path, filename=Path(path).name)
        if not _is_file_in(temp_directory, path):
            return PlainTextResponse("No such upload.", 403)
        try:
            with decode_lock:
                load_preview(path, THUMBNAIL_SIDE).save(content := io.BytesIO(), "JPEG", quality=85)
        except UserError:
            return PlainTextResponse("Not an image.", 415)
        return Response(content.getvalue(), media_type="image/jpeg")

    return Route("/gradio_api/file={path:path}", serve_file)


def _is_file_in(directory: Path, path: str) -> bool:
    """Compare the path as text before any file system call: on Windows, resolving a UNC path contacts its host."""
    if not Path(path).is_relative_to(directory) or ".." in Path(path).parts:
        return False
    try:
        return Path(path).resolve().is_relative_to(directory) and Path(path).is_file()
    except (OSError, ValueError):
        return False
