"""A strict, bounded YAML parser for recipes."""

from collections.abc import Hashable
from typing import Any

import yaml

from deixis_core.errors import UserError

# Both are many times what the largest bundled recipe needs.
MAX_DEPTH, MAX_VALUES = 20, 5000


class _TooLargeError(Exception):
    pass


class _RecipeLoader(yaml.SafeLoader):
    """Standard YAML would keep the last of two equal keys, and read 010 as 8 and 1:30 as 90."""

    def construct_document(self, node: yaml.Node) -> Any:
        # Aliases are counted expanded, since a few lines of them can stand for billions of values.
        stack, value_count = [(node, 0)], 0
        while stack:
            current, depth = stack.pop()
            value_count += 1
            if depth > MAX_DEPTH or value_count > MAX_VALUES:
                raise _TooLargeError
            if isinstance(current, yaml.MappingNode):
                stack += [(child, depth + 1) for pair in current.value for child in pair]
            elif isinstance(current, yaml.SequenceNode):
                stack += [(child, depth + 1) for child in current.value]
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} occurs twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# Numbers stay strings, and pydantic converts them to each key's type.
for _tag in ("int", "float", "timestamp"):
    _RecipeLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse `text`. `origin` names it in error messages."""
    try:
        return yaml.load(text, _RecipeLoader)
    except (_TooLargeError, RecursionError):
        raise UserError(
            f"{origin} has more than {MAX_DEPTH} levels or {MAX_VALUES:,} values, with its aliases expanded. "
            "A recipe needs far fewer: see `deixis recipes NAME`."
        ) from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", "an unreadable character")
        raise UserError(f"{location} is not valid YAML: {problem}.") from None
