"""Tells the user about a long wait: a bar on a terminal or in a notebook, and lines in a log.

Nothing shows before `DELAY_SECONDS`, or while the logger "h5prefetch" is set above WARNING. There
is no thread, so whoever waits calls `update` or `tick` about every `TICK_SECONDS`.
"""

import inspect
import logging
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from h5prefetch.model.sizes import format_size

DELAY_SECONDS = 2.0
TICK_SECONDS = 0.5
_FRAME_SECONDS = 0.1
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5.0, 300.0
_log = logging.getLogger("h5prefetch")
_lines: dict[str, tuple[float, float]] = {}
"""By first label: when its last line was logged, and the pause before the next. The pause doubles
and outlasts the wait, so that a job whose every batch is slow does not fill its log."""


class Wait(NamedTuple):
    """A `ProgressBar` at one moment."""

    label: str
    unit: str
    note: str
    done: float
    total: float
    seconds: float


forward: Callable[[Wait], None] | None = None
"""Set in a worker process, whose long waits are to show in the loop's process instead."""


class ProgressBar:
    """One wait. `label` says what for, and `note` whether it recurs. Both may change meanwhile.

    `unit` is "B" for bytes, a plural such as "files", or empty to show only the share.
    """

    def __init__(self, label: str, unit: str = "", note: str = "") -> None:
        self.label, self.note, self._unit = label, note, unit
        self._kind, self._began = label, time.monotonic()
        self._done = self._total = self._drawn = self._expected = 0.0
        self._first: tuple[float, float] | None = None
        """The time and the amount from which the rate is measured."""
        self._bar: Any = None
        self._has_logged = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._has_logged and error is None:
            tell(f"{self.label}: done after {_duration(self.seconds)}")
        self.close()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def update(self, done: float, total: float | None) -> None:
        if self._first is None or not self._total or done < self._first[1]:
            self._first, self._expected = (self.seconds, done), 0.0
        elif total and done > max(self._done, self._first[1]):
            # Only now, so that the estimate counts down between the steps.
            pace = (self.seconds - self._first[0]) / (done - self._first[1])
            self._expected = self.seconds + pace * (total - done)
        self._done, self._total = done, total or 0.0
        self.tick()

    def tick(self) -> None:
        """Time has passed, with no news."""
        if self.seconds < DELAY_SECONDS or not _log.isEnabledFor(logging.WARNING):
            return
        if forward is not None:
            forward(Wait(self.label, self._unit, self.note, self._done, self._total, self.seconds))
        elif self._bar is not None or _is_watched():
            self._draw()
        else:
            self._log_line()

    def show(self, wait: Wait) -> None:
        """Take over what another process has forwarded."""
        if wait.unit != self._unit:
            self._first = None
        self.label, self._unit, self.note = wait.label, wait.unit, wait.note
        self.update(wait.done, wait.total)

    def close(self) -> None:
        if self._bar is not None:
            _log.removeFilter(self._make_room)
            self._bar.close()
        self._bar, self._has_logged = None, False

    def _log_line(self) -> None:
        last, pause = _lines.get(self._kind, (0.0, 0.0))
        if time.monotonic() >= last + pause:
            pause = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            _lines[self._kind], self._has_logged = (time.monotonic(), pause), True
            tell(self._heading() + self._figures("after ", "about "))

    def _draw(self) -> None:
        if self._bar is None:
            from tqdm import tqdm  # It keeps clear of the program's own bars.

            self._bar = tqdm(total=1, leave=False, dynamic_ncols=True, bar_format="{postfix}")
            _log.addFilter(self._make_room)
        elif self.seconds < self._drawn + _FRAME_SECONDS:
            return
        self._drawn, bar = self.seconds, self._bar
        bar.n, bar.desc, bar.unit = self._fraction(), self._heading(), self._figures()
        # The words say more than the bar, which gets only the room that they leave.
        columns = bar.ncols or 200
        room = min(20, columns // 10, columns - len(bar.desc) - len(bar.unit) - 3)
        shown = f"|{{bar:{room}}}| " if self._total and room > 3 else ""
        bar.bar_format = f"{{desc}}{shown}{{unit}}"
        bar.refresh()

    def _make_room(self, _: logging.LogRecord) -> bool:
        """For a line of the log, which would otherwise follow the bar on its line."""
        if bar := self._bar:
            bar.clear()
        return True

    def _fraction(self) -> float:
        return min(1.0, self._done / self._total) if self._total else 0.0

    def _heading(self) -> str:
        return f"{self.label}: " + (f"{int(100 * self._fraction())}% " if self._total else "")

    def _figures(self, after: str = "", about: str = "") -> str:
        total, seconds = self._total, self.seconds
        figures = [after + _duration(seconds)]
        if total and self._unit:
            amount = format_size(int(total)) if self._unit == "B" else f"{total:,.0f} {self._unit}"
            figures.insert(0, f"of {amount}")
        if self._expected > seconds:
            figures.append(f"{about}{_duration(self._expected - seconds)} left")
        return ", ".join(figures) + (f" ({self.note})" if self.note else "")


def tell(text: str) -> None:
    """At INFO if that shows. A program that has set up no logging shows only warnings."""
    _log.log(logging.INFO if _log.isEnabledFor(logging.INFO) else logging.WARNING, "%s", text)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _is_watched() -> bool:
    """Whether a line can be drawn again: on a terminal, or in the output of a notebook's cell."""
    stream = sys.stderr
    return stream is not None and (stream.isatty() or type(stream).__name__ == "OutStream")


def warn(message: str) -> None:
    """At the user's line, however deep in this package the fields were bound."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("h5prefetch."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
