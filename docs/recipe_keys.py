"""Prints recipe-keys.md from the config classes."""

import json
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from deixis_core.config import Config

INTRODUCTION = """# Recipe keys

`make docs` generates this page from the config classes. [Recipes and runs](runs.md) explains how to set a key.

The default applies when neither the recipe nor an override sets the key. Bundled recipes set many keys, and
`deixis recipes NAME` prints their values. A key that links to a table is a section that holds the keys of that table,
as in `train.steps` or `grounder.vlm.text_experts.count`. A section whose default is `null` is off or automatic;
its table's defaults apply once you set one of its keys. With `init`, the unset keys of `head` and `vlm`, and
`resolution.square`, come from that model instead. If a section lists a default of its own, that applies only while
none of its keys is set.
"""


def flatten_annotation(annotation: Any) -> list[Any]:
    return [annotation, *(each for argument in get_args(annotation) for each in flatten_annotation(argument))]


def format_default(field: FieldInfo) -> str:
    """Return the field's default. For a section, that is the keys that differ from the defaults in its own table."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    plain_value = TypeAdapter(Any).dump_python(value, mode="json", exclude_defaults=True)
    return "" if isinstance(value, Config) and not plain_value else f"`{json.dumps(plain_value)}`"


def format_description(field: FieldInfo) -> str:
    description = " ".join((field.description or "This section holds the keys in the linked table.").split())
    if get_origin(field.annotation) is Literal:
        description += f" The choices are {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
    return description.strip().replace("|", r"\|")


def main() -> None:
    # Reading attribute docstrings from the source slows every command's start, so only this script enables it.
    Config.model_config["use_attribute_docstrings"] = True
    from deixis.recipes import RECIPE_CLASSES

    titles: dict[Any, str] = {recipe: f"task: {task}" for task, recipe in RECIPE_CLASSES.items()}
    queue = list(titles)
    print(INTRODUCTION, end="")
    for config in queue:
        print(f"\n## {titles[config]}\n\n| Key | Default | Description |\n|---|---|---|")
        for name, field in (item for item in config.model_fields.items() if item[0] != "task"):
            key, annotations = f"`{name}`", flatten_annotation(field.annotation)
            for section in (each for each in annotations if isinstance(each, type) and issubclass(each, Config)):
                if section not in titles:
                    # Different classes may have the same key, and each heading needs its own anchor.
                    is_ambiguous = name == "loss" or name in titles.values()
                    titles[section] = f"{titles[config].removeprefix('task: ')} {name}" if is_ambiguous else name
                    queue.append(section)
                key = f"[{key}](#{titles[section].replace(':', '').replace(' ', '-')})"
            print(f"| {key} | {format_default(field)} | {format_description(field)} |")


if __name__ == "__main__":
    main()
