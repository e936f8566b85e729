"""Hooks on h5py's own classes. They do nothing except on a thread that is fetching a batch.

There, what has been opened or looked up before comes back *lazy*: an object of h5py's own class,
with a `Note` in place of its insides. What we know of it is answered from that. As soon as h5py
touches its insides, it becomes the real thing.
"""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from math import prod
from typing import Any, Protocol

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5o

from h5prefetch.dropin import files
from h5prefetch.dropin.files import NOTE, Handle, LazyHandle, Note
from h5prefetch.dropin.knowledge import Knowledge
from h5prefetch.dropin.ledger import Ledger, Why
from h5prefetch.dropin.reads import Source, as_index, parse_index
from h5prefetch.model.arrays import Array
from h5prefetch.system.versions import version_at, version_of

ROWS = "_h5prefetch_rows"
"""Where a dataset's rows lie, for one batch. It halves the cost of reading a tiny one."""
_GROUP = "group"
_MOST_ANSWER_BYTES = 64 << 10
_OWNER = "_h5prefetch_owner"
_real_open, _real_lookup = h5py.File.__init__, h5py.Group.__getitem__


class ServesReads(Protocol):
    knowledge: Knowledge
    ledger: Ledger
    batch: object
    runs: int
    trace: Any

    def admit(self, handle: Handle) -> None: ...
    def note(self, item: Any) -> Note | str: ...
    def describe(self, dataset: Any, note: Note) -> Source | str: ...
    def read(self, dataset: Any, index: Any, dtype: Any, into: Array | None = None) -> Any: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.reader: ServesReads | None = None
        self.lazy: list[weakref.ref[LazyHandle]] = []


class _Process:
    other_reads = 0
    """Of threads that were not fetching."""
    written: set[tuple[int, ...]] | None = None
    """None if a file may have been opened for writing since we last looked."""


thread, process = _Thread(), _Process()


@functools.cache
def install() -> None:
    with h5py.File("h5prefetch", "w", driver="core", backing_store=False) as file:
        for item in (file, file["/"], file.create_dataset("x", (1,), "u1"), file.attrs):
            for name in vars(item).keys() - dir(type(item)):
                setattr(type(item), name, _Inside(name))
    for kind, name, hook in (
        (h5py.File, "__init__", _open),
        (h5py.File, "close", _close),
        (h5py.File, "__exit__", _close),
        (h5py.Group, "__getitem__", _lookup),
        (h5py.Group, "get", _get),
        (h5py.Dataset, "read_direct", _read_direct),
        (h5py.AttributeManager, "__init__", _attributes),
    ):
        setattr(kind, name, _hooked(getattr(kind, name), hook))
    for name in ("__contains__", "__len__", "__iter__"):
        _remember(h5py.Group, name)
        _remember(h5py.AttributeManager, name)
    _remember(h5py.AttributeManager, "__getitem__")
    _describe("shape", lambda source: source.shape)
    _describe("dtype", lambda source: source.dtype if source.variable is None else source.variable)
    _describe("ndim", lambda source: len(source.shape))
    _describe("size", lambda source: prod(source.shape))
    _describe("chunks", lambda source: source.chunks or None)
    _hook_getitem(h5py.Dataset.__getitem__)


def settle() -> None:
    """Let HDF5 open this thread's files that are still open lazily."""
    while thread.lazy:
        if (handle := thread.lazy.pop()()) is not None:
            with contextlib.suppress(OSError):  # It is raised again when the file is used.
                handle.real()


def _hooked(real: Any, hook: Callable[..., Any]) -> Any:
    @functools.wraps(real)
    def method(*arguments: Any, **options: Any) -> Any:
        return hook(real, *arguments, **options)

    return method


