import errno
import logging
import os
import shutil

import huggingface_hub
import pytest
import transformers
from huggingface_hub.utils import are_progress_bars_disabled

from deixis_core.errors import UserError
from deixis_core.pretrained import hub


@pytest.mark.parametrize(
    ("model", "missing_file"),
    [("dinov3", "preprocessor_config.json"), ("siglip", "tokenizer.json"), ("bert", "tokenizer.json")],
)
def test_partial_snapshot_is_completed_at_its_revision(model, missing_file, pretrained, tmp_path, monkeypatch):
    snapshot, revisions = tmp_path / ("c" * 40), []
    shutil.copytree(pretrained / model, snapshot, ignore=shutil.ignore_patterns(missing_file))

    def download_snapshot(name, revision=None, local_files_only=False, **_):
        if not local_files_only:
            revisions.append(revision)
            shutil.copytree(pretrained / model, snapshot, dirs_exist_ok=True)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    for _ in range(2):
        assert (hub.resolve_model("acme/model") / missing_file).exists()
    assert revisions == [snapshot.name]


def test_loading_is_silent_and_restores_logging_settings(pretrained, capfd, caplog):
    caplog.set_level(logging.INFO, "transformers")
    transformers.logging.enable_progress_bar()
    capfd.readouterr()
    hub.load_pretrained(transformers.SiglipVisionModel, pretrained / "siglip")
    assert capfd.readouterr().err == ""
    assert transformers.logging.get_verbosity() == logging.INFO
    assert transformers.logging.is_progress_bar_enabled() and not are_progress_bars_disabled()


def test_nonzero_fsdp_rank_loads_real_weights(pretrained, monkeypatch):
    """transformers 5.17 leaves the weights zeroed on such a rank whenever `is_fsdp_enabled` returns True."""
    from transformers import modeling_utils

    expected = hub.load_pretrained(transformers.BertModel, pretrained / "bert").state_dict()
    results = []

    def is_fsdp_enabled():
        results.append(os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING") == "true")
        return results[-1]

    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    monkeypatch.setattr(modeling_utils, "is_fsdp_enabled", is_fsdp_enabled)
    monkeypatch.setattr(modeling_utils, "is_local_dist_rank_0", lambda: False)
    loaded = hub.load_pretrained(transformers.BertModel, pretrained / "bert").state_dict()
    assert results and not any(results)
    assert all(loaded[name].equal(x) for name, x in expected.items())
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "true"


def test_snapshot_downloaded_by_commit_is_found_offline(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = shutil.copytree(pretrained / "siglip", tmp_path / "models--acme--siglip/snapshots" / ("c" * 40))
    (snapshot.parent / ("d" * 40)).mkdir()
    for options in ({}, {"check_for_updates": True}, {"revision": snapshot.name}):
        assert hub.resolve_model("acme/siglip", **options) == snapshot
    with pytest.raises(UserError, match="could not be fetched"):
        hub.resolve_model("acme/siglip", revision="e" * 40)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("tail", [b"", bytes(300)], ids=["truncated", "zeroed"])
def test_corrupt_file_in_the_hub_cache_is_downloaded_again(pretrained, tmp_path, monkeypatch, name, tail):
    snapshot, content = (
        shutil.copytree(pretrained / "siglip", tmp_path / "snapshot"),
        (pretrained / "siglip" / name).read_bytes(),
    )
    (snapshot / name).write_bytes(content[:-300] + tail)

    def download_snapshot(_, allow_patterns, force_download=False, **__):
        for pattern in allow_patterns if force_download else ():
            shutil.copy(pretrained / "siglip" / pattern, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    assert (hub.resolve_model("acme/siglip") / name).read_bytes() == content


class ProxyError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "Cannot write acme/model to .*No space left"),
        (RuntimeError("IO Error: No space left on device (os error 28)"), "Cannot write acme/model to .*No space left"),
        (PermissionError(errno.EACCES, "Permission denied", "blobs"), "Cannot write acme/model to .*Permission"),
        (ProxyError("user:password was refused"), r"\(ProxyError\).*HTTPS_PROXY"),
        (ValueError("Unknown scheme for proxy URL"), r"\(ValueError\).*HTTPS_PROXY"),
    ],
)
def test_download_error_names_its_cause(monkeypatch, error, message):
    def download_snapshot(_, local_files_only=False, **__):
        raise FileNotFoundError if local_files_only else error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    with pytest.raises(UserError, match=message) as raised:
        hub.resolve_model("acme/model")
    assert "password" not in str(raised.value)
