"""Log messages, progress bars and tables. Results go to standard output, and everything else to standard error.

All terminal output passes through this module, which escapes the control characters in class and file names.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

IS_MAIN_PROCESS = os.environ.get("RANK", "0") == "0"

_LOG_INTERVAL_SECONDS = 30
# One unit of work can take minutes, and estimating the remaining time needs two of them.
_SPEED_WINDOW_SECONDS = 1800
# C0 controls except tab and newline, DEL, C1 controls, and the bidirectional overrides and isolates.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    r"""Replace each character that a terminal would interpret with its JSON escape, such as \u001b."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _escape_line(text: str) -> str:
    return escape_control_characters(text).replace("\n", "\\n")


def log_info(message: str) -> None:
    """Log a message that all ranks share. Only rank 0 prints it."""
    if IS_MAIN_PROCESS:
        log_warning(message)


def log_warning(message: str) -> None:
    """Log a message from the calling rank."""
    # While a progress bar is visible, rich redirects sys.stderr so that messages appear above the bar.
    print(escape_control_characters(message) + "\n", end="", file=sys.stderr, flush=True)


@lru_cache(maxsize=100_000)
def log_skipped_once(problem: str) -> None:
    """Log a skipped file once, however many epochs encounter it."""
    log_warning(f"Skipped: {_escape_line(problem)}")


def print_result(text: str) -> None:
    """Print to standard output, on rank 0. Valid JSON stays valid and keeps its value."""
    if IS_MAIN_PROCESS:
        print(escape_control_characters(text))


def print_tables(tables: list[list[list[str]]]) -> None:
    """Print tables to standard output, on rank 0. Each table is a list of rows, starting with the header."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    for header, *rows in tables if IS_MAIN_PROCESS else []:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for column_index, name in enumerate(header):
            table.add_column(Text(_escape_line(name)), justify="right" if column_index else "left")
        for row in rows:
            table.add_row(*(Text(_escape_line(cell)) for cell in row))
        Console(width=200).print(table)


@contextmanager
def show_progress(
    title: str,
    total: int,
    done: int = 0,
    *,
    visible: bool = True,
    estimate_setup: Callable[[], tuple[float, float]] | None = None,
) -> Iterator[Callable[..., None]]:
    """Show a progress bar, and yield `advance(count=1, note="")`. Without a terminal, log a line every 30 seconds.

    `estimate_setup` returns the elapsed and the remaining seconds of any work that only the first units do, such as
    filling a cache. That time is not extrapolated to the other units.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    get_setup_seconds = estimate_setup or (lambda: (0, 0))
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TextColumn("{task.fields[time]}", style="progress.remaining"),
        console=console,
        disable=not (visible and console.is_terminal and IS_MAIN_PROCESS),
        get_time=lambda: time.monotonic() - get_setup_seconds()[0],
        speed_estimate_period=_SPEED_WINDOW_SECONDS,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task_id = bar.add_task(_escape_line(title), total=total, completed=done, note="", time="")
        task, start_time = bar.tasks[0], time.monotonic()
        last_log_time = start_time

        def advance(count: int = 1, note: str = "") -> None:
            nonlocal last_log_time
            bar.update(task_id, advance=count, note=_escape_line(note) or task.fields["note"])
            if task.finished:
                task.fields["time"] = _format_duration(time.monotonic() - start_time)
            elif (seconds := task.time_remaining) is not None:
                task.fields["time"] = f"{_format_duration(seconds + get_setup_seconds()[1])} left"
            if not console.is_terminal and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                parts = [f"{title} {task.completed:.0f}/{total}", task.fields["note"], task.fields["time"]]
                log_info("  ".join(filter(None, parts)))

        yield advance


def _format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 60 else f"{seconds / 60:.1f} min"
