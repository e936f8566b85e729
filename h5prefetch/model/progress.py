"""A progress bar that shows only on a terminal, and only once a wait has grown long."""

import sys
import time
from typing import Any

DELAY_SECONDS = 2.0


class ProgressBar:
    def __init__(self, label: str, unit: str = "it") -> None:
        self._label, self._unit = label, unit
        self._began = time.monotonic()
        self._bar: Any = None

    def tick(self) -> None:
        """For a wait of unknown length, which shows only the time."""
        self.update(0, None)
        if self._bar is not None:
            self._bar.refresh()

    def update(self, done: int, total: int | None) -> None:
        if self._bar is None:
            if time.monotonic() - self._began < DELAY_SECONDS or not _is_terminal():
                return
            from tqdm import tqdm

            text = None if total else "{desc} [{elapsed}]"
            self._bar = tqdm(
                desc=self._label,
                total=total,
                initial=done,
                leave=False,
                bar_format=text,
                unit=self._unit,
                unit_scale=self._unit == "B",
            )
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
