"""Undoes HDF5's filters without h5py, and with the GIL released.

imagecodecs loads an extension when one of its functions is first named, so a pipeline costs only
the codecs that it uses.
"""

import functools
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from h5prefetch.chunks import blosc, codec, framed, packed
from h5prefetch.chunks.codec import Codec, UnusualError
from h5prefetch.model.layout import Filter

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3

_WAYS = range(3)
_OPENING_TURNS = 2 * len(_WAYS)
_TURNS_BETWEEN_TRIALS = 32
_CODECS: dict[int, Callable[[tuple[int, ...]], Codec | None]] = {
    DEFLATE: lambda _: imagecodecs.deflate_decode,
    SHUFFLE: codec.shuffle,
    4: codec.szip,
    6: packed.scale_offset,
    307: lambda _: codec.bzip2,
    32000: lambda _: imagecodecs.lzf_decode,
    32001: lambda _: blosc.blosc,
    32004: lambda _: framed.lz4,
    32008: framed.bitshuffle,
    32013: packed.zfp,
    32015: lambda _: imagecodecs.zstd_decode,
    32026: lambda _: blosc.blosc2,
}
"""By filter id: the decoder for its parameters, or None where they need HDF5."""


class Inflater:
    """Chooses between libdeflate and the two ways in which `native/_inflate.c` inflates.

    Which is faster depends on the data and on the processor, so the loser still gets a turn now
    and then. Threads share it with no lock, since a lost update only costs a little speed.
    """

    def __init__(self) -> None:
        self._turns = count()
        self._costs = [float("inf")] * len(_WAYS)
        """The time for each stored byte."""

    def choose(self) -> int:
        turn = next(self._turns)
        if turn < _OPENING_TURNS or not turn % _TURNS_BETWEEN_TRIALS:
            return turn % len(_WAYS)
        return min(_WAYS, key=self._costs.__getitem__)

    def record(self, way: int, cost: float) -> None:
        # Page faults and neighbours only ever add time, so a rise is believed slowly.
        self._costs[way] = min(cost, 0.9 * self._costs[way] + 0.1 * cost)


class Pipeline(NamedTuple):
    """How to decode the chunks that share a filter mask."""

    decode: Codec | None
    """Undoes everything but `shuffled`. None when that leaves nothing to do."""
    shuffled: int
    """The element size of a shuffle that is undone last, for many chunks at once; else 0."""
    limit: int
    """The most bytes that a stored chunk can take."""
    inflater: Inflater | None
    """A faster way for several chunks, if all that `decode` does is inflate."""


def is_direct(stage: Filter) -> bool:
    """Whether this module can undo the filter."""
    return stage.id == FLETCHER32 or _codec(stage) is not None


@functools.lru_cache(maxsize=256)
def pipeline(filters: tuple[Filter, ...], mask: int, nbytes: int) -> Pipeline:
    """The decoder for chunks of `nbytes` that skipped the filters whose bits are set in `mask`."""
    stages = [
        stage
        for i, stage in enumerate(filters)
        if not mask >> i & 1 and (stage.id, stage.parameters) != (SHUFFLE, (1,))
    ]
    shuffled = 0
    first = stages[0] if stages and stages[0].id == SHUFFLE else None
    if first and is_direct(first) and nbytes % first.parameters[0] == 0:
        shuffled = stages.pop(0).parameters[0]
    decode, limit = None, nbytes
    for stage in stages:
        decode = _before(stage, limit, decode)
        if stage.id == FLETCHER32:
            limit += codec.CHECKSUM_BYTES
        elif stage.id != SHUFFLE:
            # Compression can grow data, most of all in tiny blocks, though never by this much.
            limit += 2 * nbytes + 1024
    inflates = [stage.id for stage in stages] == [DEFLATE]
    return Pipeline(decode, shuffled, limit, Inflater() if inflates else None)


def _before(stage: Filter, limit: int, rest: Codec | None) -> Codec:
    """Undo `stage`, which gives at most `limit` bytes, and then the `rest`."""
    if stage.id == FLETCHER32:
        then = rest or codec.copy
        return lambda data, out: then(codec.verified(data), out=out)
    undo = _codec(stage) or _leave_to_hdf5
    if rest is None:
        return undo
    return lambda data, out: rest(memoryview(undo(data, out=np.empty(limit, np.uint8))), out=out)


def _codec(stage: Filter) -> Codec | None:
    return _CODECS[stage.id](stage.parameters) if stage.id in _CODECS else None


def _leave_to_hdf5(data: memoryview, out: Any) -> Any:
    raise UnusualError
