"""The planner and the real copies, with arrays for files and a model of the client.

Jobs end in an order that the test chooses, and freed memory is overwritten, so a slot or a cache
entry that is reused too early shows as a wrong value.
"""

import os

import numpy as np

from h5prefetch.daemon.disk_cache import open_table
from h5prefetch.daemon.disk_keys import digests
from h5prefetch.errors import BudgetError, DamagedError
from h5prefetch.model import dtypes
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.selection import View
from h5prefetch.model.status import Tally
from h5prefetch.planner import events
from h5prefetch.planner.demand import Demand
from h5prefetch.planner.jobs import Job
from h5prefetch.planner.planner import Planner
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Lane, Slot, Window
from h5prefetch.storage.cache_folder import CacheFolder
from h5prefetch.storage.reader import Reader
from h5prefetch.system.memory import HostSegment
from h5prefetch.transfer.runner import Runner
from h5prefetch.transfer.store import Store


class Arrays(Store, Reader):
    """A store with no files: contiguous data is read from arrays, and chunks are cut from them."""

    def __init__(self):
        super().__init__(None, self)
        self.values, self.bad, self._chunks, self.decodes = {}, {}, {}, 0

    def add(self, values, chunks, bad_rows=()):
        """Chunks that hold one of `bad_rows` fail. Returns the layout and the rows that do."""
        stamp = Stamp(b"/%d" % len(self.values), values.nbytes)
        storage = "chunked" if chunks else "contiguous"
        layout = Layout(stamp, b"x", values.shape, dtypes.encode(values.dtype), storage, chunks)
        self.values[stamp] = values
        self.bad[stamp] = {row // chunks[0] for row in bad_rows} if chunks else set()
        bands = np.arange(len(values)) // (chunks[0] if chunks else 1)
        return layout, np.isin(bands, list(self.bad[stamp]))

    def index(self, layout):
        return None

    def ask(self, source, numbers, out, tally):
        layout, block, _ = source
        if (layout.file, block) not in self._chunks:
            self._chunks[layout.file, block] = self._cut(layout.file, block)
        chunks, bad = self._chunks[layout.file, block]
        self.decodes += len(numbers)
        for each, number in zip(out, numbers, strict=True):
            each[...] = chunks[number]
        return {at: DamagedError("bad chunk") for at, number in enumerate(numbers) if number in bad}

    def _cut(self, file, block):
        """All its chunks, and the numbers of the bad ones."""
        values = self.values[file]
        values = np.pad(
            values, [(0, -n % step) for n, step in zip(values.shape, block, strict=True)]
        )
        columns = values.shape[1] // block[1]
        chunks = values.reshape(-1, block[0], columns, block[1]).swapaxes(1, 2).reshape(-1, *block)
        return chunks, {(band + 1) * columns - 1 for band in self.bad[file]}

    def read(self, file, offsets, buffers):
        data = self.values[file].reshape(-1).view(np.uint8)
        for offset, buffer in zip(offsets, buffers, strict=True):
            buffer[:] = data[offset : offset + len(buffer)]


class Client:
    """`fields` are (layout, values, which rows fail, *picks), and `batches` hold rows."""

    def __init__(self, world, fields, batches, hold=2, planned=True, step_seconds=0.0):
        self.world, self.fields, self.batches = world, fields, batches
        self.step_seconds = step_seconds
        lanes = []
        for layout, values, _, *select in fields:
            view = View((0,), tuple(select), layout.dtype)
            table = Table([layout], view, block_bytes=world.planner.machine.pass_bytes)
            lanes.append(Lane(table, 1, values[0].nbytes))
        capacity = 64 * world.planner.budget.asked // 4096 * 4096
        self.window = Window(
            *(lanes, HostSegment.private(capacity), capacity),
            batch_samples=max(1, len(batches[0])),
            hold=hold,
            planned=planned,
        )
        self.wanted = self.sent = self.ahead = self.failures = 0
        self.ready, self.held, self.released, self.inbox = {}, {}, [], []

    @property
    def done(self):
        return self.window.closed or self.wanted == len(self.batches)

    def act(self):
        """Read the mail, ask for the wanted slot and take it if it has come."""
        for command in self.inbox:
            match command:
                case events.Announce(slot=slot) if slot.number >= self.wanted:
                    self.ready[slot.number] = slot
                case events.Announce(slot=slot):
                    self.released.append(slot.number)
                case events.Grant(ahead_bytes=ahead):
                    self.ahead = ahead
                case events.Rewind(number=number):
                    self.sent = min(self.sent, max(number, self.wanted))
        self.inbox = []
        happened = [events.Advanced(self.window, self.wanted, self.released, self.step_seconds)]
        self.released = []
        while self.sent < len(self.batches) and self._has_room():
            rows = self.batches[self.sent]
            demands = [Demand(lane.table, rows) for lane in self.window.lanes]
            happened.append(events.Planned(self.window, Slot(self.sent, demands, len(rows))))
            self.sent += 1
        if self.sent == len(self.batches):
            happened.append(events.Ended(self.window, self.sent))
        self.world.handle(*happened)
        if self.wanted in self.ready:
            self._take(self.ready.pop(self.wanted))
            return True
        return False

    def let_go(self, keep):
        while len(self.held) > keep:
            slot = self.held.pop(next(iter(self.held)))
            self.verify(slot)
            self.released.append(slot.number)

    def skip_ahead(self):
        """As `break` does."""
        self.wanted = self.sent = max(self.sent, self.wanted, self.window.expected)
        self.released += self.ready
        self.ready = {}
        self.world.handle(events.Restarted(self.window, self.wanted))

    def verify(self, slot):
        rows = self.batches[slot.number]
        if not slot.size:
            assert slot.failures[0][1].kind == "BudgetError"
            return
        for index, (_, values, bad, *_) in enumerate(self.fields):
            good = int(bad[rows].argmax()) if bad[rows].any() else len(rows)
            failed_at = (
                slot.failures[index][0] // values[0].nbytes if index in slot.failures else None
            )
            assert failed_at == (good if good < len(rows) else None)
            shape = (good, *values.shape[1:])
            found = self.window.memory.array(slot.offset + slot.starts[index], shape, values.dtype)
            assert (found == values[rows[:good]]).all()

    def _has_room(self):
        row_bytes = self.window.sample_bytes
        planned = self.batches[self.wanted : self.sent]
        return not planned or sum(max(4096, len(b) * row_bytes) for b in planned) < self.ahead

    def _take(self, slot):
        self.verify(slot)
        self.failures += bool(slot.failures)
        self.wanted += 1
        if slot.lent and len(self.held) < self.window.hold:
            self.held[slot.number] = slot
        else:
            self.released.append(slot.number)


class World:
    def __init__(self, budget, threads=2, check=True):
        machine = Machine.of(budget, threads, 4)
        self.store = Arrays()
        self.cache = HostSegment.private(64 * budget // 4096 * 4096)
        self.planner = Planner(budget, machine, self.cache.size)
        self._runner = Runner(self.store, self.cache)
        self._check, self._unchecked = check, 0
        self.jobs, self.clients = [], {}
        self.folder, self.disks = None, {}

    def add_disk(self, path, named, limit):
        self.folder = CacheFolder(str(path), named, limit)

    def damage_disk(self):
        for disk in self.disks.values():
            for segment in disk.file.entry.drafts:
                os.ftruncate(segment.descriptor, segment.size // 2)

    def _attach(self, lane):
        name, version = digests(lane.table, portable=False)
        if version in self.disks and self.disks[version].lost:
            del self.disks[version]
        size = self.planner.machine.disk_buffer(self.planner.budget.asked)
        disk = self.disks.get(version) or open_table(self.folder, lane.table, name, version, size)
        if disk:
            self.disks[version] = disk
            self.handle(events.Attached(lane.window, lane, disk))

    def open(self, client):
        self.clients[client.window] = client
        try:
            self.handle(events.Opened(client.window))
        except BudgetError:
            del self.clients[client.window]
            return False
        return True

    def handle(self, *happened):
        wanting = []
        for command in self.planner.handle(*happened):
            match command:
                case Job():
                    self.jobs.append(command)
                case events.WantDisk(lane=lane):
                    wanting.append(lane)
                case events.Allocate(window, offset, size):
                    window.memory.view(offset, size)[:] = 0xEE
                case events.Free(memory, offset, size):
                    (memory or self.cache).view(offset, size)[:] = 0xEE
                case _:
                    self.clients[command.window].inbox.append(command)
        # A check looks at every queued job, and what an event has broken seldom mends.
        self._unchecked += 1
        queued = sum(len(window.queue) for window in self.planner.budget.windows)
        if self._check and self._unchecked > 3 + queued // 2:
            self._unchecked = 0
            self.planner.check()
        for lane in wanting if self.folder else ():
            self._attach(lane)

    def keep_depth(self, depth, jobs):
        """As the engine does after each job, by how long its reads have stalled."""
        for _ in range(jobs):
            self.planner.set_depth(depth)
        self.handle()

    def finish(self, index=0, unit_seconds=0.0):
        job = self.jobs.pop(index)
        seconds = unit_seconds * len(getattr(job, "units", ()))
        self.handle(events.Finished(job, self._runner.run(job, Tally()), seconds=seconds))
