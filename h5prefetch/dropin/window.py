"""Plans a probe's reads into the daemon's window, and hands each out when it is really made.

A value is handed out only for the very dataset, version and index that it was planned for, so a
wrong guess is skipped and costs time alone.
"""

import contextlib
import time
from collections import deque
from dataclasses import dataclass

from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Slot
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dropin import costs, requests
from h5prefetch.dropin.lanes import Lane, Lanes
from h5prefetch.dropin.ledger import UnservedError, Why
from h5prefetch.dropin.order import Turn
from h5prefetch.dropin.probe import PATIENCE_SECONDS, Probe
from h5prefetch.dropin.sources import Read
from h5prefetch.model.arrays import Array

_MOST_SEARCHED = 4096
"""Guesses that a read waits for, in case zeros have sent the probe into an endless loop."""
_MOST_GUESSES = 200_000
"""Each takes some hundred bytes of this process."""
_FIRST_READS, _FIRST_SECONDS = 4, 1.0
"""The daemon's first decodes should serve a full window. That is worth the time that h5py would
take for so many reads, up to a limit."""
_EXAMPLES = 256
"""The guesses from which the window's fields are chosen."""
_LOOK_SECONDS = 0.005


@dataclass(slots=True, eq=False)
class _Guess:
    batch: int
    read: Read
    lane: Lane | None = None
    slot: int | None = None
    offset: int = 0
    """Within its lane's part of the slot."""
    passed: bool = False


