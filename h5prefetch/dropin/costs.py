"""Whether h5py is slow enough at a read for the daemon to be faster.

It goes by the chunks that a read touches and never by a clock, so that a probe and the process
that it foresees for judge alike, and so does one run and the next.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import prod

from h5prefetch.dropin import selections
from h5prefetch.dropin.ledger import Family
from h5prefetch.dropin.sources import Read, Source

_CHUNK_SECONDS = 5e-6
_READ_RATE = 5e9
"""Bytes a second from the page cache."""
_FILTER_RATES = {1: 3e8, 4: 2e8, 6: 3e8, 307: 3e7, 32000: 6e8, 32013: 2e8}
"""Decoded bytes a second for gzip, szip, scale-offset, bzip2, LZF and ZFP."""
_OTHER_FILTER_RATE = 1.5e9
_COPY_RATE = 1e9
"""A served value is copied into its slot and out again, on pages that are often new."""
_FORESEEN_SECONDS = 2e-4
"""What a foreseen read costs beside its bytes, mostly in the probe."""
_ASKED_SECONDS = 1e-3
"""The same for a read that is a request of its own."""
_TRIAL_READS = 8
"""Enough to see whether a loop stays in the chunks that h5py has just decoded."""


def seconds(read: Read) -> float:
    """What h5py takes if its chunk cache has nothing of the read."""
    source = read.source
    each = 1 / _READ_RATE + sum(
        1 / _FILTER_RATES.get(n, _OTHER_FILTER_RATE) for n in source.filters
    )
    return _touched(read) * (_CHUNK_SECONDS + _chunk_bytes(source) * each)


def is_worth_asking(read: Read) -> bool:
    return _saving(read) > _ASKED_SECONDS


@dataclass(slots=True)
class Handle:
    """One of the user's h5py objects, each of which has a chunk cache of its own."""

    source: Source
    descriptor: int
    cache_bytes: int
    last_chunks: tuple[tuple[int, int], ...] | None = None


class Judge:
    """Watches the first reads of each family, and then keeps to its verdict."""

    def __init__(self) -> None:
        self._savings: defaultdict[Family, list[float]] = defaultdict(list)
        self._verdicts: dict[Family, bool] = {}

    def is_worth_serving(self, read: Read, handle: Handle) -> bool | None:
        """None while it is too early to say."""
        family = read.source.family
        if (verdict := self._verdicts.get(family)) is True:
            return True
        # Nothing that h5py has decoded before can help a read that overflows its chunk cache.
        overflows = _touched(read) * _chunk_bytes(read.source) > handle.cache_bytes
        if overflows and is_worth_asking(read):
            self._verdicts[family] = True
        elif verdict is None:
            savings = self._savings[family]
            savings.append(0 if _is_cached(read, handle) and not overflows else _saving(read))
            if len(savings) > _TRIAL_READS:
                # The first read decodes in any order of reading.
                self._verdicts[family] = sum(savings[1:]) > _TRIAL_READS * _FORESEEN_SECONDS
        return self._verdicts.get(family)


def _saving(read: Read) -> float:
    return seconds(read) - read.nbytes / _COPY_RATE


def _is_cached(read: Read, handle: Handle) -> bool:
    source, before = read.source, handle.last_chunks
    edges = zip(map(selections.bounds, read.picks), source.chunks, strict=True)
    handle.last_chunks = tuple((start // size, (stop - 1) // size) for (start, stop), size in edges)
    fits = prod(source.shape) * source.dtype.itemsize <= handle.cache_bytes
    return before is not None and (fits or before == handle.last_chunks)


def _touched(read: Read) -> int:
    chunks = 1
    for pick, size in zip(read.picks, read.source.chunks, strict=True):
        if not isinstance(pick, int):
            chunks *= min(len(pick), pick[-1] // size - pick[0] // size + 1)
    return chunks


def _chunk_bytes(source: Source) -> int:
    return prod(source.chunks) * source.dtype.itemsize
