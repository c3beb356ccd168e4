"""Shared fixtures. They import slow libraries on first use, so that tests that need no model start quickly."""

import gc
import hashlib
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

# The tests must pass offline, so any download is a failure.
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import yaml
from filelock import FileLock
from hypothesis import settings

import deixis
from deixis import cli
from deixis_core.reporting.console import log_skipped_once

# Importing torch and transformers allocates millions of long-lived objects, which frequent collections rescan.
gc.set_threshold(100_000)

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    log_skipped_once.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def _isolated_cache(tmp_path_factory):
    os.environ["DEIXIS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _skip_plotting_runs():
    """The suite writes hundreds of run reports, and matplotlib takes 50 ms per chart."""
    from deixis_core.training import run_report

    run_report.render_line_chart = lambda series, x_label, y_label: f"<figure>{y_label} by {x_label}</figure>"


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("DEIXIS_TEST_DATA"):
        pytest.skip("DEIXIS_TEST_DATA is not set")
    return Path(os.environ["DEIXIS_TEST_DATA"])


@pytest.fixture(scope="session")
def pretrained(pytestconfig, tmp_path_factory):
    """A directory of tiny pretrained models, copied from pytest's cache until their code or libraries change."""
    sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("tiny*.py"))]
    versions = [version(library) for library in ("torch", "transformers", "timm")]
    cached = pytestconfig.cache.mkdir("pretrained") / hashlib.sha256(repr(sources + versions).encode()).hexdigest()
    with FileLock(cached.with_suffix(".lock")):
        if not cached.exists():
            import tiny
            import tiny_clip

            directory = tmp_path_factory.mktemp("generated")
            tiny.save_all(directory)
            tiny_clip.save_all(directory)
            shutil.move(directory, cached)
    return shutil.copytree(cached, tmp_path_factory.mktemp("pretrained"), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def recipes(pretrained, tmp_path_factory):
    """Paths of tiny recipes by name: `student`, `grounder`, `clip` and `pipeline`."""
    import tiny

    directory = tmp_path_factory.mktemp("recipes")
    train = {"steps": 6, "tokens": 120, "log_every": 2, "save_every": 2, "precision": "fp32", "optimizer": "muon"}
    size = {"min_pixels": 0, "max_pixels": 80**2}
    contents = {
        "student": {
            "task": "distill",
            "teachers": {"siglip2": str(pretrained / "siglip"), "dinov2": str(pretrained / "dinov2-registers")},
            "encoder": tiny.ENCODER,
            "sizes": [size],
            "calibration_images": 12,
            "train": train,
        },
        "grounder": {
            "task": "grounding",
            "vlm": tiny.FUSION,
            "head": tiny.HEAD,
            "resolution": size,
            "expressions": {"per_image": 5},
            "train": train,
        },
        "clip": {
            "task": "clip",
            "teacher": str(pretrained / "siglip"),
            "image": {"timm": str(pretrained / "test_resnet"), "size": 32},
            "text": {"transformer": {"width": 32, "layers": 2, "length": 12}},
            "loss": {"intermediate": 1, "relational": 1, "modality": 1},
            "calibration_items": 12,
            "train": train | {"tokens": 32, "optimizer": "adamw", "weight_decay": 0.5},
        },
        "pipeline": {"task": "pipeline", "student": {"base": "student.yaml"}, "grounder": {"base": "grounder.yaml"}},
    }
    for name, content in contents.items():
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(content))
    return {name: directory / f"{name}.yaml" for name in contents}


@pytest.fixture(scope="session")
def run(recipes, tmp_path_factory):
    """A finished pipeline on generated scenes. Tests must not change its stages."""
    out = tmp_path_factory.mktemp("runs") / "tiny"
    return deixis.train(recipes["pipeline"], out=out, overrides={"scenes": {"train": 30, "test": 6}})


@pytest.fixture(scope="session")
def regions_run(recipes, run, tmp_path_factory):
    """A finished grounder with the region head, on the student of `run`. Tests must not change it."""
    import tiny

    overrides, out = tiny.REGIONS | {"student": str(run)}, tmp_path_factory.mktemp("regions") / "run"
    return deixis.train(recipes["grounder"], run / "scenes/train.json", out=out, overrides=overrides)


@pytest.fixture(scope="session")
def bundled_models(regions_run, tmp_path_factory):
    """Replaces the directory of bundled models, whose real deixis-base would download its base model."""
    directory = tmp_path_factory.mktemp("ready")
    shutil.copytree(regions_run / "model", directory / "deixis-base")
    return directory


@pytest.fixture
def small_recipes(pretrained, bundled_models, monkeypatch):
    import tiny_recipes

    tiny_recipes.shrink_recipes(monkeypatch, pretrained, bundled_models)


@pytest.fixture(scope="session")
def scenes(run):
    return run / "scenes"


@pytest.fixture(scope="session")
def captions(scenes, tmp_path_factory):
    import tiny_clip

    return tiny_clip.write_captions(scenes, tmp_path_factory.mktemp("captions") / "captions.jsonl")


@pytest.fixture
def command(monkeypatch, capsys):
    """A function that runs the command line in this process, and returns its exit code and standard output."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["deixis", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, capsys.readouterr().out

    return run_command
