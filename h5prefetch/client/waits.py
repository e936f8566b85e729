"""Tells the user what a long wait for a batch is for, from what the daemon says meanwhile."""

from collections.abc import Callable

from h5prefetch.model.status import ClientStatus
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
