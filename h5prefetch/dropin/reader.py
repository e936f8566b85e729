"""Decides who serves each read of one epoch in one process: a window, the daemon, or h5py."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dropin import costs, hooks, identity, selections
from h5prefetch.dropin.costs import Handle, Judge
from h5prefetch.dropin.foresight import Foresight
from h5prefetch.dropin.lanes import Lanes
from h5prefetch.dropin.ledger import Family, Ledger, Member, UnservedError, Why
from h5prefetch.dropin.opens import Opens
from h5prefetch.dropin.requests import ByIndex, Impatient
from h5prefetch.dropin.sources import Read, version_of
from h5prefetch.model.arrays import Array

_NOTE = "_h5prefetch"
"""An attribute of h5py's datasets: which reader has looked, and a `Handle` or why there is none."""
_MOST_BYTES = 256 << 20
"""A larger read is a class loading its data into memory, where the daemon would hold it again."""
_FRUITLESS_LOOKS, _LOOK_EVERY = 64, 17
"""A look costs a good part of a small read. After so many that led to nothing, only one new object
in so many gets one: a prime, so that each of a sample's datasets has its turn."""


class Reader:
    def __init__(
        self,
        endpoint: Endpoint | None,
        ledger: Ledger,
        families: dict[Family, list[Member]],
        whole: bool,
    ) -> None:
        self._down = endpoint is None
        found = endpoint or Endpoint(None)
        endpoint = Impatient(found.path, found.process_job, found.named)
        self._ledger, self._token, self._judge = ledger, object(), Judge()
        self._lanes, self._by_index = Lanes(endpoint, ledger, families), ByIndex(endpoint)
        self.foresight = Foresight(endpoint, self._lanes, ledger, whole)
        self.opens = Opens(ledger)
        self._fruitless = 0
        hooks.install()

    def read(
        self, dataset: Any, index: Any, dtype: Any = None, into: Array | None = None
    ) -> Array | None:
        token, handle = dataset.__dict__.get(_NOTE, (None, None))
        if token is not self._token:
            handle = self._look(dataset)
        if type(handle) is Handle:
            try:
                return self._read(dataset, handle, index, dtype, into)
            except UnservedError as error:
                handle = error.why
        self._ledger.not_served[handle] += 1
        return None

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Offer this thread's reads and opens to this reader."""
        outer, hooks.thread.server = hooks.thread.server, self
        try:
            yield
        finally:
            hooks.thread.server = outer
            self.opens.unlock()

    def close(self) -> None:
        self.foresight.close()
        self._by_index.close()
        self.opens.close()

    def _look(self, dataset: Any) -> Handle | str:
        handle: Handle | str
        try:
            if dataset.id.get_offset() is not None:
                raise UnservedError(Why.UNCHUNKED)
            self._fruitless += 1
            if self._fruitless > _FRUITLESS_LOOKS and self._fruitless % _LOOK_EVERY:
                return Why.CHEAP
            handle = identity.identify(dataset)
            self.opens.keep_dataset(handle.source)
        except UnservedError as error:
            handle = error.why
        except Exception:
            return Why.DRIVER  # Such as a closed file, of which h5py will tell in its own words.
        dataset.__dict__[_NOTE] = self._token, handle
        return handle

    def _read(
        self, dataset: Any, handle: Handle, index: Any, dtype: Any, into: Array | None
    ) -> Array:
        source = handle.source
        picks = selections.parse(index, source.shape)
        if picks is None or (into is not None and into.shape != selections.shape_of(picks)):
            raise UnservedError(Why.INDEX)
        read = Read(source, picks)
        if read.nbytes > _MOST_BYTES:
            raise UnservedError(Why.LARGE)
        if not (worth := self._judge.is_worth_serving(read, handle)):
            if worth is False:
                dataset.__dict__[_NOTE] = self._token, Why.CHEAP
            raise UnservedError(Why.CHEAP)
        self._fruitless = 0
        dtype = into.dtype if into is not None else source.dtype if dtype is None else dtype
        if not _converts_exactly(source.dtype, dtype):
            raise UnservedError(Why.TYPE)
        if self._down:
            raise UnservedError(Why.NO_DAEMON)
        if not _is_unchanged(dataset, handle):
            raise UnservedError(Why.CHANGED)
        self._ledger.wanted = True
        self.foresight.start()
        if into is None:
            make = np.zeros if dtype.names else np.empty  # A compound's padding is never written.
            into = make(selections.shape_of(picks), dtype)
        if dry_run := self.foresight.dry_run:
            _copy(dry_run.read(read), into)
        else:
            self._serve(read, into)
        return into

    def _serve(self, read: Read, into: Array) -> None:
        try:
            self._fill(read, into)
            self.foresight.review()
        except UnservedError:
            self.foresight.review()
            raise
        except BaseException as error:
            # It may have come in the middle of a message.
            self.foresight.close()
            self._by_index.close()
            if not isinstance(error, Exception):
                raise
            self._down, self._ledger.fault = True, str(error) or repr(error)
            raise UnservedError(Why.NO_DAEMON) from None

    def _fill(self, read: Read, into: Array) -> None:
        if (values := self.foresight.take(read)) is not None:
            _copy(values, into)
            self._ledger.foreseen += 1
        elif costs.is_worth_asking(read):
            _copy(self._by_index.read(self._lanes.find(read), read), into)
            self._ledger.not_foreseen[self.foresight.why] += 1
        else:
            raise UnservedError(f"{Why.CHEAP} without foresight, and {self.foresight.why}")


def _is_unchanged(dataset: Any, handle: Handle) -> bool:
    try:
        return dataset.id.valid and version_of(os.fstat(handle.descriptor)) == handle.source.version
    except OSError:
        return False


def _converts_exactly(stored: np.dtype[Any], wanted: Any) -> bool:
    """HDF5 clips and rounds where NumPy does not, so a conversion must lose nothing."""
    if not isinstance(wanted, np.dtype):
        return False
    if wanted == stored and (wanted is stored or wanted.metadata == stored.metadata):
        return True
    if wanted.names and stored.names:
        return all(name in stored.names and wanted[name] == stored[name] for name in wanted.names)
    if stored.metadata or wanted.metadata or not {stored.kind, wanted.kind} <= set("iuf"):
        return False
    return stored.itemsize < wanted.itemsize <= 8 and np.can_cast(stored, wanted)


def _copy(values: Array, into: Array) -> None:
    if into.dtype.names:
        for name in into.dtype.names:
            into[name] = values[name]
    else:
        into[...] = values
