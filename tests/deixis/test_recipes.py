import pytest
import yaml
from tiny import write_json_lines

import deixis
from deixis import UserError
from deixis.inherited_settings import inherit_settings
from deixis.recipes import list_bundled_recipes, load_recipe
from deixis_core.data.config import Resolution


@pytest.mark.parametrize("name", list_bundled_recipes())
def test_printed_recipe_round_trips(name, command, tmp_path):
    code, output = command("recipes", name)
    (tmp_path / "copy.yaml").write_text(output)
    assert code == 0
    assert yaml.safe_load(output)["task"] == name.split("/")[0]
    assert load_recipe(tmp_path / "copy.yaml") == load_recipe(name)


def test_yaml_alias_is_expanded(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: pipeline/laptop\nstudent: {train: &a {steps: 7}}\ngrounder: {train: *a}")
    assert load_recipe(tmp_path / "mine.yaml").grounder.train.steps == 7


def test_overrides_apply_on_top_of_bases(tmp_path):
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfbase: pipeline/laptop\r\n\r\ngrounder: {train: {lr: 3e-4}}\r\n")
    recipe = load_recipe(tmp_path / "mine.yaml", ["grounder.train.steps=010", "grounder.expressions.labeller=null"])
    assert (recipe.grounder.train.lr, recipe.grounder.train.steps) == (3e-4, 10)
    assert recipe.grounder.expressions.labeller is None
    assert recipe.student == load_recipe("distill/laptop")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grounder.train.stpes=5", r"unknown key grounder\.train\.stpes\. Did you mean grounder\.train\.steps\?"),
        ("train.steps=5", r"unknown key train\. Did you mean student\.train or grounder\.train\?"),
        ("grounder.train.steps=many", r"grounder\.train\.steps: .*integer.*'many'"),
        ("grounder.train.steps=yes", r"grounder\.train\.steps: .*number"),
        ("grounder.train.lr=-1", "greater than 0"),
        ("grounder.vlm.text_experts.active=99", "cannot exceed count"),
        ("grounder.train.tokens=1000000000", r"grounder\.train\.tokens: .*less than"),
        ("grounder.train={tokens: 1000000, accumulation: 1000}", "tokens times accumulation"),
        ("grounder.head.candidates=1000000", r"head\.candidates: .*less than"),
        ("grounder.train.workers=100000", r"workers: .*less than"),
        ("grounder.train.seed=" + "9" * 30, r"seed: .*less than"),
        ("scenes.train=1000000000", r"scenes\.train: .*less than"),
        pytest.param("a." * 5000 + "b=1", "more than 20 parts", id="a long key"),
        ("steps", "Write key=value"),
    ],
)
def test_invalid_override_names_the_cause(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("pipeline/laptop", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: distill/laptop\ntrain: {steps: 1}\ntrain: {lr: 1}", "line 3.*train occurs twice"),
        ("base: mine.yaml", "its own base"),
        ("task: !!python/name:os.system", "not valid YAML"),
        pytest.param("a: " + "[" * 5000 + "]" * 5000, "more than 20 levels", id="deep"),
        pytest.param("a: &a {b: *a}", "more than 20 levels", id="its own alias"),
        pytest.param(
            "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}, z: *a{n}}}\n" for n in range(18)),
            "5,000 values",
            id="aliases of aliases",
        ),
        pytest.param("".join(f"a{n}: {{base: curation/default}}\n" for n in range(60)), "50 files", id="many bases"),
        pytest.param("#" * 200_000, "too large", id="large"),
        ("base: distill/laptp", "Did you mean distill/laptop"),
    ],
)
def test_invalid_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "mine.yaml")


