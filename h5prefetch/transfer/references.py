"""Follows references, and lays the variable-length values that they stand for end to end."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from h5prefetch.chunks.grid import damage
from h5prefetch.errors import BudgetError, Error
from h5prefetch.model import dtypes, variable
from h5prefetch.model.arrays import Array, offsets, run_edges
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.selection import Member
from h5prefetch.model.sizes import format_size
from h5prefetch.model.status import Tally
from h5prefetch.native import runs
from h5prefetch.system.memory import Region
from h5prefetch.transfer import fallback
from h5prefetch.transfer.heaps import HeapSearch
from h5prefetch.transfer.reading import RunReader
from h5prefetch.transfer.store import Store

_LOT = 1 << 15
"""Values that are looked for together. Each takes some hundred bytes meanwhile."""


class VariableValues:
    """First `locate`, which tells how large they are, and then `read`.

    Nothing is allocated by what a reference declares, until its heap has said the same.
    """

    def __init__(
        self, store: Store, layouts: Sequence[Layout], parts: Array, member: Member, tally: Tally
    ) -> None:
        """`parts` has, for each value, the position of its dataset in `layouts`."""
        self._store, self._layouts, self._member, self._tally = store, layouts, member, tally
        files: dict[Stamp, int] = {}
        self._parts = parts
        self._file = np.array([files.setdefault(each.file, len(files)) for each in layouts])
        self._reader = RunReader(store.reader, list(files), tally)
        self._file_sizes = np.array([file.size for file in files])
        self._starts, self._sizes = np.full(len(parts), -1), np.zeros(len(parts), np.int64)
        self._from_h5py: list[tuple[Array, Array, Array]] = []
        """Positions, and where each one starts in some bytes."""
        self.edges = offsets([])
        self.failure: tuple[int, Error] | None = None
        """The first value that cannot be read. Those from there on are left empty."""

    def locate(self, references: Array, buffer_bytes: int, most: int) -> None:
        """The values that would pass `most` bytes fail."""
        numbered = references["index"] == variable.BY_NUMBER
        stored = np.flatnonzero(
            ~numbered & (references["address"] > 0) & (references["length"] > 0)
        )
        for first in range(0, len(stored), _LOT):
            lot = stored[first : first + _LOT]
            self._search(lot, references[lot], buffer_bytes)
        positions = np.flatnonzero(numbered)
        positions = positions[self._parts[positions].argsort(kind="stable")]
        for a, b in pairwise(run_edges(self._parts[positions]).tolist()):
            self._ask_h5py(positions[a:b], references[positions[a:b]])
            if sum(len(data) for _, _, data in self._from_h5py) > most:
                self._fail(int(positions[b:].min(initial=positions[b - 1])), _too_large(most))
                break
        if (fitting := int(self._sizes.cumsum().searchsorted(most, "right"))) < len(references):
            self._fail(fitting, _too_large(most))
        if self.failure:
            self._sizes[self.failure[0] :] = 0
        self.edges = offsets(self._sizes)

    def read(self, memory: Array) -> None:
        for positions, starts, data in self._from_h5py:
            runs.copy(data, starts, memory, self.edges[positions], self._sizes[positions])
        wanted = np.flatnonzero((self._starts >= 0) & (self._sizes > 0))
        file = self._file[self._parts[wanted]]
        order = np.lexsort((self._starts[wanted], file))
        wanted = wanted[order]
        reads = self._starts[wanted], self._sizes[wanted], self.edges[wanted]
        self._reader.read(file := file[order], reads, Region(memory))
        for number, error in self._reader.errors.items():
            if len(failed := wanted[file == number]):
                self._fail(int(failed.min()), error)

    def _search(self, positions: Array, references: Array, buffer_bytes: int) -> None:
        parts, layouts = self._parts[positions], self._layouts
        base = np.array([layout.user_block for layout in layouts])
        width = np.array([_element_bytes(layout) for layout in layouts])
        heap = references["address"].clip(0, 1 << 56).astype(np.int64) + base[parts]
        keys = np.array([references["index"], heap, self._file[parts]], np.int64)
        order = np.lexsort(keys)
        keys, positions = keys[:, order], positions[order]
        new = np.diff(keys, prepend=-1).any(axis=0)
        index, heap, file = np.ascontiguousarray(keys[:, new])
        search = HeapSearch(self._reader, file, heap, index)
        search.run(self._file_sizes, buffer_bytes)
        found = new.cumsum() - 1
        starts, sizes = search.starts[found], search.sizes[found]
        declared = (references["length"] * width[parts])[order]
        sound = (starts >= 0) & (sizes == declared)
        self._starts[positions], self._sizes[positions] = starts, sizes * sound
        if not sound.all():
            at = np.flatnonzero(~sound)[positions[~sound].argmin()]
            mismatch = damage(f"it declares {declared[at]} bytes, and its heap holds {sizes[at]}")
            self._fail(int(positions[at]), search.error(found[at]) if starts[at] < 0 else mismatch)

    def _ask_h5py(self, positions: Array, references: Array) -> None:
        layout = self._layouts[self._parts[positions[0]]]
        try:
            data, starts, sizes, errors = fallback.read_values(
                self._store.workers, layout, self._member, references, self._tally
            )
        except Error as error:
            errors = {0: error}
        else:
            self._sizes[positions] = sizes
            self._from_h5py.append((positions, starts, data))
        for at, cause in errors.items():
            self._fail(int(positions[at]), cause)

    def _fail(self, position: int, cause: Error) -> None:
        if self.failure is None or position < self.failure[0]:
            layout = self._layouts[self._parts[position]]
            self.failure = position, type(cause)(f"cannot read a value of {layout}: {cause}")


def _element_bytes(layout: Layout) -> int:
    element = variable.flat_element(dtypes.decode(layout.dtype))
    return 0 if element is None else element.itemsize


def _too_large(most: int) -> BudgetError:
    return BudgetError(
        f"the values that are read together take more than {format_size(most)}; use a smaller "
        "batch_size, or raise the budget with H5PREFETCH_HOST_CACHE, --host-cache or [cache] host"
    )
