"""Turns chunks of a dataset into values, by whichever path its layout allows."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5prefetch.chunks.grid import Out, Shape, chunk_at, chunk_error
from h5prefetch.errors import Error
from h5prefetch.hdf5.indexes import ChunkIndexes
from h5prefetch.hdf5.requests import Workers
from h5prefetch.model import dtypes
from h5prefetch.model.layout import Layout
from h5prefetch.model.status import Tally
from h5prefetch.model.variable import REFERENCE
from h5prefetch.storage.reader import Reader
from h5prefetch.transfer.direct import DirectLoad, Turns
from h5prefetch.transfer.fallback import FallbackLoad, number_references
from h5prefetch.transfer.planned import PlannedLoad, Targets
from h5prefetch.transfer.virtual import VirtualLoad


class Store:
    """Blocking, and safe to call from many threads.

    At most `decoders` of them decode at once. The others can still read, which keeps slow storage
    busy.
    """

    def __init__(self, workers: Workers, reader: Reader, decoders: int) -> None:
        self.reader = reader
        self.workers = workers
        self._decoders = Turns()
        for _ in range(decoders):
            self._decoders.put(None)
        self._indexes = ChunkIndexes(workers)

    def load(
        self, layout: Layout, block: Shape, numbers: NDArray[np.int64], out: Out, tally: Tally
    ) -> dict[int, Error]:
        """Write chunks into `out`, and give the errors of those that failed, by position.

        Args:
            block: The shape of a chunk: `layout.chunks` if there are any, and otherwise one run of
                elements, `(1, ..., 1, k, whole, ..., whole)`.
            numbers: Distinct row-major chunk numbers.
            out: C-contiguous, in the stored byte order. A variable-length type takes references,
                or else its members of fixed size. Parts outside the dataset hold anything.
        """
        try:
            causes = self._load(layout, block, numbers, out, tally)
        except Error as error:
            causes = dict.fromkeys(range(len(numbers)), error)
        return {
            position: chunk_error(layout, block, int(numbers[position]), cause)
            for position, cause in causes.items()
        }

    @contextlib.contextmanager
    def planned(
        self, layout: Layout, targets: Targets, tally: Tally
    ) -> Iterator[PlannedLoad | None]:
        """A quicker way to load these chunks, where there is one."""
        index = None
        if layout.storage == "chunked" and not dtypes.decode(layout.dtype).hasobject:
            with contextlib.suppress(Error):  # `load` tells what is wrong.
                index = self._indexes.get(layout)
        with self.reader.hold(layout.file) if index else contextlib.nullcontext() as read:
            if index is None or read is None:
                yield None
                return
            load = PlannedLoad(layout, index, read, self._decoders, targets)
            try:
                yield load
            finally:
                load.finish(tally)

    def ranges(self, layout: Layout) -> tuple[NDArray[Any], NDArray[Any]]:
        """The offsets and sizes of the bytes that are read directly."""
        if dtypes.decode(layout.dtype).hasobject:  # Its values may be anywhere.
            return np.array([0]), np.array([layout.file.size])
        if layout.storage == "chunked" and (index := self._indexes.get(layout)):
            return index.ranges
        nbytes = math.prod(layout.shape) * layout.itemsize
        return np.array([layout.offset]), np.array([nbytes * (layout.storage == "contiguous")])

    def forget(self, layouts: Iterable[Layout]) -> None:
        """Let these layouts' chunk indexes be dropped. A later load holds its index again."""
        for layout in layouts:
            self._indexes.forget([layout, *(box.source for box in layout.boxes)])

    def _load(
        self, layout: Layout, block: Shape, numbers: NDArray[np.int64], out: Out, tally: Tally
    ) -> dict[int, Error]:
        if not len(numbers):
            return {}
        variable = dtypes.decode(layout.dtype).hasobject
        # A reference does not say which source's heap it means, so those are left to h5py.
        if layout.storage == "virtual" and not variable:
            virtual = VirtualLoad(self.reader, self.load, layout, tally)
            virtual.run(block, numbers, out)
            return virtual.errors
        errors, rest = self._load_directly(layout, block, numbers, out, tally)
        outs = [chunk_at(out, position) for position in rest]
        if rest and variable and outs[0].dtype == REFERENCE:
            number_references(layout.shape, block, numbers[rest].tolist(), outs)
        elif rest:
            fallback = FallbackLoad(self.workers, layout, block, outs, tally)
            fallback.run(numbers[rest].tolist())
            errors |= {rest[at]: error for at, error in fallback.errors.items()}
        return errors

    def _load_directly(
        self, layout: Layout, block: Shape, numbers: NDArray[np.int64], out: Out, tally: Tally
    ) -> tuple[dict[int, Error], list[int]]:
        """Also gives the positions of the chunks that need h5py."""
        index = self._indexes.get(layout) if layout.storage == "chunked" else None
        if index is None and layout.storage != "contiguous":
            return {}, list(range(len(numbers)))
        direct = DirectLoad(self.reader, layout, block, out, tally)
        if index is None:
            direct.contiguous(numbers)
        else:
            direct.chunked(index, numbers, self._decoders)
        return direct.errors, direct.unusual
