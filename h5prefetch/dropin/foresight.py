"""When to start a probe, and when to stop believing one."""

from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dropin import probe
from h5prefetch.dropin.lanes import Lanes, refusal
from h5prefetch.dropin.ledger import Ledger, UnservedError, Why
from h5prefetch.dropin.order import Share, Turn
from h5prefetch.dropin.probe import DryRun
from h5prefetch.dropin.sources import Read
from h5prefetch.dropin.window import Window
from h5prefetch.errors import DaemonError, Error, WaitError
from h5prefetch.model.arrays import Array

_MOST_MISSES, _MOST_WASTED = 8, 64
"""A probe is dropped after so many more of either than its hits make up for."""
_HIT_WORTH = 3
_PROVEN_BATCHES = 8
"""A probe that was right for so long has only lost step, and another like it may do as well."""


class Foresight:
    """For one epoch of one process.

    The first probe cuts each sample short after its last read. If that one is wrong, the class may
    draw random numbers after reading, or may have kept the zeros of its first read. A second, which
    starts later and runs whole batches, follows both.
    """

    def __init__(self, endpoint: Endpoint, lanes: Lanes, ledger: Ledger, whole: bool) -> None:
        self._endpoint, self._lanes, self._ledger = endpoint, lanes, ledger
        self._attempts = [True, whole]
        """Whether each probe that is left runs whole batches. The next is the last."""
        self._window: Window | None = None
        self._first_batch = self._misses = self._wasted = 0
        self.turn = Turn()
        self.why: str = Why.MISSED
        """Why the latest read was not foreseen."""
        self.dry_run: DryRun | None = None
        """Set in a probe, which must end by calling its `finish`."""

    def start(self) -> None:
        """Fork a probe if one is due."""
        if self._window or self.dry_run or not self._attempts:
            return
        if isinstance(self.turn.order, str):
            self.why = self.turn.order
            return
        try:
            end = probe.start(self.turn.batch, self.turn.order, self._attempts[-1])
        except OSError:
            self._attempts, self.why = [], Why.PROBE_FAILED
            return
        if isinstance(end, DryRun):
            self.dry_run = end
        else:
            self._window = Window(self._endpoint, self._lanes, end)
            self._first_batch, self._misses, self._wasted = self.turn.batch, 0, 0

    def take(self, read: Read) -> Array | None:
        if (window := self._window) is None:
            return None
        try:
            values = window.take(self.turn, read)
        except (DaemonError, WaitError, UnservedError):
            raise
        except Error as error:
            self._attempts, self.why = [], refusal(error)
            self.close()
            return None
        credit = 0 if values is None else _HIT_WORTH
        self._misses = max(0, self._misses + (values is None) - credit)
        self._wasted, window.wasted = max(0, self._wasted + window.wasted - credit), 0
        self.why = Why.MISSED
        return values

    def review(self) -> None:
        """Call this once the values from `take` have been copied."""
        if (window := self._window) is None:
            return
        why = window.probe.why if window.is_spent else ""
        if self._misses >= _MOST_MISSES or self._wasted >= _MOST_WASTED:
            why = why or Why.UNPREDICTABLE
        if why:
            self.close()
            self._fail(why)
        elif window.is_spent:
            window.close()  # The epoch's last read: the daemon can have its memory back.

    def close(self) -> None:
        window, self._window = self._window, None
        if window is not None:
            window.close()

    def _fail(self, why: str) -> None:
        self.why = why
        workers = self.turn.order.workers if isinstance(self.turn.order, Share) else 1
        if why in (Why.PROBE_COSTLY, Why.UNSEALED):
            self._attempts = []
        elif self.turn.batch - self._first_batch < _PROVEN_BATCHES * workers:
            self._attempts.pop()
        if not self._attempts:
            self._ledger.hopeless = why
