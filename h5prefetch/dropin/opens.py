"""Keeps open the files that a class opens again and again, and with them all that HDF5 has learned.

The class gets a real `h5py.File` each time, as a second handle on the one kept here. A kept file
must get in nobody's way: it holds its lock only during a batch, and is closed as soon as it has
changed or this process opens it in any other manner.
"""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import h5py

from h5prefetch.dropin.ledger import Ledger
from h5prefetch.dropin.sources import Source, Version, version_at

_MOST_FILES = 64
"""Each takes a descriptor. None is ever replaced, which a shuffle over more would only pay for."""
_MOST_DATASETS = 16
"""Each may fill a chunk cache."""
_MOST_SEEN = 4096
_PLAIN = {"libver", "swmr", "rdcc_nslots", "rdcc_nbytes", "rdcc_w0", "locking"}

_all: "weakref.WeakSet[Opens]" = weakref.WeakSet()


@dataclass(slots=True)
class _Kept:
    file: Any
    descriptor: int
    manner: tuple[Any, ...]
    """The file's version, and the name and the options that it was opened with."""
    datasets: dict[bytes, Any] = field(default_factory=dict)


class Opens:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._seen: set[Version] = set()
        self._kept: dict[Version, _Kept] = {}
        """By device and inode, as are those two."""
        self._locked: set[Version] = set()
        self._datasets = 0

    def open(
        self, init: Callable[..., None], file: Any, name: Any, options: dict[str, Any]
    ) -> None:
        """Do what `init(file, name, "r", **options)` does."""
        self._ledger.opens += 1
        if (version := version_at(name)) is None:
            return init(file, name, "r", **options)
        inode, manner = version[:2], (version, os.fspath(name), options)
        if (kept := self._kept.get(inode)) and kept.manner == manner and self._lock(inode):
            self._ledger.remembered_opens += 1
            return init(file, kept.file.id.reopen())
        forget(inode)
        init(file, name, "r", **options)
        if inode in self._seen:
            self._keep(init, file, inode, manner)
        elif len(self._seen) < _MOST_SEEN:
            self._seen.add(inode)
        return None

    def keep_dataset(self, source: Source) -> None:
        """While it is open here, its chunk index and cache outlast the class's own handle."""
        kept = self._kept.get(source.version[:2])
        if kept and source.path not in kept.datasets and self._datasets < _MOST_DATASETS:
            kept.datasets[source.path] = kept.file[source.path]
            self._datasets += 1

    def unlock(self) -> None:
        while self._locked:
            if kept := self._kept.get(self._locked.pop()):
                with contextlib.suppress(OSError):
                    fcntl.flock(kept.descriptor, fcntl.LOCK_UN)

    def drop(self, inode: Version) -> None:
        if kept := self._kept.pop(inode, None):
            self._locked.discard(inode)
            self._datasets -= len(kept.datasets)
            kept.file.close()

    def close(self) -> None:
        for inode in list(self._kept):
            self.drop(inode)

    def _keep(self, init: Callable[..., None], file: Any, inode: Version, manner: Any) -> None:
        # With another handle open, the lock is that one's too, and not ours to give up.
        if len(self._kept) >= _MOST_FILES or h5py.h5f.get_obj_count(file.id, h5py.h5f.OBJ_FILE) > 1:
            return
        if file.driver == "sec2" and file.mode == "r":
            own = h5py.File.__new__(h5py.File)
            init(own, file.id.reopen())
            self._kept[inode] = _Kept(own, own.id.get_vfd_handle(), manner)
            self._locked.add(inode)
            _all.add(self)

    def _lock(self, inode: Version) -> bool:
        """False if a writer has the file, of which h5py should tell."""
        if inode not in self._locked:
            try:
                fcntl.flock(self._kept[inode].descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                pass  # A file system without locks, which the first open has put up with.
            self._locked.add(inode)
        return True


def is_plain(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether what follows the name asks to read an ordinary file."""
    given = {key for key, value in options.items() if value is not None} - _PLAIN - {"mode"}
    modes = [*arguments, options["mode"]] if "mode" in options else list(arguments)
    return modes in ([], ["r"]) and not given


def make_way(name: Any) -> None:
    """HDF5 refuses to open a file in a second manner."""
    if _all and (version := version_at(name)):
        forget(version[:2])


def forget(inode: Version) -> None:
    for opens in list(_all):
        opens.drop(inode)
