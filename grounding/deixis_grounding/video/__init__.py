"""Tracking by detection in videos. Importing this package requires the `video` extra."""

from deixis_core.extras import require_extra

with require_extra("video", "Tracking"):
    import av  # noqa: F401
    import trackers  # noqa: F401