@pytest.mark.parametrize("name", list_bundled_recipes())
def test_every_recipe_passes_a_dry_run(name, command, run, scenes, captions, small_recipes, tmp_path):
    images, labels = ["--data", scenes / "train"], ["--data", scenes / "train.json"]
    by_task = {
        "pipeline": labels,
        "distill": images,
        "grounding": [f"student={run}", *labels],
        "clip": ["--data", captions],
    }
    by_name = {
        "pipeline/quickstart": [],
        "pipeline/paper": [*images, *images, *labels],
        "pipeline/base": [*labels, *labels],
        "distill/paper-stage2": [f"init={run}", *images, *images],
        "grounding/finetune": labels,
        "grounding/refcoco-scratch": labels,
    }
    if (task := name.split("/")[0]) == "curation":
        arguments = ["curate", scenes / "train", "--recipe", name, "--size", 5]
    else:
        arguments = ["train", name, *by_name.get(name, by_task[task])]
    code, output = command(*arguments, "--out", tmp_path / "run", "--dry-run")
    assert code == 0
    assert task == "curation" or "estimated memory" in output
    assert not (tmp_path / "run").exists()


def resolve_settings(init, run_directory, *overrides):
    return inherit_settings(load_recipe("grounding/finetune", [f"init={init}", *overrides]), run_directory)


def test_printed_finetune_recipe_shows_the_settings_of_its_model(command):
    _, output = command("recipes", "grounding/finetune")
    assert [yaml.safe_load(output)[key] for key in ("head", "vlm", "resolution")] == [None] * 3
    assert "head: null  # from init:\n  # kind: regions\n" in output
    _, output = command("recipes", "grounding/finetune", "resolution.max_pixels=200704")
    assert yaml.safe_load(output)["resolution"]["square"] is True


def test_partly_set_section_takes_its_other_keys_from_init(regions_run, tmp_path):
    head = deixis.load(regions_run).config.head
    assert resolve_settings(regions_run, tmp_path, f"head.width={head.width}").head == head
    with pytest.raises(UserError, match=r"Remove resolution\.square"):
        resolve_settings(regions_run, tmp_path, "resolution.square=false")


def test_explicit_default_value_is_honored_also_in_the_stored_recipe(regions_run, scenes, tmp_path):
    default = Resolution()
    overrides = [f"init={regions_run}", f"resolution.max_pixels={default.max_pixels}", "train.steps=1", "variants=1"]
    row = {"image": str(scenes / "train/00000.png"), "text": "circle", "boxes": [[5, 5, 50, 50]]}
    data, options = write_json_lines(tmp_path / "a.jsonl", [row]), {"out": tmp_path / "run", "resume": True}
    deixis.train("grounding/finetune", data, overrides=[*overrides, "train.tokens=256"], **options)
    deixis.train(tmp_path / "run/recipe.yaml", data, **options)
    stored = load_recipe(tmp_path / "run/recipe.yaml")
    assert (stored.resolution, stored.head) == (default.model_copy(update={"square": True}), None)
    assert deixis.load(tmp_path / "run").config.resolution == stored.resolution


def test_explicit_encoder_learning_rate_turns_off_automatic_freezing():
    assert load_recipe("grounding/finetune").tune_encoder is None
    assert load_recipe("grounding/finetune", ["train.pretrained_lr_scale=0.1"]).tune_encoder is True
    assert load_recipe("grounding/finetune", ["tune_encoder=no", "train.pretrained_lr_scale=0.1"]).tune_encoder is False


def test_migrated_run_supplies_only_the_keys_that_are_unset(tmp_path):
    stored = {"task": "distill", "teachers": {"a": "b"}, "init": "c", "sizes": [{}], "train": {"lr": 0.5, "seed": 7}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(stored | {"train": {"lr": 0.25}}))
    train = inherit_settings(load_recipe(tmp_path / "mine.yaml"), tmp_path).train
    assert (train.lr, train.seed, train.pretrained_lr_scale) == (0.25, 7, 1)


def test_unknown_device_is_refused(command, tmp_path):
    code, _ = command("train", "pipeline/quickstart", "--out", tmp_path / "run", "--device", "gpu")
    assert "Unknown device 'gpu'" in code
