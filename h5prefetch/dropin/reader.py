"""Decides who makes each read of one epoch in one process: this process, the daemon, or h5py."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from h5prefetch.client.endpoint import Endpoint
from h5prefetch.client.saved_rows import SavedRows
from h5prefetch.dropin import costs, decoding, files, hooks, requests
from h5prefetch.dropin.costs import Gauge, Judge, Route
from h5prefetch.dropin.decoding import ByteSource
from h5prefetch.dropin.files import NOTE, Handle, Note
from h5prefetch.dropin.foresight import Overlap, ReadAhead, part_of
from h5prefetch.dropin.inference import InferredField, InferredFields, refusal
from h5prefetch.dropin.knowledge import Knowledge, Step
from h5prefetch.dropin.ledger import Ledger, UnservedError, Why
from h5prefetch.dropin.order import Coming
from h5prefetch.dropin.reads import ChunkIndex, Family, Read, Source, parse_index, shape_of
from h5prefetch.dropin.requests import BorrowedCopies, ByIndex, Impatient, Waiter
from h5prefetch.errors import DaemonError, Error, WaitError
from h5prefetch.model.arrays import Array

_MOST_BYTES = 256 << 20
"""A larger read is a class loading its data into memory, where the daemon would hold it again."""
_MOST_WINDOWS = 16
_MOST_FAILURES = 16
"""A damaged chunk fails a few reads. A field that fails this often is not worth asking for."""
_TELLING_MISSES = 16
_QUICK, _SAVED = Why.QUICK.value, Why.SAVED.value
_NO_HELP = (
    "this dataset's reads do not follow from its indices, and without a disk cache each of them "
    "decodes its chunks anew until they repeat in a second epoch. Let the cache hold the data, or "
    "declare it with h5prefetch.Dataset and subset(table). "
)


class Dispatcher:
    def __init__(
        self,
        endpoint: Endpoint | None,
        knowledge: Knowledge,
        ledger: Ledger,
        coming: Coming,
        waiter: Waiter,
        foresight: bool,
    ) -> None:
        self.knowledge, self.ledger = knowledge, ledger
        self._coming, self._waiter, self._foresight = coming, waiter, foresight
        self._down, found = endpoint is None, endpoint or Endpoint(None)
        self._endpoint = Impatient(found.path, found.process_job, found.named)
        self._judge, self._fields = Judge(knowledge), InferredFields(self._endpoint, knowledge)
        self._by_index = ByIndex(self._endpoint, waiter)
        self._copies = BorrowedCopies(self._endpoint)
        self._copies.pending = "slow" in knowledge.loader
        self._windows: dict[tuple[Step, InferredField], ReadAhead] = {}
        self._latest: dict[Step, ReadAhead] = {}
        """The one that served it last, which is tried before anything is worked out."""
        self._saved: dict[Step, tuple[SavedRows, InferredField]] = {}
        """The same where the disk cache has all of a field, and nothing need be predicted."""
        self._overlap: Overlap | None = Overlap(knowledge, coming, self._copy_of)
        self._gauges: defaultdict[int | None, Gauge] = defaultdict(Gauge)
        """By device, and None for the copies."""
        self.batch = object()
        self.runs = 0
        """Rows that the hook has read by itself."""
        self._misses = self._place = 0
        self._steps: dict[Family, int] = {}
        """How many reads the present sample has made of each."""
        self.trace: list[tuple[int, Read | None]] | None = None
        """While it is a list, it gets each read's place, and the read if it gave stored values."""
        hooks.install()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Offer this thread's opens, lookups and reads to this reader, for one batch."""
        self.batch, self._steps = object(), {}
        if self._copies.pending and not self._down:
            self.ledger.counts["daemon"] += 1
            try:
                self._copies.refresh()
            except Exception as error:
                self._unserved(error)
        outer, hooks.thread.reader, others = hooks.thread.reader, self, hooks.process.other_reads
        try:
            yield
        finally:
            hooks.thread.reader, counts = outer, self.ledger.counts
            hooks.settle()
            counts["not_foreseen", _QUICK] += self.runs
            if others := hooks.process.other_reads - others:
                counts["not_served", Why.THREADS] += others
            self.runs = 0

    def admit(self, handle: Handle) -> None:
        """Its file has just been found unchanged."""
        handle.known = self.knowledge.of_file(handle.key)
        handle.batch = None if handle.growing else self.batch

    def note(self, item: Any) -> Note | str:
        """Or why the object is left to h5py."""
        try:
            if (note := item.__dict__.get(NOTE)) is None:
                note = item.__dict__[NOTE] = files.identify(item)
            if type(note) is not Note:
                return note  # type: ignore[no-any-return]
            handle = note.handle
            if not note.gate.valid or (handle.stream is not None and handle.stream.closed):
                return Why.CHANGED
            if handle.batch is not self.batch:
                if not handle.is_unchanged():
                    return Why.CHANGED
                self.admit(handle)
        except Exception:
            return Why.DRIVER  # Such as a closed file, of which h5py will tell in its own words.
        return note

    def describe(self, dataset: Any, note: Note) -> Source | str:
        if (source := note.handle.known.get(note.path)) is None:
            try:
                source = Why.SCATTERED if self.knowledge.is_full else files.describe(dataset, note)
            except Exception:
                source = Why.TYPE
            self.knowledge.learn(note.handle.key, note.path, source)
            note.new = True
        note.source = source
        return source

    def read(
        self, dataset: Any, index: Any, dtype: Any = None, into: Array | None = None
    ) -> Array | None:
        """None leaves the read to h5py."""
        note = self.note(dataset)
        source = note if isinstance(note, str) else note.source or self.describe(dataset, note)
        if self.trace is not None:
            self.trace.append((self._coming.place, _as_stored(source, index, dtype, into)))
        if isinstance(note, str) or isinstance(source, str):
            return self._leave(source)
        if source.offset and dtype is None and into is None and source.variable is None:
            try:
                if (values := self._read_run(dataset, note, source, index)) is not None:
                    return values
            except (OSError, TypeError, ValueError):
                pass  # The general way meets it again, and knows what to do.
        if note.cached_in is self.batch:
            return self._leave(Why.CACHED)
        try:
            return self._read(dataset, note, source, index, dtype, into)
        except UnservedError as error:
            return self._leave(error.why)

    def close(self) -> None:
        self._hang_up()
        if self._overlap is not None:
            self._overlap.close()
        self._copies.close()

    def _leave(self, why: Any) -> Array | None:
        self.ledger.counts["not_served", why] += 1
        return None

    def _read_run(self, dataset: Any, note: Note, source: Source, index: Any) -> Array | None:
        handle, copy = note.handle, self._copy_of(source) if self._copies.places else None
        if self._gauges[None if copy else source.key[0][0]].quick_in is not self.batch:
            return None
        if (values := decoding.read_run(source, index, copy or handle.place)) is None:
            return None
        self.ledger.counts["not_foreseen", _SAVED if copy else _QUICK] += 1
        is_plain = not (copy or handle.stream) and handle.number is not None
        if type(index) is int and note.is_held and is_plain and self.trace is None:
            row = source.offset, source.shape[0], values.shape, source.dtype, values.nbytes
            gate = note.gate.id if type(note.gate) is files.LazyHandle else note.gate
            dataset.__dict__[hooks.ROWS] = handle.batch, gate, handle.place.descriptor, *row
        note.is_held = True
        return values

    def _read(
        self, dataset: Any, note: Note, source: Source, index: Any, dtype: Any, into: Array | None
    ) -> Array:
        picks = parse_index(index, source.shape)
        if picks is None or (into is not None and into.shape != shape_of(picks)):
            raise UnservedError(Why.INDEX)
        read = Read(source, picks)
        if source.variable is not None:
            if dtype is not None or into is not None or shape_of(picks):
                raise UnservedError(Why.TYPE)
            return self._from_here(dataset, note, self._step(source), read, None)
        if read.nbytes > _MOST_BYTES:
            raise UnservedError(Why.LARGE)
        dtype = into.dtype if into is not None else source.dtype if dtype is None else dtype
        if not _converts_exactly(source.dtype, dtype):
            raise UnservedError(Why.TYPE)
        step, values = self._step(source), None
        try:
            if window := self._latest.get(step):
                values = self._take(window, step, read, replan=False)
            elif saved := self._saved.get(step):
                values = requests.saved_values(*saved, read)
                self.ledger.counts["not_foreseen", _SAVED] += values is not None
            if values is None and source.chunks:
                wasted = costs.wasted_seconds(read)
                if (route := self._judge.route(read, note, wasted)) is Route.CACHE:
                    note.cached_in = self.batch
                    raise UnservedError(Why.CACHED)
                values = self._from_daemon(step, read, wasted) if route is Route.DAEMON else None
        except BaseException as error:
            raise self._unserved(error) from None
        is_own = values is not None and values.flags.owndata and values.dtype == dtype
        if values is not None and not (is_own and into is None and not dtype.metadata):
            values = _copied(values, dtype, into)
        if values is None:
            values = self._from_here(dataset, note, step, read, into)
            if values is not into and (into is not None or dtype is not source.dtype):
                values = _copied(values, dtype, into)
        return values

    def _step(self, source: Source) -> Step:
        if self._place != self._coming.place:
            self._place, self._steps = self._coming.place, {}
        number = self._steps[source.family] = self._steps.get(source.family, 0) + 1
        return source.family, number

    def _observe(self, step: Step, read: Read) -> str:
        """Why there is no prefetching such reads. Empty if the rule is promising."""
        if not self._foresight:
            return Why.OFF
        if (index := self._coming.index(self._coming.place)) is None or step[1] > _MOST_WINDOWS:
            return Why.UNORDERED if index is None else Why.UNPREDICTED
        self.ledger.counts["predictable"] += 1
        rule = self.knowledge.rules[step]
        if part_of(rule.predict(index), read):
            rule.confirm()
            return ""
        self.knowledge.correct(step, index, read)
        return "" if rule.slope and rule.slope[1] else Why.UNPREDICTED

    def _from_here(
        self, dataset: Any, note: Note, step: Step, read: Read, into: Array | None
    ) -> Array:
        source, counts = read.source, self.ledger.counts
        chunks = self._chunks(dataset, note, read) if source.chunks else None
        copy = self._copy_of(source)
        gauge, why = self._gauges[None if copy else source.version[0]], str(Why.QUICK)
        if gauge.slow:
            self._waiter.on_storage(self._coming.place - self._coming.first, self._coming.count)
            why = self._observe(step, read) or Why.UNPREDICTED
            if self._foresight and (values := self._overlapped(step, read)) is not None:
                counts["foreseen"] += 1
                return values
        if into is None or into.dtype != source.dtype or not into.flags.c_contiguous:
            into = np.empty(shape_of(read.picks), source.dtype)
        place = (copy or note.handle.place)._replace(slow=gauge.slow)
        try:
            if gauge.quick_in is self.batch:
                into = decoding.read(read, place, chunks, into)
            else:
                into = gauge.time(partial(decoding.read, read, place, chunks, into), self.batch)
        except OSError:
            if copy:
                self._copies.places[source.version, source.path] = None
            raise UnservedError(Why.FAILED) from None
        if gauge.slow and not (copy or self._down) and source.variable is None:
            self._copies.want(source, chunks)
            if self._copies.pending and "slow" not in self.knowledge.loader:
                self.knowledge.learn(None, "slow", True)
        counts["not_foreseen", Why.SAVED if copy else why] += 1
        return into

    def _chunks(self, dataset: Any, note: Note, read: Read) -> ChunkIndex:
        source, known = read.source, note.handle.known
        if source.direct and costs.touched(read) <= decoding.MOST_CHUNKS:
            if source.path not in known and not self.knowledge.is_full:
                chunks = files.index_chunks(dataset, source)
                self.knowledge.learn(source.key, source.path, chunks, 16 * len((chunks or [""])[0]))
            if chunks := known.get(source.path):
                return chunks  # type: ignore[no-any-return]
        raise UnservedError(Why.CHUNKS)

    def _copy_of(self, source: Source) -> ByteSource | None:
        return self._copies.places.get((source.version, source.path))

    def _overlapped(self, step: Step, read: Read) -> Array | None:
        try:
            return self._overlap.take(step, read) if self._overlap else None
        except RuntimeError:  # No thread can start.
            assert self._overlap is not None
            self._overlap.close()
            self._overlap = None
            return None

    def _from_daemon(self, step: Step, read: Read, wasted: float) -> Array | None:
        """None if it is quicker here. Copy the values before the next call."""
        if self._down:
            raise UnservedError(Why.NO_DAEMON)
        counts = self.ledger.counts
        counts["daemon"] += 1
        if (field := self._fields.find(read)).failures >= _MOST_FAILURES:
            raise UnservedError(field.refusal)
        try:
            why, window = self._observe(step, read), self._windows.get((step, field))
            saved = self._by_index.saved(field, read)
            if not (window or why or saved.is_whole or len(self._windows) >= _MOST_WINDOWS):
                parts = self._endpoint, self._waiter, self._coming, field, read
                window = ReadAhead(*parts, self.knowledge.rules[step].predict)
                self._windows[step, field] = window
            if window and (values := self._take(window, step, read, replan=True)) is not None:
                return values
            if (values := requests.saved_values(saved, field, read)) is not None:
                why = Why.SAVED
                if saved.is_whole:
                    self._saved[step] = saved, field
            elif wasted < costs.ASKED_SECONDS:
                return None
            else:
                values, self._misses = self._by_index.read(field, read), self._misses + bool(why)
                telling = self._misses == _TELLING_MISSES and why == Why.UNPREDICTED
                if telling and (advice := self._by_index.disk_advice(field, read)):
                    self.ledger.notes.append(("warning", _NO_HELP + advice))
        except Error as error:
            field.failures, field.refusal = _MOST_FAILURES, refusal(error)
            raise
        counts["not_foreseen", why or Why.UNPREDICTED] += 1
        return values

    def _take(self, window: ReadAhead, step: Step, read: Read, replan: bool) -> Array | None:
        if (values := window.take(read, replan)) is not None:
            self._latest[step] = window
            self.ledger.counts["foreseen"] += 1
            self.knowledge.rules[step].confirm()
        return values

    def _unserved(self, error: BaseException) -> BaseException:
        """What to raise for an error that has come from asking the daemon."""
        if isinstance(error, UnservedError):
            return error
        self._hang_up()  # It may have come in the middle of a message.
        if not isinstance(error, Exception):
            return error
        if isinstance(error, Error) and not isinstance(error, DaemonError | WaitError):
            return UnservedError(refusal(error))
        self._down, self._copies.pending = True, False
        self.ledger.notes.append(("fault", str(error) or repr(error)))
        return UnservedError(Why.NO_DAEMON)

    def _hang_up(self) -> None:
        self._latest.clear()
        self._saved.clear()
        while self._windows:
            self._windows.popitem()[1].close()
        self._by_index.close()


