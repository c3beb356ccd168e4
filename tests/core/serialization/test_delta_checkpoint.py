import copy
import fnmatch
import hashlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save, save_file
from torch import nn

import deixis
from deixis_core.config import Config
from deixis_core.errors import UserError
from deixis_core.nn.config import EncoderConfig, TextTowerConfig
from deixis_core.nn.encoder import Encoder
from deixis_core.pretrained import hub
from deixis_core.pretrained.text import TextTower, load_text_tower
from deixis_core.pretrained.vision import load_vit
from deixis_core.serialization import delta_encoder
from deixis_core.serialization.job_identity import compute_model_digest, find_assembled_model
from deixis_core.serialization.model_card import ModelCard
from deixis_core.serialization.model_directory import ModelDirectory
from deixis_core.serialization.model_io import SerializableModel

COMMIT = "c" * 40
TUNED = "encoder.blocks.1.attention.qkv.weight"


class MixedConfig(Config):
    encoder: EncoderConfig
    text: TextTowerConfig
    card: ModelCard = ModelCard(sources=("acme/gated", "acme/siglip", "local-teacher"))


class MixedModel(SerializableModel):
    """Has pretrained tensors in several dtypes, new tensors, constants, and a copy of a block as a head set does."""

    KIND = "mixed"

    def __init__(self, config, tokenizer):
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.block_copy = Encoder(config.encoder).blocks[1]
        self.encoder, self.text = Encoder(config.encoder), TextTower(config.text).bfloat16()
        self.rounded = Encoder(config.encoder)
        self.head = nn.Sequential(nn.Linear(128, 200), nn.Conv2d(8, 32, 3))
        self.head_copy = copy.deepcopy(self.head)
        self.register_buffer("identity", torch.eye(200))
        self.register_buffer("zeros", torch.zeros(200, 200))
        self.register_buffer("counts", torch.arange(5))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("scalar", torch.tensor(-torch.inf))

    @classmethod
    def _build_modules(cls, directory):
        return cls(directory.parse_config(MixedConfig), (directory.path / "tokenizer.json").read_bytes())

    def _get_model_files(self):
        return {"tokenizer.json": self.tokenizer}


@pytest.fixture
def base_directory(pretrained, tmp_path, monkeypatch):
    """The snapshot of a mocked hub's acme/siglip."""
    directory = Path(shutil.copytree(pretrained / "siglip", tmp_path / COMMIT))

    def download_snapshot(name, revision, **_):
        if name != "acme/siglip" or revision not in (None, COMMIT) or not directory.exists():
            raise LocalEntryNotFoundError(name)
        return directory

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(delta_encoder, "_MIN_ROUNDED_VALUES", 2000)
    return directory


@pytest.fixture
def model(base_directory):
    encoder, text = load_vit(str(base_directory)).encoder, load_text_tower(str(base_directory))
    config = MixedConfig(encoder=encoder.config, text=text.config)
    model = MixedModel(config, (base_directory / "tokenizer.json").read_bytes()).requires_grad_(False)
    model.encoder.load_state_dict(encoder.state_dict())
    model.rounded.load_state_dict(encoder.bfloat16().state_dict())
    model.text.load_state_dict(text.state_dict())
    model.get_parameter(TUNED).add_(0.02 * torch.randn(96, 32))
    model.encoder.norm.bias[3] += 1e-6
    model.block_copy.load_state_dict(model.encoder.blocks[1].state_dict())
    model.training_image_record = b"record"
    return model


def save_and_load(model, directory, **options):
    model.save_pretrained(directory, compact=True, **options)
    return MixedModel.from_pretrained(directory, "cpu").requires_grad_(False)


def count_stored_bytes(directory):
    sizes = {}
    for path in directory.glob("trained-*"):
        for name, chunk in load_file(path).items():
            sizes[name.split(":")[0]] = sizes.get(name.split(":")[0], 0) + chunk.nbytes
    return sizes


def compute_errors(actual, expected):
    """Return the relative error of each tensor that differs."""
    pairs = zip(expected.state_dict().items(), actual.state_dict().values())
    return {name: float((x - y).norm() / x.norm()) for (name, x), y in pairs if not x.equal(y)}


