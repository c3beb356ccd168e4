"""Defers SIGTERM and SIGINT, so that training can save a checkpoint before it exits."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals received. A second SIGINT raises KeyboardInterrupt immediately.

    On exit, it calls `raise_for_signal` if a signal is still pending. It has no effect outside the main thread.
    """
    received: list[int] = []

    def record_signal(number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if number in received:
                raise KeyboardInterrupt
            # A buffered stream cannot be written from a handler that interrupted a write to it.
            with suppress(OSError):
                os.write(2, b"\nSaving a checkpoint. Press Ctrl-C again to exit without it.\n")
        received.append(number)

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, record_signal))
        yield received
    if received:
        raise_for_signal(max(received))


def raise_for_signal(number: int) -> NoReturn:
    """Raise KeyboardInterrupt for SIGINT, and SystemExit with the shell's status for any other signal."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
