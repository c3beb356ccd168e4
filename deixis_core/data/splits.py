"""Split names, and the split that the name of a file or directory implies."""

import re
from pathlib import Path

UNSPLIT = "all"
KNOWN_SPLITS = (UNSPLIT, "train", "val", "test", "testA", "testB", "testC")

_ALIASES = {split.lower(): split for split in KNOWN_SPLITS} | {
    "training": "train",
    "trainval": "train",
    "valid": "val",
    "validation": "val",
    "minival": "val",
    "testing": "test",
}
_ANY_ALIAS = "|".join(alias for alias in _ALIASES if alias != UNSPLIT)
_FILE_SPLIT = re.compile(rf"(?<![a-z])({_ANY_ALIAS})(?![a-z])", re.IGNORECASE)
# Matched against the whole name, because a project directory may be called `first_test`.
_DIRECTORY_SPLIT = re.compile(
    rf"(?:obj_)?({_ANY_ALIAS})[-_ ]?(?:\d*|set|data|images|labels|annotations)", re.IGNORECASE
)
_LABEL_DIRECTORY = re.compile(r"annotations?|anns?|labels?|xmls?", re.IGNORECASE)


def normalize_split_name(name: str) -> str:
    """Map aliases such as `valid` and `Validation` to `val`. An unknown name is only stripped."""
    return _ALIASES.get(name.strip().lower(), name.strip())


def parse_directory_split(name: str) -> str | None:
    """Return the split that a directory name such as `val2017` or `train_images` states."""
    match = _DIRECTORY_SPLIT.fullmatch(name)
    return normalize_split_name(match[1]) if match else None


def is_label_directory(name: str) -> bool:
    return bool(_LABEL_DIRECTORY.fullmatch(name))


def parse_file_split(path: Path) -> str:
    """Return the last split that the file's name mentions, or `UNSPLIT`."""
    aliases = _FILE_SPLIT.findall(re.sub(r"(?i)train[-_+]val", "trainval", path.stem))
    return normalize_split_name(aliases[-1]) if aliases else UNSPLIT


def infer_split_from_file(path: Path) -> str:
    """Return the split in a file's name, or else in its directory's, as in `test/annotations/a.json`."""
    if (split := parse_file_split(path)) != UNSPLIT:
        return split
    return infer_split_from_subdirectory(path.absolute().parent, path.absolute().parent)


def infer_split_from_subdirectory(root: Path, directory: Path) -> str:
    """Return the split of `directory`, from the innermost name that states one, up to and including `root`."""
    root_name = root.parent.name if is_label_directory(root.name) else root.name
    for name in reversed((root_name, *directory.relative_to(root).parts)):
        if split := parse_directory_split(name):
            return split
    return UNSPLIT
