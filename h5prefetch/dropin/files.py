"""Which file and which dataset one of h5py's objects is, and whether the file is still the same.

A file that is known, unchanged, from an earlier open is opened *lazily*: it gets a descriptor and
HDF5's lock, and HDF5 itself opens it only if something unknown is asked, or if the class keeps it
beyond the batch. So no file stays open or locked for longer than the class has it.
"""

import array
import contextlib
import fcntl
import functools
import io
import os
import weakref
from collections.abc import Callable
from math import prod
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5d, h5f, h5fd, h5g, h5i, h5s, h5t, h5z

from h5prefetch.chunks.filters import SHUFFLE, is_direct
from h5prefetch.dropin import decoding
from h5prefetch.dropin.ledger import Why
from h5prefetch.dropin.reads import ChunkIndex, FileKey, Source, family_of
from h5prefetch.model.layout import Filter
from h5prefetch.system.versions import unsettled_seconds, version_at, version_of

NOTE = "_h5prefetch"
"""An attribute of h5py's objects: a `Note`, or why there is none."""
_FSSPEC_FILE = "fsspec.implementations.local.LocalFileOpener"
_MOST_INDEXED_CHUNKS = 1 << 19
_MOST_REFERENCE_CHUNK = 2048
"""Elements. A compressed chunk of references is decoded anew for each value."""
_OLD_HDF5 = h5.get_libversion() < (1, 14, 4)
_KINDS = h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET
_LOCKING = os.environ.get("HDF5_USE_FILE_LOCKING")


class Handle:
    """A file that is open read-only."""

    def __init__(self, key: FileKey, descriptor: int, stream: Any = None) -> None:
        self.key, self.place = key, decoding.ByteSource(descriptor)
        self.stream = stream
        """The local file under a file object, which may be closed before h5py's is."""
        self.known: dict[Any, Any] = {}
        self.batch: object = None
        """The one in which it was last found unchanged."""
        self.number: Any = None
        """HDF5's, once that has opened it."""
        self.growing = False
        """Whether it was opened to follow a SWMR writer, and so is checked at each use."""
        self.name, self.cache_bytes = b"", 0
        """Its real path and h5py's chunk cache, once a dataset's description has needed them."""

    def is_unchanged(self) -> bool:
        """HDF5 goes on by what it has read before a change, and we cannot tell what that is."""
        if self.stream is not None and self.stream.closed:
            return False
        return version_of(os.fstat(self.place.descriptor)) == self.key[0] and not unsettled_seconds(
            self.key[0]
        )


class LazyHandle(Handle):
    """It stands in for the file's identifier too, until HDF5 has given one."""

    def __init__(
        self, key: FileKey, descriptor: int, stream: Any, name: Any, reopen: Callable[[Any], Any]
    ) -> None:
        super().__init__(key, descriptor, stream)
        self._name, self._reopen = name, reopen
        self._owns, self._open = stream is None, True
        self.file: Any = None
        self.id: Any = None

    @property
    def valid(self) -> bool:
        return self._open if self.file is None else bool(self.id.valid)

    def real(self) -> Any:
        """h5py's own file, or None if it has been closed."""
        with h5py._objects.phil:
            if self.file is None and self._open:
                if self._owns and (version_at(self._name) or ())[:2] != self.key[0][:2]:
                    # Its name has gone, or leads elsewhere by now.
                    self.stream, self._owns = io.FileIO(self.place.descriptor), False
                    self._name = self.stream
                file = self._reopen(self._name)
                self.id, self.file = file.id, file
                self.close()
                if self.stream is None:
                    self.place = decoding.ByteSource(self.id.get_vfd_handle())
                self.number = self.id.fileno
                _handles.setdefault(self.number, self)
        return self.file

    def close(self) -> None:
        owns, self._owns, self._open = self._owns, False, False
        if owns:
            os.close(self.place.descriptor)

    __del__ = close


