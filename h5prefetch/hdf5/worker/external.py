"""External storage: raw files, read by their stamps. HDF5 would open whatever has those names."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d, h5f, h5p, h5s
from numpy.typing import NDArray

from h5prefetch.hdf5.gate import Scope
from h5prefetch.hdf5.requests import Node
from h5prefetch.hdf5.worker import library
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.mappings import bounds
from h5prefetch.model.layout import Layout, MappedBox, Stamp
from h5prefetch.model.urls import is_url
from h5prefetch.storage.local import read_once


class RawFile(NamedTuple):
    stamp: Stamp
    offset: int
    nbytes: int


def locate(scope: Scope, node: Node, creation: Id) -> tuple[list[RawFile], bytes]:
    """The raw files, and the one folder that those with relative names are in."""
    beside, files = os.path.dirname(node.opened_as), []
    folders = [beside, os.path.dirname(node.file.path), scope.cwd]
    if prefix := os.environb.get(b"HDF5_EXTFILE_PREFIX"):  # It overrules ours.
        folders = [os.path.abspath(prefix.replace(b"${ORIGIN}", beside))]
    for name, offset, nbytes in map(creation.get_external, range(creation.get_external_count())):
        if is_url(node.file.path):
            stamp, _ = scope.beside_remote(name, node)
        elif os.path.isabs(name):
            stamp = scope.stamp(name)
        else:
            stamp, folder = scope.search(name, folders, node)
            folders = [folder]
        files.append(RawFile(stamp, offset, nbytes))
    return files, folders[0]


def boxes(files: Sequence[RawFile], layout: Layout) -> tuple[MappedBox, ...]:
    """One for each file, if all hold whole rows. Rows past a file's end are a gap of zeros."""
    (rows, *rest), origin = layout.shape, (0,) * len(layout.shape)
    row_bytes, found, first = math.prod(rest) * layout.itemsize, [], 0
    for stamp, offset, nbytes in files:
        declared = min(nbytes, (rows - first) * row_bytes)
        present = min(declared, max(0, stamp.size - offset))
        if offset < 0 or declared % row_bytes or present % row_bytes:
            return ()
        if present:
            shape = (present // row_bytes, *rest)
            source = Layout(stamp, layout.path, shape, layout.dtype, "contiguous", offset=offset)
            found.append(MappedBox(source, (first, *origin[1:]), shape, origin, shape))
        first += declared // row_bytes
    return tuple(found) if first == rows else ()


def read(
    files: Sequence[RawFile], stored: Id, wanted: Id, places: Id, out: NDArray[Any], as_: Id
) -> None:
    """Read the run of bytes that holds the `wanted` elements, and let HDF5 pick them from it."""
    shape, (first, last) = wanted.shape, bounds(wanted)
    axis = next((n for n, (a, b) in enumerate(zip(first, last, strict=True)) if a != b), len(shape))
    start = (*first[: axis + 1], *(0 for _ in shape[axis + 1 :]))
    stop = (*(n + 1 for n in last[: axis + 1]), *shape[axis + 1 :])
    extent, box = tuple(b - a for a, b in zip(start, stop, strict=True)), wanted.copy()
    if shape:
        box.select_hyperslab(start, (1,) * len(shape), block=extent)
    element = sum(at * math.prod(shape[n + 1 :]) for n, at in enumerate(start))
    size, run = stored.get_size(), h5s.create_simple((math.prod(extent),))
    raw = _bytes(files, element * size, math.prod(extent) * size)

    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fapl_core(backing_store=False)
    scratch = h5f.create(os.urandom(8).hex().encode(), h5f.ACC_TRUNC, fapl=access)
    dataset = h5d.create(scratch, b"run", stored, run)
    dataset.write(h5s.ALL, h5s.ALL, raw, stored)
    dataset.read(places, library.project(box, run, wanted), out, as_)


def _bytes(files: Sequence[RawFile], start: int, nbytes: int) -> NDArray[np.uint8]:
    """What lies past the end of a file is zeros, as in HDF5."""
    raw, base = np.zeros(nbytes, np.uint8), 0
    for file in files:
        first, stop = max(start, base), min(start + nbytes, base + file.nbytes)
        if first < stop:
            [data] = read_once(file.stamp, [(file.offset + first - base, stop - first)]).values()
            raw[first - start :][: len(data)] = np.frombuffer(data, np.uint8)
        base += file.nbytes
    return raw
