"""What the fetches have learned: of files, and of how a sample's index becomes its reads.

Workers end with their epoch, so the loop's process keeps it. Each thing learned is also *news*,
which goes there with the next batch and on to the other workers.
"""

import bisect
import pickle
from collections import Counter, defaultdict, deque
from typing import Any

from h5prefetch.dropin.reads import Family, FileKey, Pick, Read, bounds, count

Step = tuple[Family, int]
"""Which of a sample's reads: the nth from datasets of that family."""
Slope = tuple[int, int]
"""An axis, and how far a read moves along it from one index to the next."""

_STILL: Slope = 0, 0
_MOST_KEPT = 200_000
_MOST_BYTES = 96 << 20
"""Of what is known of files. Nothing is replaced, which a shuffle over more would only pay for."""
_ENTRY_BYTES = 500


class _Files(dict[FileKey, dict[Any, Any]]):
    nbytes = 0


_shared = [_Files()]
"""For all of a process's loaders, since some programs make a new one for each epoch."""


class Knowledge:
    def __init__(self) -> None:
        if _shared[0].nbytes > _MOST_BYTES:
            _shared[0] = _Files()
        self.files = _shared[0]
        """By a file's version: what lies at each path, and the answers to other questions."""
        self.loader: dict[Any, Any] = {}
        self.rules: defaultdict[Step, Rule] = defaultdict(Rule)
        self._news: list[tuple[Any, ...]] | None = None

    @property
    def is_full(self) -> bool:
        return self.files.nbytes > _MOST_BYTES

    def of_file(self, key: FileKey) -> dict[Any, Any]:
        if (known := self.files.get(key)) is None:
            known = {}
            if not self.is_full:
                self.files[key] = known
                self.files.nbytes += _ENTRY_BYTES
        return known

    def learn(self, file: FileKey | None, key: Any, value: Any, nbytes: float = 0) -> None:
        if file is None:
            self.loader[key] = value
        elif key in (known := self.of_file(file)) or self.is_full:
            return
        else:
            known[key] = value
            self.files.nbytes += _ENTRY_BYTES + int(nbytes)
        if self._news is not None:
            self._news.append(("learn", file, key, value, nbytes))

    def correct(self, step: Step, index: int, read: Read) -> None:
        """A rule has failed to predict this read."""
        if self.rules[step].correct(index, read) and self._news is not None:
            self._news.append(("correct", step, index, read))

    def take_news(self) -> bytes:
        """Nothing counts as news before the first call."""
        news, self._news = self._news, []
        return pickle.dumps(news) if news else b""

    def hear(self, news: bytes) -> None:
        own, self._news = self._news, None
        for method, *arguments in pickle.loads(news):
            getattr(self, method)(*arguments)
        self._news = own


class Rule:
    """Predicts one of a sample's reads from its index. A wrong prediction costs time alone.

    It keeps the reads that it failed to predict, by index, and predicts another by moving the
    nearest of those along one axis. So arithmetic takes one kept read, cumulative offsets take one
    for each file, group or trajectory, and a table takes all and is known from its second epoch.
    """

    def __init__(self) -> None:
        self._indices: list[int] = []
        self._reads: dict[int, Read] = {}
        self._votes: deque[Slope | None] = deque(maxlen=16)
        self.slope: Slope | None = None
        self._free: dict[Slope | None, set[int]] = {}
        """Axes on which reads differ by chance, as crops do. Under None, for one index."""
        self._longest: dict[int, int] = {}
        """By axis. A window is shorter at the end of its dataset."""
        self._wanders = False
        """Whether one index has led to two datasets."""

    def predict(self, index: int) -> Read | None:
        """It may hold more than the read."""
        if self._wanders:
            return None
        if (read := self._reads.get(index)) is not None:
            free = self._free.get(None, set())
            if self.slope and self.slope[1]:
                free = free | self._free.get(self.slope, set())
            return _widened(read, free)
        if (slope := self.slope) is None:
            return None
        at = bisect.bisect(self._indices, index)
        near = self._indices[max(0, at - 1) : at + 1]
        for clipped in (False, True):
            for other in near:
                if read := self._moved(self._reads[other], index - other, slope, clipped):
                    return _widened(read, self._free.get(slope))
        return None

    def confirm(self) -> None:
        self._votes.append(self.slope)

    def correct(self, index: int, read: Read) -> bool:
        """Whether the read is kept."""
        for axis, pick in enumerate(read.picks):
            self._longest[axis] = max(self._longest.get(axis, 0), count(pick))
        at = bisect.bisect_left(self._indices, index)
        if (before := self._reads.get(index)) is not None:
            self._wanders |= _name(before) != _name(read)
            self._free.setdefault(None, set()).update(_differing(before, read))
            if before.source == read.source:
                return False
        elif len(self._indices) < _MOST_KEPT:
            self._vote(index, read, self._indices[max(0, at - 1) : at + 1])
            self._indices.insert(at, index)
        else:
            return False
        self._reads[index] = read
        return True

    def _vote(self, index: int, read: Read, near: list[int]) -> None:
        starts = [bounds(pick)[0] for pick in read.picks]
        alike = [other for other in near if self._reads[other].source == read.source]
        if not self._indices and index and index in starts:
            self._votes.append((starts.index(index), 1))
        elif alike:
            other = min(alike, key=lambda other: abs(other - index))
            kept = self._reads[other]
            steps = (
                divmod(start - bounds(pick)[0], index - other)
                for start, pick in zip(starts, kept.picks, strict=True)
            )
            slope = next(((a, n) for a, (n, rest) in enumerate(steps) if n and not rest), _STILL)
            moving = {slope[0]} if slope[1] else set()
            self._free.setdefault(slope, set()).update(_differing(kept, read) - moving)
            self._votes.append(slope)
        votes = Counter(vote for vote in self._votes if vote)
        sound = [vote for vote, n in votes.most_common() if 4 * n > len(self._votes)]
        self.slope = max(sound, key=lambda vote: vote != _STILL, default=None)
        if len(self._free) > 64:
            self._free = {key: self._free[key] for key in {None, *votes} & self._free.keys()}

    def _moved(self, read: Read, distance: int, slope: Slope, clipped: bool) -> Read | None:
        (axis, step), (source, picks) = slope, read
        if not step:
            return read
        pick, length, shift = picks[axis], source.shape[axis], distance * step
        moved: Pick
        if isinstance(pick, range):
            stop = pick.start + shift + self._longest[axis] * pick.step
            moved = range(pick.start + shift, min(stop, length) if clipped else stop, pick.step)
        else:
            moved = pick + shift if isinstance(pick, int) else tuple(p + shift for p in pick)
        if not count(moved) or bounds(moved)[0] < 0 or bounds(moved)[1] > length:
            return None
        return Read(source, (*picks[:axis], moved, *picks[axis + 1 :]))


def _name(read: Read) -> tuple[bytes, bytes]:
    return read.source.file, read.source.path


def _differing(one: Read, other: Read) -> set[int]:
    return {axis for axis, pick in enumerate(one.picks) if pick != other.picks[axis]}


def _widened(read: Read, free: set[int] | None) -> Read | None:
    if not free:
        return read
    picks = (range(read.source.shape[a]) if a in free else p for a, p in enumerate(read.picks))
    wide = Read(read.source, tuple(picks))
    return wide if read.is_worth(wide.nbytes) else None
