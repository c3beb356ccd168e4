"""Collects the repairs and errors of loading a dataset, so that they are reported together at the end."""

from collections import Counter
from pathlib import Path

from deixis_core.errors import UserError
from deixis_core.reporting.console import log_info

_MAX_ERRORS_SHOWN = 20


class LoadWarnings:
    def __init__(self) -> None:
        self._warning_counts: Counter[str] = Counter()
        self._errors: list[str] = []

    def add_warning(self, description: str, count: int = 1) -> None:
        """Count `count` records that were repaired or skipped as `description` says."""
        self._warning_counts[description] += count

    def add_error(self, message: str | UserError) -> None:
        self._errors.append(str(message))

    def report(self, subject: Path | str) -> None:
        """Raise one UserError that lists every error. If there is none, log the warning counts under `subject`."""
        errors = list(dict.fromkeys(self._errors))
        if len(errors) == 1:
            raise UserError(errors[0])
        if errors:
            listing = format_examples(errors, _MAX_ERRORS_SHOWN, "\n  ")
            raise UserError(f"{subject}: {len(errors):,} problems.\n  {listing}")
        if counts := [f"{description}: {count:,}" for description, count in self._warning_counts.items() if count]:
            log_info(f"{subject}: {'; '.join(counts)}.")


def format_examples(items: list[str], limit: int = 5, separator: str = "; ") -> str:
    """Join the first `limit` items, followed by the number of the others."""
    return separator.join(items[:limit] + ([f"and {len(items) - limit:,} more"] if len(items) > limit else []))
