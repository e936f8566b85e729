"""Warnings that point at the user's own line."""

import inspect
import warnings


def warn(message: str) -> None:
    """At the user's line, however deep in this package the fields were bound."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("h5prefetch."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
