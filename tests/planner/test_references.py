"""Variable-length values, whose size is not known until their slot has been placed."""

import h5py
import numpy as np

from h5prefetch.model import dtypes
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.selection import View
from h5prefetch.planner import events
from h5prefetch.planner.demand import Demand
from h5prefetch.planner.jobs import Follow, Job
from h5prefetch.planner.planner import Planner
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Lane, Slot, Window

BUDGET, SLOT_VALUE_BYTES = 8 << 20, 64_000


def test_values_outgrow_only_the_slots_that_are_needed_and_later_ones_get_room():
    code = dtypes.encode(h5py.string_dtype())
    layout = Layout(Stamp(b"/text.h5", 0), b"x", (9999,), code, "contiguous", element_bytes=100)
    table = Table([layout], View((0,), (), code))
    planner = Planner(BUDGET, Machine.of(BUDGET, 1, 1), 4 * BUDGET)
    window = Window([Lane(table, 1, 400)], "segment", 4 * BUDGET, batch_samples=64)
    overflowed = []

    def run(*happened):
        commands = planner.handle(*happened)
        while commands:
            planner.check()
            if isinstance(job := commands.pop(0), Follow):
                job.edges = np.linspace(0, SLOT_VALUE_BYTES, 65).astype(int)
                if job.most and job.room < SLOT_VALUE_BYTES:
                    overflowed.append(job.deadline)
            if isinstance(job, Job):
                commands += planner.handle(events.Finished(job))

    def plan(number):
        return events.Planned(window, Slot(number, [Demand(table, np.arange(64) + number)], 64))

    run(events.Opened(window))
    run(*map(plan, range(4)))
    assert (sorted(overflowed), list(window.announced)) == ([0, 1], [0, 1])
    for number in range(1, 12):
        run(events.Advanced(window, number, [number - 1]), plan(number + 3))
        assert number in window.announced
    assert sorted(overflowed) == [0, 1, 2, 3]
