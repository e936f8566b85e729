"""Keeps an error that the user holds on to from holding memory of the daemon's."""

import contextlib
import traceback
from collections.abc import Iterator
from types import FrameType


def let_go(error: BaseException) -> None:
    """Drop the variables of our finished frames, which reach slots, windows and whole loaders.

    The traceback prints as before, and the user's own frames stay whole for a debugger.
    """
    for frame in _frames(error):
        if frame.f_globals.get("__name__", "").startswith("h5prefetch."):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()


def _frames(error: BaseException) -> set[FrameType]:
    """Each frame keeps its caller alive, even one that the error has not passed through."""
    frames = set()
    for each in _chain(error):
        frame: FrameType | None
        for frame, _ in traceback.walk_tb(each.__traceback__):
            while frame is not None and frame not in frames:
                frames.add(frame)
                frame = frame.f_back
    return frames


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            waiting += each.__cause__, each.__context__
            yield each
