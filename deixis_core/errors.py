"""Errors that the command line reports without a traceback."""

import errno


class UserError(Exception):
    """An error that the user can fix. The message names the file, key or value, and the fix."""


class WriteError(OSError, UserError):
    """A failed write, constructed like an OSError from `errno`, `strerror` and `filename`."""

    def __str__(self) -> str:
        advice = " Check that the disk has room." if self.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else ""
        return f"Cannot write {self.filename}: {self.strerror}.{advice}"
