"""The HDF5 files and datasets that a worker keeps open."""

import errno
import gc
import os
from collections.abc import Hashable
from typing import Any

from h5py import h5f, h5fd, h5g, h5p

from h5prefetch.errors import DamagedError, Error, MissingFileError
from h5prefetch.hdf5.gate import Scope, refusal
from h5prefetch.hdf5.requests import Node
from h5prefetch.hdf5.worker import formats, library
from h5prefetch.hdf5.worker.headers import Headers
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.remote_file import RemoteFile
from h5prefetch.model.layout import Stamp
from h5prefetch.model.urls import is_url
from h5prefetch.storage import local, writers
from h5prefetch.storage.stamps import are_versions, changed, is_current, is_open_as
from h5prefetch.user import absences

ROOT = 0
"""Stands for the address of a root group. The superblock is there, so no object can be."""

OPENED_AHEAD = 32
"""Remote files that will be opened in turn are fetched at least so far ahead."""
_MAX_FILES = 16
"""A shuffle over a virtual dataset goes from source to source, and an open costs many reads."""
_MAX_DATASETS = 20
_CHUNK_CACHE_BYTES = 1 << 20
_METADATA_CACHE_BYTES = 256 << 10
"""Counted as stored. In memory, metadata takes ten times that or more."""


def _access(locking: tuple[bool, bool] | None) -> Id:
    access = h5p.create(h5p.FILE_ACCESS)
    if locking is not None:
        access.set_file_locking(*locking)
    access.set_cache(0, 521, _CHUNK_CACHE_BYTES, 0.75)
    config = access.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    access.set_mdc_config(config)
    return access


# No lock is held, so that no writer is kept out. Stamps catch them anyway. But a file that
# this process already has open can be opened again only with the same settings.
_ACCESSES = [_access(mode) for mode in ((False, False), None, (True, False), (False, True))]


class Files:
    """Small LRUs of both. HDF5 closes a file once nothing refers to it or to its objects."""

    def __init__(self, alone: bool) -> None:
        """`alone` says that nothing else in the process has HDF5 files open."""
        self._alone = alone
        self.faults: list[Error] = []
        """Of the fetches that HDF5 has asked for."""
        self._files: dict[Stamp, Id] = {}
        self._datasets: dict[tuple[Stamp, Hashable], Any] = {}
        self._plain: tuple[Stamp, local.OpenFile, Headers | None] | None = None

    def root(self, path: bytes, scope: Scope) -> Node:
        """The root group of the file at `path`."""
        try:
            return Node(scope.stamp(path), path, b"/", ROOT)
        except MissingFileError:
            if b"\0" in path or is_url(path) or not (why := absences.explain(path)):
                raise
            raise MissingFileError(f"there is no file {os.fsdecode(path)}; {why}") from None

    def file(self, stamp: Stamp) -> Id:
        file = self._files.pop(stamp, None)
        if file is None:
            self._drop_versions(stamp)
            _make_room(self._files, _MAX_FILES)
            file = _open_remote(stamp, self.faults) if is_url(stamp.path) else self._open(stamp)
        self._files[stamp] = file
        return file

    def headers(self, stamp: Stamp) -> Headers | None:
        """None where only HDF5 can read the file, or say why it cannot. It lasts until the next."""
        if self._plain is None or self._plain[0] != stamp:
            self.close_headers()
            try:
                file = local.OpenFile(stamp)
            except OSError:
                return None
            self._plain = stamp, file, Headers.of(file.read, stamp.size)
        return self._plain[2]

    def close_headers(self) -> None:
        if self._plain is not None:
            self._plain[1].close()
            self._plain = None

    def object(self, node: Node) -> Id:
        file = self.file(node.file)
        if node.address == ROOT:
            return h5g.open(file, b"/")
        return library.open_by_address(file, node.address)

    def kept(self, stamp: Stamp, key: Hashable) -> Any:
        return self._datasets.get((stamp, key))

    def keep(self, stamp: Stamp, key: Hashable, dataset: Any) -> None:
        """Keep something that holds a dataset of this file open."""
        self._datasets.pop((stamp, key), None)
        _make_room(self._datasets, _MAX_DATASETS)
        self._datasets[stamp, key] = dataset

    def close(self) -> None:
        self._datasets.clear()
        self._files.clear()

    def _open(self, stamp: Stamp) -> Id:
        """Garbage may still hold an earlier version open, whose caches HDF5 would share."""
        file, kept = _open(stamp), (other.instance_mark for other, _ in self._datasets)
        if self._alone and h5f.get_obj_count(file) > 1 and stamp.instance_mark not in kept:
            del file
            gc.collect()
            return _open(stamp)
        return file

    def _drop_versions(self, stamp: Stamp) -> None:
        """HDF5 would share the stale caches of an earlier version with the new one."""
        for other in (*self._files, *(file for file, _ in self._datasets)):
            if are_versions(other, stamp):
                self.close()


