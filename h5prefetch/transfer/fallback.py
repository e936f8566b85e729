"""The fourth path: asks h5py, in a worker, for chunks and variable-length values."""

import math
import time
from functools import partial
from typing import Any

import msgspec
import numpy as np

from h5prefetch.chunks.grid import Shape, as_bytes, chunk_box
from h5prefetch.errors import ChangedError, DamagedError, Error
from h5prefetch.hdf5.requests import Node, Outcome, ReadChunks, ReadValues, Workers
from h5prefetch.model import variable
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.model.layout import Layout
from h5prefetch.model.selection import Member
from h5prefetch.model.status import Tally
from h5prefetch.planner.geometry import steps_of
from h5prefetch.storage.stamps import changed, is_current

_FEW_FILES = 16
_CRASHES = 3
_NEW_SOURCE = "the files that hold its values are no longer the same ones. Make a new Dataset"
_OUTCOME = msgspec.msgpack.Decoder(Outcome)
_VALUE_BYTES, _MOST_VALUES = 4 << 20, 4096
"""What a worker reads in one call. It is replaced if it grows by much more."""


class Fallback:
    """Fills some chunks of one dataset."""

    def __init__(
        self, workers: Workers, layout: Layout, block: Shape, out: list[Array], tally: Tally
    ) -> None:
        self.errors: dict[int, Error] = {}
        self._workers = workers
        self._layout = layout
        self._block = block
        self._out = out
        self._tally = tally

    def fill(self, numbers: list[int]) -> dict[int, Error]:
        """Gives the causes of failures, by position."""
        started = time.perf_counter()
        try:
            self._load(numbers, 0)
        except DamagedError:
            if len(numbers) == 1:
                raise
            self._load_singly(numbers)
        finally:
            self._tally.decode_seconds += time.perf_counter() - started
        return self.errors

    def _load_singly(self, numbers: list[int]) -> None:
        """Find the chunks that crash HDF5. Each costs new workers, so give up after a few."""
        crashes = 0
        for position, number in enumerate(numbers):
            try:
                self._load([number], position)
            except DamagedError as error:
                self.errors[position] = error
                crashes += 1
                if crashes == _CRASHES:
                    self.errors.update(dict.fromkeys(range(position, len(numbers)), error))
                    return

    def _load(self, numbers: list[int], first: int) -> None:
        layout = self._layout
        which = Node.of(layout), layout.cwd, hash(layout), layout.shape
        self._workers.call(
            ReadChunks(*which, self._block, numbers), partial(self._place, numbers, first)
        )

    def _place(self, numbers: list[int], first: int, frames: list[bytes], buffer: Any) -> None:
        *sent, last = frames
        outcome, at = _OUTCOME.decode(last), 0
        _verify(self._layout, outcome)
        self._tally.reads += 1
        for i, number in enumerate(numbers):
            _, extent = chunk_box(self._layout.shape, self._block, number)
            target = self._out[first + i]
            nbytes = math.prod(extent) * target.itemsize
            data, start, at = sent[i] if sent else buffer, 0 if sent else at, at + nbytes
            if i in outcome.failures:
                self.errors[first + i] = outcome.failures[i].error()
                continue
            chunk = np.frombuffer(data, np.uint8, nbytes, start)
            if nbytes == target.nbytes:
                as_bytes(target)[:] = chunk
            else:
                inside: Any = (*map(slice, extent), ...)
                target[inside] = chunk.view(target.dtype).reshape(extent)
            self._tally.chunks_decoded += 1
            self._tally.bytes_decoded += nbytes
            # HDF5 does not say what it read, so this counts what it gave.
            self._tally.bytes_read += nbytes


def number_references(shape: Shape, block: Shape, numbers: list[int], outs: list[Array]) -> None:
    """Fill chunks with references that name their values by number, for `read_values`."""
    steps, inside = steps_of(shape, 1), np.zeros((), np.uint64)
    for length, step in zip(block, steps, strict=True):
        inside = np.add.outer(inside, np.arange(length, dtype=np.uint64) * step)
    for number, out in zip(numbers, outs, strict=True):
        first = sum(map(int.__mul__, chunk_box(shape, block, number)[0], steps))
        out["length"], out["address"], out["index"] = 0, inside + first, variable.BY_NUMBER


def read_values(
    workers: Workers, layout: Layout, member: Member, references: Array, tally: Tally
) -> tuple[Array, Array, Array, dict[int, Error]]:
    """Some bytes, each value's start and size in them, and errors by position."""
    started = time.perf_counter()
    places = np.array([references["address"].view(np.int64), references["length"]], np.int64)
    order = places[0].argsort()
    at_once = min(_MOST_VALUES, 1 + _VALUE_BYTES // max(1, layout.element_bytes))
    which = Node.of(layout), layout.cwd, hash(layout), layout.shape
    *frames, last = workers.call(ReadValues(*which, member, places[:, order].tobytes(), at_once))
    outcome = _OUTCOME.decode(last)
    _verify(layout, outcome)
    sizes = np.frombuffer(b"".join(frames[::2]), np.int64)
    data, back = np.frombuffer(b"".join(frames[1::2]), np.uint8), order.argsort()
    tally.reads += 1
    tally.bytes_read += len(data)
    tally.decode_seconds += time.perf_counter() - started
    errors = {int(order[at]): failure.error() for at, failure in outcome.failures.items()}
    return data, offsets(sizes)[back], sizes[back], errors


def _verify(layout: Layout, outcome: Outcome) -> None:
    """Refuse values from any file but those described, which also upholds the roots."""
    for stamp in outcome.stamps:
        if stamp != layout.file and stamp not in layout.depends:
            # Only a file that was described may be named: this one could be outside the roots.
            known = [file for file in (layout.file, *layout.depends) if file.path == stamp.path]
            if not any(map(stamp.is_like, known)):
                raise changed(known[0]) if known else ChangedError(_NEW_SOURCE)
    # With thousands of sources, checking those that had no part would outlast the read.
    few = len(layout.depends) <= _FEW_FILES
    for stamp in {layout.file, *(layout.depends if few or outcome.growing else outcome.stamps)}:
        if not is_current(stamp):
            raise changed(stamp)
