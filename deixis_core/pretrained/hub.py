"""Locates models by directory or hub id, and loads transformers models without running code from them."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from deixis_core.errors import UserError, WriteError
from deixis_core.serialization.checksums import verify_tensor_file
from deixis_core.serialization.files import get_error_number
from deixis_core.serialization.files import read_json as read_json

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"
# No pickles and no Python files, so nothing that is downloaded can run.
_SAFE_FILE_PATTERNS = ("*.json", "*.safetensors", "*.model", "*.txt")
_WRITE_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def is_hub_id(source: str | Path) -> bool:
    """Return whether `source` is a string of the form owner/name that cannot be a local path."""
    has_form = isinstance(source, str) and re.fullmatch(r"\w[^/\\:]*/[^/]+", source) is not None
    return has_form and not Path(source).parent.is_dir()


def resolve_model(source: str | Path, *, check_for_updates: bool = False, revision: str | None = None) -> Path:
    """Return the local directory of a model.

    Args:
        source: A directory, the name of a bundled model, or a hub id.
        check_for_updates: Ask the hub for the latest revision. By default a cached revision is used, so that a run
            resumes with the same teachers.
        revision: The commit to use.
    """
    if Path(source).is_dir():
        return Path(source)
    for directory in BUNDLED_DIRECTORY.glob("*/"):
        if directory.name == str(source):
            return directory
    if not is_hub_id(source):
        raise UserError(f"No model directory at {source}. Give a directory, or a hub id such as owner/name.")
    name = str(source)
    snapshot = find_cached_snapshot(name, revision)
    if check_for_updates or snapshot is None:
        try:
            snapshot = download_snapshot(name, revision)
        except UserError as error:
            if snapshot is None or isinstance(error, WriteError) or not _is_complete(snapshot):
                raise
    elif not _is_complete(snapshot):
        # Another library downloaded only the files that it needed. A snapshot's directory is named after its commit.
        snapshot = download_snapshot(name, snapshot.name)
    if corrupt_files := _find_corrupt_files(snapshot):
        return download_snapshot(name, snapshot.name, corrupt_files, force=True)
    return snapshot


def find_cached_snapshot(name: str, revision: str | None = None) -> Path | None:
    """Return a snapshot from the hub's cache, preferably a complete one, without using the network."""
    from huggingface_hub import constants, errors, snapshot_download

    snapshots = []
    with suppress(OSError, errors.HFValidationError):
        options: dict[str, Any] = {"allow_patterns": _SAFE_FILE_PATTERNS, "ignore_patterns": ["*/*"]}
        snapshots.append(Path(snapshot_download(name, revision=revision, local_files_only=True, **options)))
    # A snapshot that was downloaded by commit, as the base of a delta checkpoint is, belongs to no branch.
    cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*/")
    snapshots += sorted((path for path in cached if revision in (None, path.name)), key=os.path.getmtime, reverse=True)
    return next(filter(_is_complete, snapshots), snapshots[0] if snapshots else None)


