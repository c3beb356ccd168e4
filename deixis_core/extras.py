"""Optional dependencies, which `pyproject.toml` groups into extras."""

from collections.abc import Iterator
from contextlib import contextmanager

from deixis_core.errors import UserError


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn an ImportError inside the `with` block into a UserError that names the extra to install.

    Args:
        extra: A key of `[project.optional-dependencies]`.
        feature: What needs the extra, as the subject of a sentence: "Exporting to ONNX".
    """
    try:
        yield
    except ImportError as error:
        raise UserError(
            f'{feature} requires the "{extra}" extra ({error}). In the Deixis checkout, run: pip install ".[{extra}]"'
        ) from error