class _Pace:
    """Spreads the training step over a batch's reads, as the daemon times its decoding by slots."""

    def __init__(self) -> None:
        self._batch = self._reads = 0
        self._each = self._seconds = 0.0

    def count(self, turn: Turn) -> None:
        if turn.batch != self._batch and self._reads:
            self._each, self._reads = turn.seconds / self._reads, 0
        self._batch, self._reads = turn.batch, self._reads + 1
        self._seconds += self._each

    def take(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds


class Window:
    def __init__(self, endpoint: Endpoint, lanes: Lanes, probe: Probe[Read]) -> None:
        self._endpoint, self._lanes, self.probe = endpoint, lanes, probe
        self._guesses: deque[_Guess] = deque()
        self._by_read: dict[tuple[int, Read], list[_Guess]] = {}
        self._unplanned: deque[_Guess] = deque()
        self._chosen: list[tuple[_Guess, Lane, int]] = []
        """For the slot that is being filled, each with its size."""
        self._chosen_bytes = 0
        self._channel: Channel | None = None
        self._fields: dict[Lane, int] = {}
        self._next_number = 0
        self._slot: Slot | None = None
        """The one before the channel's wanted one."""
        self._pace = _Pace()
        self.wasted = 0

    @property
    def is_spent(self) -> bool:
        return self.probe.ended and not self._guesses

    def take(self, turn: Turn, read: Read) -> Array | None:
        """None if it was not foreseen. Copy the values before the next call."""
        self._pace.count(turn)
        if (guess := self._find(turn.batch, read)) is None:
            return None
        while self._guesses[0] is not guess:
            self._pass(wasted=True)
        try:
            while not self._is_at_hand(guess):
                self._advance(guess)
        finally:
            self._pass(wasted=False)
        assert self._slot is not None
        assert guess.lane is not None
        return requests.values(self._slot, self._fields[guess.lane], guess.offset, guess.lane, read)

    def close(self) -> None:
        self.probe.close()
        self._close_channel()

    def _find(self, batch: int, read: Read) -> _Guess | None:
        searched = 0
        while True:
            while self._guesses and self._guesses[0].batch < batch:
                self._pass(wasted=True)
            if found := self._by_read.get((batch, read)):
                return found[0]
            if self.probe.ended or self.probe.batch > batch or searched > _MOST_SEARCHED:
                return None
            if (count := self._receive(PATIENCE_SECONDS)) is None:
                self.probe.close()
                self.probe.why = Why.PROBE_FAILED
            searched += max(1, count or 0)

    def _pass(self, wasted: bool) -> None:
        guess = self._guesses.popleft()
        guess.passed, key = True, (guess.batch, guess.read)
        if rest := self._by_read.pop(key)[1:]:
            self._by_read[key] = rest
        self.wasted += wasted

    def _receive(self, seconds: float) -> int | None:
        if (reads := self.probe.receive(seconds)) is None:
            return None
        for batch, read in reads:
            guess = _Guess(batch, read)
            self._lanes.notice(read.source)
            self._guesses.append(guess)
            self._unplanned.append(guess)
            self._by_read.setdefault((batch, read), []).append(guess)
        return len(reads)

    def _is_at_hand(self, guess: _Guess) -> bool:
        channel = self._channel
        return bool(channel and self._slot and guess.slot == channel.wanted - 1)

    def _advance(self, guess: _Guess) -> None:
        """Go one step towards the guess's slot, and keep the window full meanwhile."""
        self._let_go()
        deadline = time.monotonic()
        if guess.slot is None:
            self._lanes.find(guess.read)  # Raises if it cannot be served at all.
        if self._channel is None:
            deadline += min(_FIRST_SECONDS, _FIRST_READS * costs.seconds(guess.read))
            self._open(deadline)
        while (channel := self._channel) is not None:
            channel.busy_seconds += self._pace.take()
            more = self._fill(channel, deadline)
            if channel is not self._channel:
                return
            if channel.is_empty:
                self._plan(channel, partly=True)
            elif not more or channel.wait(_LOOK_SECONDS):
                self._slot = requests.next_slot(channel)
                return

    def _open(self, deadline: float) -> None:
        while len(self._guesses) < _EXAMPLES and self._receive(_left(deadline)) is not None:
            pass
        self._unplanned, examples = self._guesses.copy(), []
        self._chosen, self._chosen_bytes = [], 0
        for guess in self._guesses:
            guess.slot = None
            if lane := self._lane(guess):
                examples.append((lane, guess.read))
        self._fields = {lane: field for field, lane in enumerate(dict(examples))}
        self._channel = requests.open_channel(self._endpoint, examples, planned=True)
        self._next_number = 0

    def _fill(self, channel: Channel, deadline: float) -> bool:
        """Plan all that there is room for. True if the room is waiting for the probe."""
        while channel is self._channel and channel.has_room:
            if self._plan(channel, partly=self.probe.ended):
                continue
            if self.probe.ended:
                channel.ended = True
            if self.probe.ended or len(self._guesses) > _MOST_GUESSES:
                break
            if self._receive(_left(deadline)) is None:
                return True
            if time.monotonic() > deadline + _FIRST_SECONDS:
                return True
        return False

    def _plan(self, channel: Channel, partly: bool) -> bool:
        """Add a slot, if there are guesses enough to fill it or it may be `partly` filled."""
        while self._unplanned and len(self._chosen) < _MOST_SEARCHED:
            guess = self._unplanned[0]
            if (lane := self._lane(guess)) is None:
                self._unplanned.popleft()
                continue
            if lane not in self._fields:
                self._close_channel()  # A window's fields are fixed, so it takes a new one.
                return False
            size = lane.cut.nbytes(guess.read)
            if self._chosen and self._chosen_bytes + size > channel.slot_bytes:
                break
            self._chosen.append((self._unplanned.popleft(), lane, size))
            self._chosen_bytes += size
        if not (self._chosen and (partly or self._unplanned)):
            return False
        self._push(channel)
        return True

    def _lane(self, guess: _Guess) -> Lane | None:
        """None for one that is not to be read."""
        with contextlib.suppress(UnservedError):
            return None if guess.passed else self._lanes.find(guess.read)
        return None

    def _push(self, channel: Channel) -> None:
        items: list[list[int]] = [[] for _ in self._fields]
        ends = [0] * len(items)
        for guess, lane, size in self._chosen:
            field = self._fields[lane]
            guess.lane, guess.slot, guess.offset = lane, self._next_number, ends[field]
            items[field] += lane.items(guess.read)
            ends[field] += size
        plan = requests.plan(len(self._chosen), items, self._chosen_bytes)
        channel.push(lambda: plan)
        self._next_number += 1
        self._chosen, self._chosen_bytes = [], 0

    def _let_go(self) -> None:
        slot, self._slot = self._slot, None
        if slot is not None:
            slot.close()

    def _close_channel(self) -> None:
        self._let_go()
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())