class Note:
    __slots__ = "cached_in", "gate", "handle", "is_held", "last_chunks", "new", "path", "source"

    def __init__(self, handle: Handle, path: str, gate: Any, source: Source | str = "") -> None:
        self.handle, self.path = handle, path
        self.gate = gate
        """The object's identifier, or an ancestor's. Closing the file makes it invalid."""
        self.source = source
        """Of a dataset: its description, or why there is none."""
        self.last_chunks: object = None
        """Each of h5py's objects has a chunk cache of its own."""
        self.cached_in: object = None
        """The batch in which that was last judged to serve its reads."""
        self.is_held = False
        """Whether it has been read from before, and so is worth a shortcut."""
        self.new = False
        """Whether nothing had been read from the dataset before."""


_handles: "weakref.WeakValueDictionary[Any, Handle]" = weakref.WeakValueDictionary()
_streams: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()
"""Both by HDF5's number for a file, which all its open objects share."""


def stream_of(given: Any) -> Any:
    """Only objects that pass on a descriptor's bytes unchanged count. `gzip.open`'s does not."""
    if f"{type(given).__module__}.{type(given).__name__}" == _FSSPEC_FILE:
        given = given.f
    if type(given) is io.BufferedReader:
        given = given.raw
    return given if type(given) is io.FileIO and not (given.closed or given.writable()) else None


def note_stream(file: Any, given: Any) -> None:
    if (stream := stream_of(given)) is not None:
        _streams[file.id.fileno] = stream


def open_locked(name: Any, key: FileKey, options: dict[str, Any]) -> int | None:
    """None if anything is in the way, of which h5py should tell."""
    try:
        descriptor = os.open(name, os.O_RDONLY | os.O_CLOEXEC)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        if (_LOCKING or options.get("locking")) not in ("FALSE", "0", "false", False):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if options.get("swmr"):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        if version_of(os.fstat(descriptor)) == key[0]:
            return descriptor
    os.close(descriptor)
    return None


def written_files() -> set[tuple[int, ...]]:
    """The devices and inodes that this process has open for writing, perhaps with no lock."""
    found: set[tuple[int, ...]] = set()
    for each in h5f.get_obj_ids(types=_KINDS):
        file = h5i.get_file_id(each)
        if file.get_intent() & h5f.ACC_RDWR and file.get_access_plist().get_driver() == h5fd.SEC2:
            found.add(version_of(os.fstat(file.get_vfd_handle()))[:2])
    return found


def identify(item: Any, manner: Any = None) -> Note | str:
    """For one of h5py's own objects. A `manner` says that its file has only just been opened."""
    is_file = isinstance(item, h5py.File)
    file = item.id if is_file else h5i.get_file_id(item.id)
    if (intent := file.get_intent()) & h5f.ACC_RDWR:
        return Why.WRITABLE
    stream = _streams.get(number := file.fileno)
    if stream is None and file.get_access_plist().get_driver() != h5fd.SEC2:
        return Why.DRIVER
    path = b"" if is_file else h5i.get_name(item.id)
    if not is_file and not (path and _place(file, path) == _place(item.id, b".")):
        return Why.DRIVER
    if (handle := _handles.get(number)) is None:
        descriptor = file.get_vfd_handle() if stream is None else stream.fileno()
        # Objects that were open before share what HDF5 has read, perhaps of an earlier version.
        if manner is None or h5f.get_obj_count(file, _KINDS) > 2 - is_file:
            manner = number
        key = version_of(os.fstat(descriptor)), manner
        handle = _handles[number] = Handle(key, descriptor, stream)
        handle.number, handle.growing = number, bool(intent & h5f.ACC_SWMR_READ)
    return Note(handle, path.decode(errors="surrogateescape").rstrip("/"), item.id)


