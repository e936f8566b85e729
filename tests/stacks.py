"""A catalog and a store over real workers, and a way to load whole datasets through them."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pytest

from h5prefetch.chunks.grid import chunk_box, chunk_counts
from h5prefetch.errors import Error
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.hdf5.pool import WorkerPool
from h5prefetch.hdf5.requests import Workers
from h5prefetch.model import dtypes, variable
from h5prefetch.model.layout import Layout
from h5prefetch.model.status import Tally
from h5prefetch.storage.reader import PosixReader
from h5prefetch.transfer.references import VariableValues
from h5prefetch.transfer.store import Store


class Stack:
    """The whole layer, driven as the daemon drives it."""

    def __init__(self, workers: Workers, roots: Sequence[Path] = ()) -> None:
        self.catalog = Catalog(workers, [str(root) for root in roots])
        self.store = Store(workers, PosixReader(8))
        self.tally = Tally()

    def layout(self, file: Path, path: str | bytes = "x", cwd: Path | str = "/") -> Layout:
        [match] = self.catalog.describe([bytes(file)], [os.fsencode(path)], os.fsencode(cwd))
        return match.layout

    def names(self, file: Path, *patterns: str | bytes) -> list[bytes]:
        matches = self.catalog.describe([bytes(file)], list(map(os.fsencode, patterns)), b"/")
        return [match.name for match in matches]

    def attempt(
        self, layout: Layout, block: tuple[int, ...] | None = None
    ) -> tuple[np.ndarray, dict[int, Error]]:
        """Load every chunk, shuffled, into dirty buffers. The errors are by chunk number."""
        shape, dtype = layout.shape, dtypes.decode(layout.dtype)
        block = block or layout.chunks or tuple(max(n, 1) for n in (3, *shape[1:])[: len(shape)])
        numbers = np.random.default_rng(0).permutation(math.prod(chunk_counts(shape, block)))
        out = np.empty((len(numbers), *block), variable.in_rows(dtype))
        out.reshape(-1).view(np.uint8)[:] = 0xA5
        chunks = [out[i, ...] for i in range(len(out))]
        errors = self.store.decode(layout, block, numbers, out, self.tally)
        whole = np.zeros(shape, out.dtype)
        for number, chunk in zip(numbers.tolist(), chunks, strict=True):
            start, extent = chunk_box(shape, block, number)
            place = [slice(a, a + n) for a, n in zip(start, extent, strict=True)]
            whole[(*place, ...)] = chunk[(*map(slice, extent), ...)]
        errors = {int(numbers[position]): error for position, error in errors.items()}
        return self._follow(layout, whole) if dtype.hasobject and not errors else (whole, errors)

    def _follow(
        self, layout: Layout, references: np.ndarray
    ) -> tuple[np.ndarray, dict[int, Error]]:
        """Its one error is by the value's number."""
        dtype, parts = dtypes.decode(layout.dtype), np.zeros(references.size, int)
        values = VariableValues(self.store, [layout], parts, None, self.tally)
        values.locate(references.ravel(), 0, 1 << 30)
        values.read(data := np.full(values.edges[-1], 0xA5, np.uint8))
        found = variable.from_bytes(data, values.edges.tolist(), dtype)
        return variable.as_array(found, dtype, layout.shape), dict(filter(None, [values.failure]))

    def load(self, layout: Layout, **options: Any) -> np.ndarray:
        whole, errors = self.attempt(layout, **options)
        assert not errors
        return whole

    def check(self, file: Path, path: str | bytes = "x") -> Layout:
        """Assert that a dataset loads as h5py reads it."""
        layout = self.layout(file, path)
        with h5py.File(file) as opened:
            expected = opened[path][...]
        self.assert_same(self.load(layout), expected)
        return layout

    @classmethod
    def assert_same(cls, actual: Any, expected: Any) -> None:
        assert type(actual) is type(expected)
        if not isinstance(expected, np.ndarray | np.generic):
            assert actual == expected
            return
        assert actual.shape == expected.shape
        assert dtypes.native(actual.dtype) == dtypes.native(expected.dtype)
        if expected.dtype.names:
            for name in expected.dtype.names:
                cls.assert_same(actual[name], expected[name])
        elif expected.dtype.hasobject:
            for pair in zip(actual.flat, expected.flat, strict=True):
                cls.assert_same(*pair)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.fixture(scope="session")
def workers() -> Iterator[WorkerPool]:
    pool = WorkerPool(2)
    yield pool
    pool.close()


@pytest.fixture
def make_stack(workers: WorkerPool) -> Iterator[Any]:
    stacks: list[Stack] = []

    def make(workers: Workers = workers, roots: Sequence[Path] = ()) -> Stack:
        stacks.append(Stack(workers, roots))
        return stacks[-1]

    yield make
    for stack in stacks:
        stack.store.reader.close()


@pytest.fixture
def stack(make_stack: Any) -> Stack:
    return make_stack()
