"""The `deixis` entry point: registers the subcommands and reports user errors without a traceback."""

import atexit
import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import deixis
from deixis.commands import compact, curate, demo, embed, evaluate, export, label, predict, track, train
from deixis_core.errors import UserError
from deixis_core.process import configure_process
from deixis_core.reporting.console import escape_control_characters

COMMANDS: dict[str, Callable[..., None]] = {
    "predict": predict.run_predict,
    "track": track.run_track,
    "label": label.run_label,
    "demo": demo.run_demo,
    "train": train.run_train,
    "recipes": train.show_recipes,
    "quickstart": train.run_quickstart,
    "eval": evaluate.run_eval,
    "score": evaluate.run_score,
    "export": export.run_export,
    "compact": compact.run_compact,
    "embed": embed.run_embed,
    "import": embed.run_import,
    "curate": curate.run_curate,
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, command in COMMANDS.items():
    app.command(name)(command)


@app.callback(help=deixis.__doc__, invoke_without_command=True)
def print_version(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"deixis {deixis.__version__}")
        raise typer.Exit


def main() -> None:
    configure_process()
    atexit.register(_skip_final_garbage_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="deixis")
    except UserError as error:
        _exit_with_error(str(error))
    except OSError as error:
        if error.errno is None:
            raise
        _exit_with_error(f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}.")


def _skip_final_garbage_collection() -> None:
    """It traverses all of torch's objects, which takes 7% of a `predict` command."""
    # These extensions are built with nanobind, which would print the uncollected objects as leaks.
    if sys.modules.keys().isdisjoint({"triton", "onnx"}):
        gc.freeze()


def _exit_with_error(message: str) -> None:
    sys.exit(f"Error: {escape_control_characters(message)}")
