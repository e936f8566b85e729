"""Hooks on h5py's own classes. They do nothing except on a thread that is fetching a batch."""

import functools
import os
import threading
from typing import Any, Protocol

import h5py
import numpy as np

from h5prefetch.dropin import identity, opens, selections
from h5prefetch.dropin.opens import Opens
from h5prefetch.model.arrays import Array

_NAMES = (str, bytes, os.PathLike)


class Server(Protocol):
    opens: Opens

    def read(
        self, dataset: Any, index: Any, dtype: Any = None, into: Array | None = None
    ) -> Array | None:
        """None leaves the read to h5py."""


class _Thread(threading.local):
    server: Server | None = None


thread = _Thread()


@functools.cache
def install() -> None:
    _hook_getitem(h5py.Dataset.__getitem__)
    _hook_read_direct(h5py.Dataset.read_direct)
    _hook_open(h5py.File.__init__)


def _hook_getitem(real: Any) -> None:
    @functools.wraps(real)
    def getitem(self: Any, args: Any, new_dtype: Any = None) -> Any:
        if (server := thread.server) is None or (
            values := server.read(self, args, new_dtype)
        ) is None:
            return real(self, args, new_dtype)
        return values if values.ndim else values[()]

    h5py.Dataset.__getitem__ = getitem


def _hook_read_direct(real: Any) -> None:
    """`np.array(dataset)` comes this way too."""

    @functools.wraps(real)
    def read_direct(self: Any, dest: Any, source_sel: Any = None, dest_sel: Any = None) -> None:
        if (server := thread.server) is not None:
            into, index = _target(dest, dest_sel), () if source_sel is None else source_sel
            if server.read(self, None if into is None else index, None, into) is not None:
                return
        real(self, dest, source_sel, dest_sel)

    h5py.Dataset.read_direct = read_direct


def _target(dest: Any, index: Any) -> Array | None:
    """The view of `dest` that is to be filled, if it is one that h5py would accept."""
    if not (isinstance(dest, np.ndarray) and dest.flags.c_contiguous and dest.flags.writeable):
        return None
    whole = dest.view(np.ndarray)
    if index is None:
        return whole
    picks = selections.parse(index, dest.shape)
    if picks is None or any(isinstance(pick, tuple) for pick in picks):
        return None
    kept = (pick if isinstance(pick, int) else selections.as_index(pick, 0) for pick in picks)
    view: Array = whole[(*kept, ...)]
    return view


def _hook_open(real: Any) -> None:
    @functools.wraps(real)
    def init(self: Any, name: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(name, h5py._objects.ObjectID):
            real(self, name, *arguments, **options)
        elif not isinstance(name, _NAMES) or hasattr(name, "seek"):
            real(self, name, *arguments, **options)
            identity.note_file_object(self, name)
        elif (server := thread.server) is not None and opens.is_plain(arguments, options):
            options.pop("mode", None)
            server.opens.open(real, self, name, options)
        else:
            opens.make_way(name)
            real(self, name, *arguments, **options)

    h5py.File.__init__ = init
