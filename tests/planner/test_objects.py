"""Variable-length values, which lie beside a slot's bytes and not in them."""

import h5py
import numpy as np

from h5prefetch.model import dtypes
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.selection import View
from h5prefetch.planner import events
from h5prefetch.planner.demand import Demand
from h5prefetch.planner.jobs import Job
from h5prefetch.planner.planner import Planner
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Lane, Slot, Window


def test_a_dropped_slot_is_freed_before_its_memory_is_taken_again():
    code, budget = dtypes.encode(h5py.string_dtype()), 2 << 20
    stamp = Stamp(b"/text.h5", 0)
    layout = Layout(stamp, b"x", (100_000,), code, "fallback", (64,), element_bytes=100)
    table = Table([layout], View((0,), (), code))
    planner = Planner(budget, Machine.of(budget, 1, 1), 4 * budget)
    window = Window([Lane(table, 1, table.uniform_bytes)], "segment", 4 * budget, batch_samples=64)

    def plan(number):
        return Slot(number, [Demand(table, np.arange(64) + 64 * number)], 64)

    planner.handle(events.Opened(window))
    slots = [plan(number) for number in range(1000)]
    commands = planner.handle(*(events.Planned(window, slot) for slot in slots))
    written = {slot.offset for slot in window.slots.values()}
    assert any(isinstance(command, Job) for command in commands)

    commands = planner.handle(events.Restarted(window, 1), events.Planned(window, new := plan(1)))
    freed = {command.offset for command in commands if isinstance(command, events.Free)}
    assert new.number in window.slots
    assert new.offset in freed or new.offset not in written
