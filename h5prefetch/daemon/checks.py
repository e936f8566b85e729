"""Refuses requests that have the right types and make no sense, before the planner sees them.

An exception in the planner stops the daemon, so one client's mistake must not get that far.
"""

from h5prefetch.errors import UnsupportedError, UsageError
from h5prefetch.model import limits
from h5prefetch.model.layout import Layout
from h5prefetch.model.selection import Span, View
from h5prefetch.planner.geometry import conversion_of
from h5prefetch.planner.table import Table
from h5prefetch.wire import protocol

_MOST_SLOT_SAMPLES = 1 << 28
_LAST_SLOT = 1 << 56


def check_open(request: protocol.Open) -> None:
    for field in request.fields:
        if any(isinstance(pick, Span) and pick.step == 0 for pick in field.view.select):
            raise UsageError("a field selects a slice whose step is zero; give a nonzero step")


def check_rows(layouts: list[Layout], view: View) -> None:
    """Only a slice that runs backwards is spelled out in memory, position by position."""
    if not any(isinstance(pick, Span) and (pick.step or 1) < 0 for pick in view.select):
        return
    for layout in {(layout.shape, layout.dtype): layout for layout in layouts}.values():
        conversion = conversion_of(layout, view)
        picks = conversion.resolve(view.axes, view.select, layout.shape, layout).picks
        backwards = (pick for pick in picks if isinstance(pick, range) and pick.step < 0)
        if max(map(len, backwards), default=0) > limits.REVERSED_LENGTH:
            raise UnsupportedError(
                f"select reverses more than {limits.REVERSED_LENGTH:,} positions of {layout}, "
                "which is the limit; reverse it in a transform"
            )


def check_table(table: Table) -> None:
    for count, most, noun in (
        (table.chunks, limits.FIELD_CHUNKS, "chunks"),
        (table.units, limits.FIELD_UNITS, "groups of chunks that are decoded together"),
    ):
        if count > most:
            part = max(table.parts, key=lambda part: part.geometry.units)
            raise UnsupportedError(
                f"the field of {part.layout} declares {count:,} {noun}, and the limit is "
                f"{most:,}; resize it to what has been written, or store it in larger chunks"
            )
    if max(kind.columns for kind in table.geometries) > limits.ROW_CHUNKS:
        part = max(table.parts, key=lambda part: part.geometry.columns)
        raise UnsupportedError(
            f"one sample of {part.layout} spans {part.geometry.columns:,} chunks, and the "
            f"limit is {limits.ROW_CHUNKS:,}; select less of it, or choose another axis"
        )


def check_step(step: protocol.Step) -> None:
    for plan in step.slots:
        if max(plan.samples, plan.batches) > _MOST_SLOT_SAMPLES:
            raise UsageError(
                f"a batch may have at most {_MOST_SLOT_SAMPLES:,} samples; use a smaller batch_size"
            )


def check_restart(number: int) -> None:
    if number > _LAST_SLOT:
        raise UsageError(f"slots are numbered up to {_LAST_SLOT}; open a new window")
