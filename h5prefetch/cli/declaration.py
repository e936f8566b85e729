"""The `Dataset` that gives the arrays which a class was seen to read, if there is sure to be one.

It is worked out from the first samples' reads, and then run and compared with h5py.
"""

import glob
import os
import time
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from h5prefetch.dropin.lanes import common_pattern
from h5prefetch.dropin.record import Record
from h5prefetch.dropin.selections import Pick, as_index, bounds, count
from h5prefetch.dropin.sources import Read

_LEAST_SAMPLES = 8
_CHECK_SECONDS = 10.0


def declaration(record: Record) -> str:
    """Python source, or nothing."""
    traces: list[Any] = record.traces or []
    samples: dict[int, list[Read]] = dict(traces)
    if len(samples) < _LEAST_SAMPLES or len({len(reads) for _, reads in traces}) > 1:
        return ""
    if any(index is None or None in reads or reads != samples[index] for index, reads in traces):
        return ""
    try:
        fields = [_Field(reads) for reads in zip(*samples.values(), strict=True)]
        code = _source(fields)
        names: dict[str, Any] = {}
        exec(code, names)  # All that came from the user's files went through repr.
        data = names["data"]
        # A class that leaves out the last samples, as for validation, has other data than this.
        unseen = len(data) - 1 - record.highest_index
        if not (0 <= unseen * record.samples < 4 * len(data) and _agrees(data, fields, samples)):
            return ""
    except Exception:
        return ""
    return (
        f"{code}# {len(data):,} samples, numbered as in your dataset, with the arrays it read\n"
        f"loader = h5prefetch.Loader(data, batch_size={record.batch_size}, shuffle=True, "
        'output="torch")\n'
    )


class _Field:
    """The same read of every sample."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self.files = common_pattern(glob.escape(read.source.file) for read in reads)
        self.path = common_pattern(read.source.path for read in reads)
        self.axes: list[int] = []
        self.select: list[str] = []
        self.rows: Pick = 0
        """The first sample's, along the last of the axes."""
        for axis, picks in enumerate(zip(*(read.picks for read in reads), strict=True)):
            if all(read.picks[axis] == range(read.source.shape[axis]) for read in reads):
                self.select.append(":")
            elif len(set(picks)) == 1:
                self.select.append(_spelled(picks[0]))
            elif len({_pattern(pick) for pick in picks}) == 1 and isinstance(self.rows, int):
                self.axes.append(axis)
                self.rows = picks[0]
            else:
                raise ValueError("the reads differ in more than their place")

    def piece(self, read: Read, index: int) -> tuple[Any, ...]:
        """The same for samples that follow one another in one part."""
        starts = [bounds(read.picks[axis])[0] for axis in self.axes] or [0]
        return read.source, *starts[:-1], starts[-1] - index

    def source(self, first: int, end: int) -> str:
        """`first` and `end` bound the rows that the first sample takes in all fields."""
        arguments = [repr(os.fsdecode(self.path))]
        if self.axes != [0]:
            axis = self.axes[0] if len(self.axes) == 1 else tuple(self.axes) or None
            arguments.append(f"axis={axis}")
        if select := ", ".join(self.select).rstrip(":, ") and ", ".join(self.select):
            arguments.append(f"select=np.s_[{select}]")
        start, stop = bounds(self.rows)
        if isinstance(window := _pattern(self.rows), range | tuple):
            arguments.append(f"window={window}")
        if self.axes and (start, stop) != (first, end):
            arguments.append(f"span=slice({start - first}, {stop - end or None})")
        return ", ".join(arguments)


def _source(fields: list[_Field]) -> str:
    edges = [bounds(field.rows) for field in fields if field.axes] or [(0, 0)]
    first, end = min(start for start, _ in edges), max(stop for _, stop in edges)
    lines = []
    for field in fields:
        files = "" if field.files == fields[0].files else f", files={os.fsdecode(field.files)!r}"
        lines.append(f"    h5prefetch.Field({field.source(first, end)}{files}),\n")
    imports = "import h5prefetch\n" + "import numpy as np\n" * any("np.s_" in n for n in lines)
    files = repr(os.fsdecode(fields[0].files))
    return f"{imports}\ndata = h5prefetch.Dataset({files}, (\n{''.join(lines)}))\n"


def _agrees(data: Any, fields: list[_Field], samples: dict[int, list[Read]]) -> bool:
    """One sample of each run of consecutive rows stands for the run."""
    runs = {
        tuple(field.piece(read, index) for field, read in zip(fields, reads, strict=True)): index
        for index, reads in sorted(samples.items())
    }
    deadline = time.monotonic() + _CHECK_SECONDS
    for index in sorted(runs.values(), reverse=True):
        for values, (source, picks) in zip(data[index], samples[index], strict=True):
            with h5py.File(source.file) as file:
                plain = tuple(p if isinstance(p, int) else as_index(p, 0) for p in picks)
                wanted = np.asarray(file[source.path][plain])
            given = np.asarray(values).astype(wanted.dtype, casting="equiv")
            if (given.shape, given.tobytes()) != (wanted.shape, wanted.tobytes()):
                return False
        if time.monotonic() > deadline:
            return False
    return True


def _pattern(pick: Pick) -> Pick:
    """Moved to the start of its axis."""
    if isinstance(pick, range):
        return range(0, count(pick) * pick.step, pick.step)
    return 0 if isinstance(pick, int) else tuple(position - pick[0] for position in pick)


def _spelled(pick: Pick) -> str:
    if isinstance(pick, range):
        return f"{pick.start}:{pick.stop}" + f":{pick.step}" * (pick.step > 1)
    return str(pick if isinstance(pick, int) else list(pick))