def _make_room(entries: dict[Any, Any], limit: int) -> None:
    while len(entries) >= limit:
        del entries[next(iter(entries))]


def _open(stamp: Stamp) -> Id:
    # HDF5 would wait for ever on a FIFO put in the file's place.
    if not is_current(stamp):
        raise changed(stamp)
    try:
        file = _open_compatibly(stamp.path, h5f.ACC_RDONLY)
    except library.FAULTS as error:
        raise _open_error(stamp, error) from None
    if not is_open_as(stamp, file.get_vfd_handle()):
        raise changed(stamp)
    return file


def _open_remote(stamp: Stamp, faults: list[Error]) -> Id:
    access = _access((False, False))
    access.set_fileobj_driver(h5fd.fileobj_driver, RemoteFile(stamp, faults))
    try:
        return h5f.open(stamp.path, h5f.ACC_RDONLY, access)
    except library.FAULTS as error:
        raise _open_error(stamp, error) from None


def _open_compatibly(path: bytes, flags: int, attempt: int = 0) -> Id:
    try:
        return h5f.open(path, flags, _ACCESSES[attempt])
    except OSError as error:
        message = str(error)
        if flags == h5f.ACC_RDONLY and ("SWMR" in message or "open for write" in message):
            return _open_compatibly(path, h5f.ACC_RDONLY | h5f.ACC_SWMR_READ, attempt)
        if "locking" in message and attempt + 1 < len(_ACCESSES):
            return _open_compatibly(path, flags, attempt + 1)
        raise


def _open_error(stamp: Stamp, error: Exception) -> Error:
    name = os.fsdecode(stamp.path)
    if not is_current(stamp):
        return changed(stamp)
    if getattr(error, "errno", None) in (errno.EACCES, errno.EPERM):
        return refusal(stamp.path, PermissionError())
    if unfinished := writers.unfinished_commit(stamp):
        return unfinished
    if "signature not found" in str(error):
        why = formats.of_file(stamp) or "check the path, and that it was copied whole"
        return DamagedError(f"{name} is not an HDF5 file: {why}")
    if "not already open for SWMR" in str(error):
        return writers.being_written(stamp.path, "if its writer has died, run `h5clear -s` on it")
    if "truncated file" in str(error):
        return DamagedError(
            f"{name} is truncated; let its writer finish, or copy it again: {error}"
        )
    return DamagedError(
        f"HDF5 cannot open {name}: {error}. If it is damaged, restore it from a copy"
    )


def flush_writers(path: bytes) -> bool:
    """Put on disk what the user has written to this file with h5py. False if it is not open so."""
    found = False
    for file in h5f.get_obj_ids(types=h5f.OBJ_FILE):
        try:
            if file.get_intent() & h5f.ACC_RDWR and local.is_at(file.get_vfd_handle(), path):
                h5f.flush(file)
                found = True
        except library.FAULTS:
            continue  # Not a file on disk, or not this one.
    return found