def describe(dataset: Any, note: Note) -> Source | str:
    """Or why its reads stay with h5py."""
    identifier, handle = dataset.id, note.handle
    space, variable = identifier.get_space(), None
    (dtype, as_stored), shape = _type_of(identifier.get_type().encode()), space.shape
    if dtype.names:
        dtype = identifier.dtype  # Its names can be assigned, so it is not for sharing.
    if shape and as_stored and dtype.kind == "O" and _is_in_heaps(dataset, dtype):
        dtype, variable = decoding.REFERENCE, dtype
    if dtype.hasobject or dtype.subdtype or dtype.kind not in "biufcSV" or shape is None:
        return Why.TYPE
    name = handle.name = handle.name or os.readlink(b"/proc/self/fd/%d" % handle.place.descriptor)
    path = note.path.encode(errors="surrogateescape")
    common = handle.key, name, path, shape, dtype, family_of(name, path, dtype, len(shape))
    offset = identifier.get_offset()
    # Behind a user block, data that lies nowhere is said to lie at its last byte.
    if offset is not None and offset & (offset + 1):
        return Source(*common, offset, variable=variable) if as_stored else Why.TYPE
    creation = identifier.get_create_plist()
    if creation.get_layout() != h5d.CHUNKED:
        return Why.ELSEWHERE
    stages = map(creation.get_filter, range(creation.get_nfilters()))
    filters = tuple(Filter(number, "", parameters) for number, _, parameters, _ in stages)
    chunks = creation.get_chunk()
    handle.cache_bytes = handle.cache_bytes or identifier.get_access_plist().get_chunk_cache()[1]
    # The daemon has plugins that this process may lack, and then h5py's error is the right result.
    if not all(h5z.filter_avail(stage.id) for stage in filters):
        return Why.TYPE
    if variable is not None and filters and prod(chunks) > _MOST_REFERENCE_CHUNK:
        return Why.TYPE
    direct = as_stored and all(map(is_direct, filters)) and {f.id for f in filters} != {SHUFFLE}
    # HDF5 gives wrong coordinates for chunks where the one unlimited axis is not the first.
    limits = space.get_simple_extent_dims(True)
    direct &= limits.count(h5s.UNLIMITED) != 1 or limits[0] == h5s.UNLIMITED
    return Source(*common, 0, chunks, filters, handle.cache_bytes, direct, variable)


@functools.lru_cache(256)
def _type_of(encoded: bytes) -> tuple[Any, bool]:
    """NumPy's, and whether the stored bytes are just those of its values."""
    stored = h5t.decode(encoded)
    return stored.dtype, bool(stored == h5t.py_create(stored.dtype, logical=True))


def _is_in_heaps(dataset: Any, dtype: Any) -> bool:
    """Whether it is text or plain numbers, with references of the usual form."""
    element, file = dtype.metadata.get("vlen"), dataset.file.id.get_create_plist()
    is_numbers = isinstance(element, np.dtype) and element.kind in "iuf" and element.isnative
    is_plain = not element.metadata if is_numbers else isinstance(element, type)
    return is_plain and file.get_sizes() == (8, 8) and not file.get_userblock()


def index_chunks(dataset: Any, source: Source) -> ChunkIndex | None:
    grid = [-(-length // size) for length, size in zip(source.shape, source.chunks, strict=True)]
    # HDF5 gave wrong offsets behind a user block.
    if prod(grid) > _MOST_INDEXED_CHUNKS or (_OLD_HDF5 and dataset.file.userblock_size):
        return None
    offsets, sizes = array.array("q", [0]) * prod(grid), array.array("q", [0]) * prod(grid)
    raw_bytes = prod(source.chunks) * source.dtype.itemsize

    def note(chunk: Any) -> None:
        number = 0
        for start, size, length in zip(chunk.chunk_offset, source.chunks, grid, strict=True):
            if start >= size * length:
                return
            number = number * length + start // size
        # An edge chunk may be stored with no filter, and only its size says so.
        if not chunk.filter_mask and (chunk.size == raw_bytes) != bool(source.filters):
            offsets[number], sizes[number] = chunk.byte_offset, chunk.size

    try:
        dataset.id.chunk_iter(note)
    except (AttributeError, OSError, RuntimeError):
        return None
    return offsets, sizes


def _place(start: Any, path: bytes) -> Any:
    found = h5g.get_objinfo(start, path)
    return found.fileno, found.objno
