"""The mappings of a virtual dataset, each made finite and tied to one source.

An unlimited mapping reaches as far as its source does. One with `%b` in a name stands for a source
for each block, up to the first that is missing. Both follow HDF5's default view.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from h5py import h5s

from h5prefetch.chunks.grid import Shape
from h5prefetch.hdf5.worker import library
from h5prefetch.hdf5.worker.library import Id

Measure = Callable[[bytes, bytes, bool], Shape | None]
"""The shape of a source, or None if it is missing. The flag says that it may well be."""


class Mapping(NamedTuple):
    file: bytes
    path: bytes
    virtual: Id
    source: Id | None
    """None if the source was missing when its extent was needed."""


class _Endless(NamedTuple):
    """A regular selection that has no end along one axis."""

    space: Id
    axis: int
    pattern: tuple[Shape, Shape, Shape, Shape]
    """Its start, stride, count and block."""

    @classmethod
    def of(cls, space: Id) -> "_Endless | None":
        if space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
            _, _, count, block = pattern = space.get_regular_hyperslab()
            for axis, pair in enumerate(zip(count, block, strict=True)):
                if h5s.UNLIMITED in pair:
                    return cls(space, axis, pattern)
        return None

    def slices_within(self, extent: int) -> int:
        start, stride, _, block = (values[self.axis] for values in self.pattern)
        span = max(extent - start, 0)
        if block == h5s.UNLIMITED:
            return span
        return span // stride * block + min(span % stride, block)

    def first_slices(self, slices: int) -> Id:
        block = self.pattern[3][self.axis]
        whole, rest = (0, slices) if block == h5s.UNLIMITED else divmod(slices, block)
        return self._select((0, whole, block), (whole, 1, rest))

    def block(self, number: int) -> Id:
        return self._select((number, 1, self.pattern[3][self.axis]))

    def _select(self, *runs: tuple[int, int, int]) -> Id:
        """Each run is its first block, its number of blocks and their length."""
        space = self.space.copy()
        space.select_none()
        for first, blocks, length in runs:
            if blocks and length:
                start, stride, count, block = map(list, self.pattern)
                start[self.axis] += first * stride[self.axis]
                count[self.axis], block[self.axis] = blocks, length
                space.select_hyperslab(
                    tuple(start), tuple(count), tuple(stride), tuple(block), h5s.SELECT_OR
                )
        return space


def read_mappings(dataset: Id, creation: Id, measure: Measure) -> tuple[list[Mapping], Shape, bool]:
    """The mappings that select anything, the dataset's shape, and whether sources decided it."""
    mappings: list[Mapping] = []
    lost: list[tuple[bytes, bytes, _Endless]] = []
    growing: list[_Endless] = []
    for i in range(creation.get_virtual_count()):
        virtual = creation.get_virtual_vspace(i)
        if virtual.get_select_type() == h5s.SEL_NONE:
            continue
        names, source = library.source_names(creation, i), creation.get_virtual_srcspace(i)
        file, path = _substituted(names, 0)
        if (endless := _Endless.of(virtual)) is None:
            mappings.append(Mapping(file, path, virtual, source))
            continue
        growing.append(endless)
        if (origin := _Endless.of(source)) is None:
            mappings += _numbered(names, endless, source, measure)
        elif (extent := measure(file, path, False)) is None or len(extent) <= origin.axis:
            lost.append((file, path, endless))
        elif slices := origin.slices_within(extent[origin.axis]):
            selections = endless.first_slices(slices), origin.first_slices(slices)
            mappings.append(Mapping(file, path, *selections))
    # Asked for the shape of a growing dataset, HDF5 would open the sources by itself.
    shape = _grown_shape(mappings, growing) if growing else dataset.shape
    for file, path, endless in lost:
        if slices := endless.slices_within(shape[endless.axis]):
            mappings.append(Mapping(file, path, endless.first_slices(slices), None))
    return mappings, shape, bool(growing)


def bounds(selection: Id) -> tuple[Shape, Shape]:
    """The first and last element of the box around a selection."""
    box: tuple[Shape, Shape] = selection.get_select_bounds() if selection.shape else ((), ())
    return box


def _numbered(
    names: tuple[bytes, bytes], endless: _Endless, source: Id, measure: Measure
) -> Iterator[Mapping]:
    for number in itertools.count():
        file, path = _substituted(names, number)
        repeats = number and (file, path) == _substituted(names, 0)
        if repeats or measure(file, path, number > 0) is None:
            return
        yield Mapping(file, path, endless.block(number), source)


def _substituted(names: tuple[bytes, bytes], number: int) -> tuple[bytes, bytes]:
    meanings = {b"%%": b"%", b"%b": b"%d" % number}
    file, path = (re.sub(rb"%[%b]", lambda match: meanings[match[0]], name) for name in names)
    return file, path


def _grown_shape(mappings: list[Mapping], growing: list[_Endless]) -> Shape:
    shape = list(growing[0].space.shape)
    for axis in {endless.axis for endless in growing}:
        shape[axis] = max((bounds(each.virtual)[1][axis] + 1 for each in mappings), default=0)
    return tuple(shape)