def download_snapshot(
    name: str, revision: str | None = None, patterns: Sequence[str] = _SAFE_FILE_PATTERNS, *, force: bool = False
) -> Path:
    """Download the top-level files that match `patterns` into the hub's cache. `force` replaces cached files."""
    from huggingface_hub import snapshot_download

    options: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": ["*/*"], "force_download": force}
    try:
        return Path(snapshot_download(name, revision=revision, **options))
    # The HTTP stack differs between releases of huggingface_hub, and its errors have no common base class.
    except Exception as error:
        raise _convert_download_error(name, error, patterns if force else ()) from None


def _convert_download_error(name: str, error: BaseException, corrupt_files: Sequence[str]) -> UserError:
    from huggingface_hub import constants, errors

    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for cause in causes:
        number = get_error_number(cause)
        # A firewall also causes EACCES, but then the error names no file.
        if number in _WRITE_ERROR_NUMBERS and (number != errno.EACCES or getattr(cause, "filename", None)):
            return WriteError(number, os.strerror(number), f"{name} to {constants.HF_HUB_CACHE}")
    if isinstance(error, errors.GatedRepoError):
        return UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name} and run `hf auth login`, "
            "or give a local directory."
        )
    # The error's text is omitted, because it can contain a proxy's credentials.
    reason = " from ".join(dict.fromkeys(type(cause).__name__ for cause in causes[:2]))
    problem = f"The cached {corrupt_files[0]} of {name} is damaged" if corrupt_files else f"{name} is not a directory"
    return UserError(
        f"{problem} and could not be fetched from the hub ({reason}). Check the name, the network and HTTPS_PROXY, "
        "run `hf auth login` if it is gated or private, or give a local directory."
    )


def list_required_files(directory: Path) -> list[str]:
    """Return the names of the files that Deixis reads from a third-party model, according to its config."""
    tokenizer_files = ["tokenizer.json", "tokenizer_config.json"]
    open_clip_files = ["open_clip_config.json", "open_clip_model.safetensors"]
    if all((directory / name).exists() for name in open_clip_files):
        text_config = read_json(directory / "open_clip_config.json")["model_cfg"]["text_cfg"]
        return open_clip_files + (tokenizer_files if text_config.get("hf_tokenizer_name") else [])
    config = read_json(directory / "config.json") if (directory / "config.json").exists() else {}
    names = ["config.json", "model.safetensors"]
    if (index := directory / "model.safetensors.index.json").exists():
        names = ["config.json", index.name, *sorted(set(read_json(index)["weight_map"].values()))]
    if "vision_config" in config or "patch_size" in config:
        names.append("preprocessor_config.json")
    if config.get("model_type") in ("owlvit", "owlv2"):
        # These repositories have no tokenizer.json.
        names += ["vocab.json", "merges.txt", "tokenizer_config.json"]
    elif "text_config" in config or "vocab_size" in config:
        names += tokenizer_files
    return names


def _is_complete(snapshot: Path) -> bool:
    with suppress(UserError):
        # A delta checkpoint has shards instead of model.safetensors.
        if (snapshot / "thin.json").exists():
            names = ["config.json", *read_json(snapshot / "thin.json").get("shards", ())]
        else:
            names = list_required_files(snapshot)
        return all((snapshot / name).exists() for name in names)
    return False


def _find_corrupt_files(snapshot: Path) -> list[str]:
    return [path.name for path in sorted(snapshot.glob("*.*")) if _is_corrupt(path)]


def _is_corrupt(path: Path) -> bool:
    """Detect truncated and zero-filled files without reading them in full."""
    try:
        if path.suffix == ".safetensors":
            verify_tensor_file(path)
        elif path.suffix == ".json":
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 64))
                return not file.read().rstrip().endswith((b"}", b"]"))
    except (OSError, UserError):
        return True
    return False


def load_pretrained(model_class: Any, directory: Path, **options: Any) -> Any:
    """Load a frozen transformers model. A missing weight is an error, rather than being initialized randomly."""
    for path in directory.glob("model*.safetensors"):
        verify_tensor_file(path)
    try:
        with _silence_transformers(), _load_weights_on_every_rank():
            model, loading_info = model_class.from_pretrained(
                directory, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot load {directory}: {str(error).splitlines()[0]}") from None
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
        raise UserError(f"{directory} lacks {len(missing)} weights, such as {missing[0]}. Download it again.")
    return model.eval().requires_grad_(False)


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Loading one tower of a two-tower model makes transformers log every weight of the other tower as unused."""
    from transformers.utils import logging

    logger = logging.get_logger()
    level = logger.level
    logger.setLevel(logging.ERROR)
    hook = logging.set_tqdm_hook(lambda make_bar, args, options: make_bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logger.setLevel(level)
        logging.set_tqdm_hook(hook)


@contextmanager
def _load_weights_on_every_rank() -> Iterator[None]:
    """Accelerate's FSDP launcher sets a variable that makes transformers load weights on rank 0 only.

    The other ranks would get them in FSDP's broadcast, but frozen models are never sharded.
    """
    variable = "FSDP_CPU_RAM_EFFICIENT_LOADING"
    value = os.environ.pop(variable, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[variable] = value


def load_text_encoder(source: str) -> Any:
    """Load a frozen BERT-like encoder in float32, without its pooler."""
    import torch
    from transformers import AutoModel

    model = load_pretrained(AutoModel, resolve_model(source), dtype=torch.float32)
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder or model.config.sub_configs:
        raise UserError(f"The text encoder must be BERT-like, and {source} is not.")
    model.pooler = None
    return model


def remove_unsafe_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a transformers config without the keys that could name remote code or a kernel to download."""
    unsafe = re.compile(r"_.*|.*_implementation|auto_map")
    return {key: value for key, value in settings.items() if not unsafe.fullmatch(key)}


def get_model_settings(model: Any) -> dict[str, Any]:
    """Return the config of a transformers model as a dict for `build_model_from_settings`."""
    return remove_unsafe_keys(model.config.to_diff_dict())


def build_model_from_settings(settings: dict[str, Any]) -> Any:
    """Build a transformers model with untrained weights, offline."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(**remove_unsafe_keys(settings))
    return AutoModel.from_config(config, trust_remote_code=False, attn_implementation="eager")


def read_pixel_statistics(directory: Path) -> tuple[Any, Any]:
    """Return the per-channel mean and standard deviation that normalize a pretrained model's input."""
    path = directory / "preprocessor_config.json"
    settings = read_json(path)
    if "image_mean" not in settings or "image_std" not in settings:
        raise UserError(f"{path} lacks image_mean or image_std. Add the values that the model was trained with.")
    return settings["image_mean"], settings["image_std"]
