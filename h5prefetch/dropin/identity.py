"""Turns an open h5py dataset into a `Source`, if the daemon is certain to find the same values."""

import contextlib
import io
import os
from typing import Any

from h5py import h5d, h5f, h5fd, h5g, h5i, h5z

from h5prefetch.dropin.costs import Handle
from h5prefetch.dropin.ledger import UnservedError, Why
from h5prefetch.dropin.sources import Source, Version, family_of, version_at, version_of

_REMEMBERED = 1 << 16
_FSSPEC_FILE = "fsspec.implementations.local.LocalFileOpener"

_sources: dict[tuple[Version, Any], Source] = {}
"""By the file's version and the dataset's address."""
_files: dict[Any, tuple[int, Version, int]] = {}
"""Each one's descriptor, its version then, and its chunk cache, by HDF5's number for it."""


def identify(dataset: Any) -> Handle:
    place = h5g.get_objinfo(dataset.id)
    if (opened := _files.get(place.fileno)) is None:
        file = h5i.get_file_id(dataset.id)
        if file.get_access_plist().get_driver() != h5fd.SEC2:
            raise UnservedError(Why.DRIVER)
        opened = _note_file(file, file.get_vfd_handle())
    descriptor, version, cache_bytes = opened
    # HDF5 still goes by what it read before a change, and a closed file object's number is reused.
    if version_of(os.fstat(descriptor)) != version:
        raise UnservedError(Why.CHANGED)
    key = version, place.objno
    if (source := _sources.get(key)) is None:
        source = _describe(dataset, descriptor, version)
        _remember(_sources, key, source)
    return Handle(source, descriptor, cache_bytes)


def note_file_object(file: Any, given: Any) -> None:
    """Only objects that pass on a descriptor's bytes unchanged count. `gzip.open`'s does not."""
    if f"{type(given).__module__}.{type(given).__name__}" == _FSSPEC_FILE:
        given = given.f
    if type(given) is io.BufferedReader:
        given = given.raw
    if type(given) is io.FileIO and not given.writable():
        with contextlib.suppress(UnservedError):
            _note_file(file.id, given.fileno())


def _note_file(file: Any, descriptor: int) -> tuple[int, Version, int]:
    if file.get_intent() & h5f.ACC_RDWR:
        raise UnservedError(Why.WRITABLE)
    opened = descriptor, version_of(os.fstat(descriptor)), file.get_access_plist().get_cache()[2]
    _remember(_files, file.fileno, opened)
    return opened


def _describe(dataset: Any, descriptor: int, version: Version) -> Source:
    creation, dtype, shape = dataset.id.get_create_plist(), dataset.dtype, dataset.shape
    if creation.get_layout() != h5d.CHUNKED:
        raise UnservedError(Why.UNCHUNKED)
    filters = tuple(creation.get_filter(n)[0] for n in range(creation.get_nfilters()))
    # The daemon has plugins that this process may lack, and then h5py's error is the right result.
    if dtype.hasobject or dtype.subdtype or not all(map(h5z.filter_avail, filters)):
        raise UnservedError(Why.TYPE)
    name, path = os.readlink(b"/proc/self/fd/%d" % descriptor), h5i.get_name(dataset.id)
    if version_at(name) != version:
        raise UnservedError(Why.CHANGED)
    if not path or _place(h5i.get_file_id(dataset.id), path) != _place(dataset.id, b"."):
        raise UnservedError(Why.DRIVER)
    family = family_of(name, path, dtype, len(shape))
    return Source(name, path, version, shape, dtype, creation.get_chunk(), filters, family)


def _place(start: Any, path: bytes) -> Any:
    found = h5g.get_objinfo(start, path)
    return found.fileno, found.objno


def _remember(known: dict[Any, Any], key: Any, value: Any) -> None:
    if len(known) >= _REMEMBERED:
        known.clear()
    known[key] = value