class _Inside:
    """An attribute that h5py's constructor sets, which is found here only on a lazy object."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, item: Any, kind: Any = None) -> Any:
        if item is None or "_id" in vars(item) or not vars(item).keys() & {NOTE, _OWNER}:
            raise AttributeError(self._name)
        if _OWNER in vars(item):
            item._id = vars(item)[_OWNER].id
        else:
            note = vars(item)[NOTE]
            vars(item).update(vars(_realise(item, note)))
            note.gate = item._id
        return getattr(item, self._name)


def _realise(item: Any, note: Note) -> Any:
    gate = note.gate
    if isinstance(gate, LazyHandle):
        if (file := gate.real()) is not None and isinstance(item, h5py.File):
            return file
        gate = h5f.FileID(0) if file is None else file.id
    if gate.valid:
        return _real_lookup(h5py.Group(gate), note.path or "/")
    if isinstance(item, h5py.Dataset):
        return h5py.Dataset(h5d.DatasetID(0))
    return h5py.Group(gate if isinstance(item, h5py.File) else h5g.GroupID(0))


def _open(real: Any, /, self: Any, name: Any, *arguments: Any, **options: Any) -> None:
    if isinstance(name, h5py._objects.ObjectID):
        real(self, name, *arguments, **options)
        return
    reader, manner = thread.reader, _manner(arguments, options)
    is_path = isinstance(name, str | bytes | os.PathLike) and not hasattr(name, "seek")
    if manner is None:
        settle()  # HDF5 refuses to open a file in a second manner.
        process.written = None
    elif reader is not None:
        reader.ledger.counts["opens"] += 1
        if type(self) is h5py.File and _open_lazily(reader, self, name, is_path, manner):
            reader.ledger.counts["remembered_opens"] += 1
            return
    real(self, name, *arguments, **options)
    if not is_path:
        files.note_stream(self, name)
    if reader is not None:
        vars(self)[NOTE] = files.identify(self, "other" if manner is None else manner)


def _manner(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """None unless what follows the name only asks to read, in a way that can be repeated."""
    given = tuple(item for item in options.items() if item[1] is not None)
    plain = all(isinstance(value, str | int | float) for _, value in given)
    modes = (*arguments, *([options["mode"]] if "mode" in options else []))
    return given if plain and modes in ((), ("r",)) else None


def _open_lazily(reader: ServesReads, file: Any, name: Any, is_path: bool, manner: Any) -> bool:
    stream = None if is_path else files.stream_of(name)
    version = version_at(name) if is_path else stream and version_of(os.fstat(stream.fileno()))
    if version is None or (key := (version, manner)) not in reader.knowledge.files:
        return False
    if process.written != set():
        process.written = files.written_files()
    if key[0][:2] in (process.written or ()):
        return False
    options = dict(manner)
    descriptor = stream.fileno() if stream else files.open_locked(name, key, options)
    if descriptor is None:
        return False

    def reopen(name: Any) -> Any:
        _real_open(real := h5py.File.__new__(h5py.File), name, **options)
        return real

    handle = LazyHandle(key, descriptor, stream, os.fspath(name) if is_path else name, reopen)
    handle.growing = bool(options.get("swmr"))
    reader.admit(handle)
    thread.lazy.append(weakref.ref(handle))
    vars(file)[NOTE] = Note(handle, "", handle)
    return True


def _close(real: Any, /, self: Any, *arguments: Any) -> Any:
    note = vars(self).get(NOTE)
    if type(note) is Note and type(note.gate) is LazyHandle and note.gate.file is None:
        return note.gate.close()
    return real(self, *arguments)


def _lookup(real: Any, /, self: Any, name: Any) -> Any:
    reader = thread.reader
    if reader is None or not (isinstance(name, str) and name):
        return real(self, name)
    if isinstance(note := reader.note(self), str):
        item = real(self, name)
        if note != Why.CHANGED and item.id.fileno == self.id.fileno:
            vars(item)[NOTE] = note
        return item
    handle = note.handle
    path = (name if name[0] == "/" else f"{note.path}/{name}").rstrip("/")
    found = handle.known.get(path)
    if type(found) is Source or found == _GROUP:
        item = object.__new__(h5py.Dataset if type(found) is Source else h5py.Group)
        item.__dict__[NOTE] = Note(handle, path, note.gate, found)
        return item
    item = None
    with contextlib.suppress(Exception):  # h5py tells of it in its own words.
        identifier = h5o.open(self.id, name.encode(), lapl=self._lapl)
        is_here = h5g.get_objinfo(identifier).fileno == handle.number
        if is_here and type(identifier) is h5d.DatasetID:
            item = h5py.Dataset(identifier, readonly=True)  # h5py makes a File to learn that.
        elif is_here and type(identifier) is h5g.GroupID:
            item = h5py.Group(identifier)
    if item is None:
        item = real(self, name)
        # Through an external link, which may lead elsewhere the next time.
        with contextlib.suppress(Exception):
            vars(item)[NOTE] = files.identify(item, "linked")
        return item
    vars(item)[NOTE] = note = Note(handle, path, item.id, found or "")
    if isinstance(item, h5py.Group):
        reader.knowledge.learn(handle.key, path, _GROUP)
    elif isinstance(item, h5py.Dataset) and found is None:
        reader.describe(item, note)
    return item


def _get(real: Any, /, self: Any, name: Any, default: Any = None, *more: Any, **other: Any) -> Any:
    if thread.reader is None or more or other or type(self) not in (h5py.File, h5py.Group):
        return real(self, name, default, *more, **other)
    try:
        return self[name]
    except KeyError:
        return default


def _attributes(real: Any, /, self: Any, parent: Any) -> None:
    if NOTE in getattr(parent, "__dict__", ()):
        vars(self)[_OWNER] = parent
    if _OWNER not in vars(self) or "_id" in vars(parent):
        real(self, parent)


def _remember(kind: Any, method: str) -> None:
    """Keep the answers to a question that depends on nothing but the object's own file."""
    real, label = getattr(kind, method), kind.__name__ + method

    @functools.wraps(real)
    def remembered(self: Any, *arguments: Any) -> Any:
        owner = vars(self).get(_OWNER, self)
        if (
            (reader := thread.reader) is None
            or NOTE not in vars(owner)
            or not all(type(each) is str and "/" not in each for each in arguments)
            or isinstance(note := reader.note(owner), str)
            or (method == "__iter__" and len(self) > 1024)
        ):
            return real(self, *arguments)
        question = note.path, label, *arguments
        if (answer := note.handle.known.get(question)) is None:
            answer = real(self, *arguments)
            answer = tuple(answer) if method == "__iter__" else answer
            if (nbytes := _size_of(answer)) <= _MOST_ANSWER_BYTES:
                reader.knowledge.learn(note.handle.key, question, answer, nbytes)
        if method == "__iter__":
            return iter(answer)
        return answer.copy() if type(answer) is np.ndarray else answer

    setattr(kind, method, remembered)


