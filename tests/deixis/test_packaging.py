"""The declared dependencies, and the built wheel in an environment without extras."""

import ast
import os
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]

# These tests inspect an environment that `make install` has set up.
pytest.importorskip("hatchling")


def get_names(requirements):
    return {canonicalize_name(Requirement(requirement).name) for requirement in requirements}


def find_imported_modules():
    for package in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield node.module.partition(".")[0]


def test_declared_dependencies_equal_the_imported_ones():
    # torch installs its own version of Triton, on the platforms that have one.
    modules = set(find_imported_modules()) - sys.stdlib_module_names - {"triton"}
    distributions = packages_distributions()
    imported = get_names(distributions[module][0] for module in modules if not module.startswith("deixis"))
    user_extras = EXTRAS.keys() - {"all", "benchmarks", "dev"}
    assert imported == get_names(sum((EXTRAS[extra] for extra in user_extras), PYPROJECT["project"]["dependencies"]))
    assert Requirement(*EXTRAS["all"]).extras == user_extras


def link_dependencies(requirements, site_packages):
    """Symlink the installed distributions that `requirements` need, recursively: an install without a download."""
    pending, visited = [(requirement, "") for requirement in requirements], set()
    while pending:
        text, extra = pending.pop()
        requirement = Requirement(text)
        if text in visited or (requirement.marker and not requirement.marker.evaluate({"extra": extra})):
            continue
        visited.add(text)
        installed = distribution(requirement.name)
        for name in {line.partition("/")[0].split(",")[0] for line in installed.read_text("RECORD").splitlines()}:
            if name != "__pycache__" and not (site_packages / name).exists():
                (site_packages / name).symlink_to(installed.locate_file(name))
        pending += [(child, extra) for child in installed.requires or () for extra in requirement.extras or [""]]


USER_SCRIPT = """
import importlib.util, sys
import deixis
from deixis.cli import main

def run_command(*arguments):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as error:
        return error.code

assert deixis.__file__.startswith(sys.prefix) and not importlib.util.find_spec("gradio")
model, image = "runs/quickstart", "runs/quickstart/scenes/test/00000.png"
assert run_command("quickstart", *sys.argv[1:]) == 0
assert run_command("predict", model, image, "cross", "--save", "out.png") == 0
assert run_command("eval", model, "--data", f"{model}/scenes/test.jsonl", "--out", "report") == 0
options = ["--data", f"{model}/scenes/train.json", "--out", "runs/tuned"]
assert run_command("train", "grounding/finetune", f"init={model}", "train.steps=1", *options) == 0
assert '".[demo]"' in run_command("demo", model)
assert '".[export]"' in run_command("export", model, "--out", "onnx")
assert '".[video]"' in run_command("track", model, "clip.mp4", "cross")
"""


def test_wheel_trains_predicts_and_evaluates_without_extras(pretrained, tmp_path):
    def run_python(executable, *arguments, **options):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run([executable, *map(str, arguments)], check=True, env=environment, **options)

    venv.create(environment_directory := tmp_path / "venv", symlinks=True)
    python, (site_packages,) = environment_directory / "bin/python", environment_directory.glob("lib/*/site-packages")
    run_python(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    install = ["install", "--no-deps", "--no-index", "--no-compile", *tmp_path.glob("*.whl")]
    run_python(sys.executable, "-m", "pip", "--python", python, *install)
    assert all(entry.name.startswith("deixis") for entry in site_packages.iterdir())
    assert list(site_packages.glob("deixis-*/licenses/LICENSE"))
    assert (site_packages / "deixis_demo/page.js").is_file()
    link_dependencies(PYPROJECT["project"]["dependencies"], site_packages)
    run_python(environment_directory / "bin/deixis", "--version")

    (project := tmp_path / "project").mkdir()
    for name in ("demo", "vlm", "distill", "grounding"):
        (project / f"{name}.py").write_text("raise RuntimeError('Deixis imported a module of the user.')")
    overrides = [f"student.teachers={{siglip2: {pretrained / 'siglip'}, dinov2: {pretrained / 'dinov2-registers'}}}"]
    overrides += ["scenes={train: 20, test: 4}", "student.train.steps=2", "grounder.train.steps=2"]
    run_python(python, "-c", USER_SCRIPT, *overrides, cwd=project)
