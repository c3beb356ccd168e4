"""The `--exemplar` option of `predict` and `label`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from deixis_core.errors import UserError

if TYPE_CHECKING:
    from deixis_grounding.inference.prompts import Exemplar

_SYNTAX = "[NAME=]IMAGE:X1,Y1,X2,Y2"
_HELP = "Find more objects like the one in this box, in pixels. Repeatable: examples with one NAME form one class."
Exemplars = Annotated[list[str] | None, Option("--exemplar", metavar=_SYNTAX, help=_HELP)]


def parse_exemplars(arguments: list[str] | None) -> dict[str, list["Exemplar"]]:
    """Return the exemplars by name. Those without a name are under the empty string."""
    from deixis_grounding.inference.prompts import Exemplar

    exemplars: dict[str, list[Exemplar]] = {}
    for argument in arguments or ():
        location, _, box = argument.rpartition(":")
        has_name = "=" in location and not Path(location).is_file()
        name, path = location.split("=", 1) if has_name else ("", location)
        if not path:
            raise UserError(f"--exemplar must have the form {_SYNTAX}, not {argument!r}.")
        exemplars.setdefault(name.strip(), []).append(Exemplar(Path(path).expanduser(), box.split(",")))
    return exemplars