def _size_of(answer: Any) -> float:
    """Infinite unless it is a plain value, which is the same after a pickle."""
    if type(answer) in (bool, int, str, bytes):
        return len(str(answer))
    if type(answer) is tuple or (type(answer) is np.ndarray and answer.dtype == object):
        return sum(64 + _size_of(each) for each in np.array(answer, object).flat)
    plain = isinstance(answer, np.ndarray | np.generic) and answer.dtype.kind in "biufcS"
    return answer.nbytes if plain and answer.dtype.isnative else float("inf")


def _describe(name: str, answer: Callable[[Source], Any]) -> None:
    real = getattr(h5py.Dataset, name)

    def get(self: Any) -> Any:
        own = self.__dict__
        return real.fget(self) if "_id" in own or NOTE not in own else answer(own[NOTE].source)

    setattr(h5py.Dataset, name, property(get, real.fset, None, real.__doc__))


def _hook_getitem(real: Any) -> None:
    @functools.wraps(real)
    def getitem(self: Any, args: Any, new_dtype: Any = None) -> Any:
        if (reader := thread.reader) is None:
            process.other_reads += 1
            return real(self, args, new_dtype)
        if type(args) is int and new_dtype is None and (rows := self.__dict__.get(ROWS)):
            batch, gate, descriptor, offset, length, shape, dtype, nbytes = rows
            if batch is reader.batch and 0 <= args < length and gate.valid:
                row: Any = np.empty(shape, dtype)
                if os.preadv(descriptor, (row,), offset + args * nbytes) == nbytes:
                    reader.runs += 1
                    return row if shape else row[()]
        began = reader.trace is not None and time.perf_counter()
        values = reader.read(self, args, new_dtype)
        if values is None:
            values = real(self, args, new_dtype)
        elif not values.ndim:
            values = _scalar(self, args, values)
        if began:
            reader.ledger.counts["read_seconds"] += time.perf_counter() - began
        return values

    h5py.Dataset.__getitem__ = getitem


def _scalar(dataset: Any, index: Any, values: Array) -> Any:
    keeps_array = not dataset.shape and (index is ... or (type(index) is tuple and len(index)))
    return values if keeps_array else values[()]


def _read_direct(
    real: Any, /, self: Any, dest: Any, source_sel: Any = None, dest_sel: Any = None
) -> None:
    """`np.array(dataset)` comes this way too."""
    if (reader := thread.reader) is not None:
        into, index = _target(dest, dest_sel), () if source_sel is None else source_sel
        if reader.read(self, None if into is None else index, None, into) is not None:
            return
    real(self, dest, source_sel, dest_sel)


def _target(dest: Any, index: Any) -> Array | None:
    """The view of `dest` that is to be filled, if it is one that h5py would accept."""
    if not (isinstance(dest, np.ndarray) and dest.flags.c_contiguous and dest.flags.writeable):
        return None
    whole = dest.view(np.ndarray)
    if index is None:
        return whole
    picks = parse_index(index, dest.shape)
    if picks is None or any(isinstance(pick, tuple) for pick in picks):
        return None
    kept = (pick if isinstance(pick, int) else as_index(pick, 0) for pick in picks)
    view: Array = whole[(*kept, ...)]
    return view
