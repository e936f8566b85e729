"""What a loop waits for: told while a wait lasts, and added up for `Loader.stats`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from h5prefetch.model.status import NOTICEABLE_WAIT, REMEDIES, ClientStatus, OwnCode
from h5prefetch.user import progress

EVERY_EPOCH = "in every epoch"
_ANSWER_SECONDS = 0.5


class BatchWait(progress.ProgressBar):
    """One wait for the daemon to finish a channel's next slot."""

    def __init__(self) -> None:
        super().__init__("h5prefetch: waiting for a batch")
        self._asked, self._most_work = 0.0, 0

    def ask(self, stats: Callable[[float], ClientStatus | None], patience: float) -> None:
        """Call this as often as you like. The slot may have come by the time that it returns."""
        if self.seconds < self._asked + progress.TICK_SECONDS / 2:
            return
        status = stats(min(patience, _ANSWER_SECONDS))
        self._asked = self.seconds
        if status is None or not status.work_left:
            self.tick()
            return
        if status.decode_seconds or status.read_seconds:
            decodes = status.decode_seconds > status.read_seconds
            self.label = f"h5prefetch: {'decoding' if decodes else 'reading'} a batch"
        is_filling = status.cached_in and status.disk_share < 1
        self.note = "first epoch only" if is_filling else EVERY_EPOCH
        self._most_work = max(self._most_work, status.work_left)
        self.update(self._most_work - status.work_left, self._most_work)


@dataclass(slots=True)
class Timing:
    """Seconds for which loops have stood still, by cause, which the daemon cannot see."""

    transform: float = 0.0
    sampler: float = 0.0
    boxes: float = 0.0
    daemon: float = 0.0
    _in_loops: float = 0.0
    _began: float | None = None

    def start(self) -> None:
        self.stop()
        self._began = time.perf_counter()

    def stop(self) -> None:
        self._in_loops, self._began = self._total(), None

    @contextlib.contextmanager
    def waiting(self, counts: bool) -> Iterator[None]:
        """The time inside is the daemon's, but for what the user's own code takes of it."""
        began = time.perf_counter() - self.sampler - self.boxes
        try:
            yield
        finally:
            if counts:
                self.daemon += time.perf_counter() - self.sampler - self.boxes - began

    def culprit(self) -> OwnCode | None:
        """The user's own code, if the loop waits for that noticeably, and more than for data."""
        own = self._own()
        longest = max(own, key=own.__getitem__)
        return longest if own[longest] > max(self.daemon, NOTICEABLE_WAIT * self._total()) else None

    def figures(self) -> dict[str, Any]:
        """For `Loader.stats`, over what the daemon says."""
        seconds = {f"{name}_seconds": value for name, value in self._own().items()}
        culprit = self.culprit()
        return seconds | ({"bottleneck": culprit, "remedy": REMEDIES[culprit]} if culprit else {})

    def _own(self) -> dict[OwnCode, float]:
        return {"transform": self.transform, "sampler": self.sampler, "boxes": self.boxes}

    def _total(self) -> float:
        return self._in_loops + (0.0 if self._began is None else time.perf_counter() - self._began)
