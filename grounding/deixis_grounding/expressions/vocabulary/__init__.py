"""Reads the word lists and templates in this directory.

They are written from general English, never from a dataset's sentences. A list is a comma-separated string, and an
entry that is repeated is sampled more often.
"""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any


@cache
def load_vocabulary(name: str) -> dict[str, Any]:
    """Return the contents of `<name>.toml`."""
    return tomllib.loads(files(__name__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))


def split_list(text: str) -> tuple[str, ...]:
    return tuple(" ".join(entry.split()) for entry in text.split(",") if entry.strip())


def load_list(name: str, key: str) -> tuple[str, ...]:
    """Return the list under `key` in `<name>.toml`."""
    return split_list(load_vocabulary(name)[key])


def load_table(name: str, key: str) -> dict[str, tuple[str, ...]]:
    """Return the table of lists under `key` in `<name>.toml`."""
    return {entry: split_list(text) for entry, text in load_vocabulary(name)[key].items()}
