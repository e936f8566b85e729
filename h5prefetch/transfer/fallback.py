"""Loads chunks through h5py, in a worker."""

import math
import time
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5prefetch.chunks.grid import Out, Shape, as_bytes, chunk_at, chunk_box
from h5prefetch.errors import ChangedError, DamagedError, Error
from h5prefetch.hdf5.requests import Node, Outcome, Read, Workers
from h5prefetch.model import dtypes
from h5prefetch.model.layout import Layout
from h5prefetch.model.status import Tally
from h5prefetch.storage.stamps import changed, is_current

_FEW_FILES = 16
_CRASHES = 3
_NEW_SOURCE = "the files that hold its values are no longer the same ones. Make a new Dataset"
_OUTCOME = msgspec.msgpack.Decoder(Outcome)
_ELEMENTS = msgspec.msgpack.Decoder(list[bytes])


class FallbackLoad:
    """One call of `Store.load`. `errors` gathers the causes, by position."""

    def __init__(
        self, workers: Workers, layout: Layout, block: Shape, out: Out, tally: Tally
    ) -> None:
        self.errors: dict[int, Error] = {}
        self._workers = workers
        self._layout = layout
        self._block = block
        self._out = out
        self._tally = tally
        self._dtype = dtypes.decode(layout.dtype)

    def run(self, numbers: list[int]) -> None:
        started = time.perf_counter()
        try:
            self._load(numbers, 0)
        except DamagedError:
            if len(numbers) == 1:
                raise
            self._load_singly(numbers)
        finally:
            self._tally.decode_seconds += time.perf_counter() - started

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
        *chunks, last = self._workers.call(
            Read(Node.of(layout), layout.cwd, hash(layout), layout.shape, self._block, numbers)
        )
        outcome = _OUTCOME.decode(last)
        self._verify(outcome)
        self._tally.reads += 1
        for i, (number, chunk) in enumerate(zip(numbers, chunks, strict=True)):
            if i in outcome.failures:
                self.errors[first + i] = outcome.failures[i].error()
                continue
            self._place(chunk, number, chunk_at(self._out, first + i))
            self._tally.chunks_decoded += 1
            self._tally.bytes_decoded += len(chunk)
            # HDF5 does not say what it read, so this counts what it gave.
            self._tally.bytes_read += len(chunk)

    def _verify(self, outcome: Outcome) -> None:
        """Refuse values from any file but those described, which also upholds the roots."""
        layout = self._layout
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

    def _place(self, chunk: bytes, number: int, target: NDArray[Any]) -> None:
        if not self._dtype.hasobject and len(chunk) == target.nbytes:
            as_bytes(target)[:] = np.frombuffer(chunk, np.uint8)
            return
        _, extent = chunk_box(self._layout.shape, self._block, number)
        if self._dtype.hasobject:
            flat = np.fromiter(_ELEMENTS.decode(chunk), object, math.prod(extent))
        else:
            flat = np.frombuffer(chunk, self._dtype)
        inside: Any = (*map(slice, extent), ...)
        target[inside] = flat.reshape(extent)