def test_default_is_lossless_stores_only_trained_tensors_and_then_works_offline(
    model, base_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(delta_encoder, "MAX_FILE_BYTES", 40_000)
    model.save_pretrained(delta := tmp_path / "delta", compact=True)
    assert json.loads((delta / "thin.json").read_text())["base_models"]["acme/siglip"]["revision"] == COMMIT
    assert not (delta / "tokenizer.json").exists()
    shard_sizes = [path.stat().st_size for path in delta.glob("trained-*")]
    assert len(shard_sizes) > 2 and max(shard_sizes) <= 40_000
    trained = {*model.head.state_dict(prefix="head."), "block_copy.attention.qkv.weight", "encoder.norm.bias"}
    assert count_stored_bytes(delta).keys() == trained | {"counts", "flags", "scalar"}

    random_state = torch.get_rng_state()
    assert not compute_errors(MixedModel.from_pretrained(delta, "cpu"), model)
    assert torch.get_rng_state().equal(random_state)
    shutil.rmtree(base_directory)
    loaded = MixedModel.from_pretrained(delta, "cpu")
    assert (loaded.tokenizer, loaded.training_image_record) == (model.tokenizer, b"record")


def test_finetuned_copy_of_a_rounded_model_adds_no_error_and_little_size(model, tmp_path):
    base = save_and_load(model, tmp_path / "base", max_error=0.02)
    errors = compute_errors(base, model)
    assert {TUNED, "head.0.weight", "head.1.weight"} <= errors.keys() and max(errors.values()) <= 0.02
    base_sizes = count_stored_bytes(tmp_path / "base")

    base.save_pretrained(tmp_path / "complete")
    shutil.rmtree(tmp_path / "base")
    finetuned = MixedModel.from_pretrained(tmp_path / "complete", "cpu").requires_grad_(False)
    finetuned.head_copy[0].weight += 5e-4 * torch.randn(200, 128)
    finetuned.block_copy.attention.qkv.weight += 1e-3 * torch.randn(96, 32)
    assert not compute_errors(save_and_load(finetuned, tmp_path / "lossless"), finetuned)
    rounded = save_and_load(finetuned, tmp_path / "rounded", max_error=0.002)
    errors = compute_errors(rounded, finetuned)
    assert errors.keys() == {"head_copy.0.weight", "block_copy.attention.qkv.weight"} and max(errors.values()) <= 0.002
    sizes = count_stored_bytes(tmp_path / "rounded")
    assert sizes["head.0.weight"] == base_sizes["head.0.weight"]
    # The difference from the original head needs about 3 bits per value, and the tensor itself would need 9.
    assert 8 * sizes["head_copy.0.weight"] / (200 * 128) < 4
    assert not compute_errors(save_and_load(rounded, tmp_path / "again", max_error=0.05), rounded)


def test_large_models_are_rounded_by_default_and_max_bytes_raises_the_error_bound(model, tmp_path, monkeypatch):
    monkeypatch.setattr(delta_encoder, "MAX_LOSSLESS_BYTES", 1000)
    assert 0 < max(compute_errors(save_and_load(model, tmp_path / "default"), model).values()) <= 0.002
    max_bytes = sum(path.stat().st_size for path in (tmp_path / "default").iterdir()) - 12_000
    model.save_pretrained(tmp_path / "small", compact=True, max_bytes=max_bytes)
    assert 0.85 * max_bytes < sum(path.stat().st_size for path in (tmp_path / "small").iterdir()) <= max_bytes
    for options, message in [({"max_bytes": 1000}, "over the limit"), ({"max_error": -1}, "max_error must be")]:
        with pytest.raises(UserError, match=message):
            model.save_pretrained(tmp_path / "invalid", compact=True, **options)
    assert not (tmp_path / "invalid").exists()


def test_corrupt_inputs_are_rejected_and_a_corrupt_cache_is_rebuilt(model, base_directory, tmp_path):
    model.save_pretrained(delta := tmp_path / "delta", compact=True)
    for path, message in [
        (base_directory / "model.safetensors", "model.safetensors is not the file of acme/siglip"),
        (delta / "trained-1.safetensors", "trained-1.safetensors is damaged"),
    ]:
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(UserError, match=message):
            MixedModel.from_pretrained(delta)
        path.write_bytes(content)
        assert not list(tmp_path.glob("cache/models-v1/*"))
    path = ModelDirectory.open(delta).path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    assert not compute_errors(MixedModel.from_pretrained(delta, "cpu"), model)
    (delta / "trained-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"Cannot read .*trained-1"):
        MixedModel.from_pretrained(delta)


def test_format_2_checkpoint_assembles_to_the_same_bytes_as_in_release_0_3_0(base_directory, tmp_path):
    """A run records the digest of its assembled `init` model."""
    (delta := tmp_path / "delta").mkdir()
    config = b'{"format_version": 2, "kind": "student"}'
    (delta / "config.json").write_bytes(config)
    quantized, scales = torch.randint(-127, 128, (96, 32), dtype=torch.int8), torch.rand(96, 1)
    save_file({"tuned": quantized, "tuned:scales": scales, "new": torch.ones(3)}, delta / "trained-1.safetensors")
    source = {"publisher": "acme/siglip", "tensor": "vision.blocks.0.attention.qkv.weight"}
    manifest = {
        "publishers": {"acme/siglip": {"revision": COMMIT, "sha256": {}, "lends": ["tokenizer.json"]}},
        "shards": ["trained-1.safetensors"],
        "tensors": {
            "tuned": {"shape": [96, 32], "dtype": "float32", **source},
            "new": {"shape": [3], "dtype": "float32"},
        },
    }
    (delta / "thin.json").write_text(json.dumps(manifest))
    stock = load_file(base_directory / "model.safetensors")
    base = torch.cat([stock[f"vision_model.encoder.layers.0.self_attn.{part}_proj.weight"] for part in "qkv"])
    weights = save({"tuned": base + quantized * scales, "new": torch.ones(3)})
    contents = config, weights, (base_directory / "tokenizer.json").read_bytes()
    expected = hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()[:16]
    assembled = ModelDirectory.open(delta).path
    assert compute_model_digest(assembled) == expected
    assert find_assembled_model(expected) == assembled


def test_modifying_a_loaded_model_does_not_modify_its_files(model, tmp_path, monkeypatch):
    monkeypatch.setattr("deixis_core.serialization.weights._MIN_MAPPED_BYTES", 0)
    model.save_pretrained(tmp_path / "complete")
    MixedModel.from_pretrained(tmp_path / "complete", "cpu").head[0].weight.detach().zero_()
    assert not compute_errors(MixedModel.from_pretrained(tmp_path / "complete", "cpu"), model)


def test_push_to_hub_is_compact_by_default_and_replaces_the_previous_model(model, tmp_path, monkeypatch):
    (repository := tmp_path / "repository").mkdir()

    def upload_folder(repo_id, folder_path, delete_patterns):
        for path in repository.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in delete_patterns):
                path.unlink()
        shutil.copytree(folder_path, repository, dirs_exist_ok=True)

    api = SimpleNamespace(create_repo=lambda name, **_: SimpleNamespace(repo_id=name), upload_folder=upload_folder)
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    model.push_to_hub("acme/model")
    assert (repository / "thin.json").exists() and not (repository / "model.safetensors").exists()
    model.head[0].weight += 1
    model.push_to_hub("acme/model", compact=False)
    assert not compute_errors(MixedModel.from_pretrained(repository, "cpu"), model)


def test_compact_command_writes_a_model_that_loads_by_its_bundled_name(base_directory, command, tmp_path, monkeypatch):
    stored = Path(__file__).parents[2] / "stored/format-2"
    assert not command("compact", stored / "grounder", "--out", tmp_path / "bundled/deixis-base")[0]
    assert "not empty" in command("compact", stored / "grounder", "--out", tmp_path / "bundled/deixis-base")[0]
    monkeypatch.setattr(hub, "BUNDLED_DIRECTORY", tmp_path / "bundled")
    monkeypatch.chdir(tmp_path)
    actual, expected = (ModelDirectory.open(source).load_weights() for source in ("deixis-base", stored / "grounder"))
    assert actual.keys() == expected.keys() and all(actual[name].equal(expected[name]) for name in expected)
    shutil.copytree(stored / "student", "deixis-base")
    assert deixis.load("deixis-base").KIND == "student"