def _as_stored(source: Source | str, index: Any, dtype: Any, into: Array | None) -> Read | None:
    """None unless the read gives an array of the values as they are stored."""
    if isinstance(source, str) or source.variable is not None:
        return None
    wanted, picks = dtype if into is None else into.dtype, parse_index(index, source.shape)
    is_plain = picks is not None and (wanted is None or wanted == source.dtype)
    return Read(source, picks or ()) if is_plain else None


def _converts_exactly(stored: np.dtype[Any], wanted: Any) -> bool:
    """HDF5 clips and rounds where NumPy does not, so a conversion must lose nothing."""
    if not isinstance(wanted, np.dtype):
        return False
    if wanted is stored or (wanted == stored and wanted.metadata == stored.metadata):
        return True
    if wanted.names and stored.names:
        return all(name in stored.names and wanted[name] == stored[name] for name in wanted.names)
    if stored.metadata or wanted.metadata or not {stored.kind, wanted.kind} <= set("iuf"):
        return False
    return stored.itemsize < wanted.itemsize <= 8 and np.can_cast(stored, wanted)


def _copied(values: Array, dtype: np.dtype[Any], into: Array | None) -> Array:
    if into is None:
        # A compound's padding is never written.
        into = (np.zeros if dtype.names else np.empty)(values.shape, dtype)
    for name in dtype.names or [...]:
        into[name] = values[name]
    return into
