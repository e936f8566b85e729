"""Refuses requests that have the right types and make no sense, before the planner sees them.

An exception in the planner stops the daemon, so one client's mistake must not get that far.
"""

from h5prefetch import dtypes, protocol
from h5prefetch.errors import UsageError
from h5prefetch.planning.window import Lane
from h5prefetch.selection import Span

_MOST_SLOT_SAMPLES = 1 << 28
_LAST_SLOT = 1 << 56


def check_open(request: protocol.Open) -> None:
    for field in request.fields:
        if any(isinstance(pick, Span) and pick.step == 0 for pick in field.view.select):
            raise UsageError("a field selects a slice whose step is zero; give a nonzero step")


def check_lanes(lanes: list[Lane]) -> None:
    for table in (lane.table for lane in lanes):
        for layout in {source.layout.dtype: source.layout for source in table.sources}.values():
            if dtypes.decode(layout.dtype).hasobject != table.dtype.hasobject:
                raise UsageError(f"{layout} cannot be cast to {table.dtype}; leave dtype out")


def check_step(step: protocol.Step) -> None:
    for plan in step.slots:
        if max(plan.samples, plan.batches) > _MOST_SLOT_SAMPLES:
            raise UsageError(
                f"a batch may have at most {_MOST_SLOT_SAMPLES:,} samples; use a smaller batch_size"
            )


def check_restart(number: int) -> None:
    if number > _LAST_SLOT:
        raise UsageError(f"slots are numbered up to {_LAST_SLOT}; open a new window")
