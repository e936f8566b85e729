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

from h5prefetch.dropin.inference import common_pattern
from h5prefetch.dropin.reads import Pick, Read, as_index, bounds
from h5prefetch.dropin.record import Record

_LEAST_SAMPLES = 8
_LEAST_CHANCE = 0.02
"""That a shuffle has yet to come to the last samples, if none of them was seen."""
_CHECK_SECONDS = 10.0
_PADDED = (
    "# Where your class read fewer rows at an edge, the Mask is false and the edge repeats.\n"
    '# If your class fills with zeros, write edge="zero".\n'
)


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
        missed = max(0.0, 1 - record.samples / len(data))
        if unseen < 0 or missed**unseen < _LEAST_CHANCE or not _agrees(data, fields, samples):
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
        self.padded: range | None = None
        """The window, if the edges of a part cut it short. `rows` is then the sample's own."""
        self.ragged = False
        for axis, picks in enumerate(zip(*(read.picks for read in reads), strict=True)):
            lengths = [read.source.shape[axis] for read in reads]
            if picks == tuple(map(range, lengths)):
                self.select.append(":")
                self.ragged |= len(set(lengths)) > 1
            elif len(set(picks)) == 1:
                self.select.append(_spelled(picks[0]))
            elif self.padded or not isinstance(self.rows, int):
                raise ValueError("a window lies along the last of the axes")
            else:
                self.axes.append(axis)
                if len({_moved(pick, bounds(pick)[0]) for pick in picks}) > 1:
                    self.padded = _cut_window(picks, lengths)
                self.rows = _row(picks[0], self.padded) if self.padded else picks[0]

    def piece(self, read: Read, index: int) -> tuple[Any, ...]:
        """The same for samples that follow one another in one part."""
        *outer, last = [read.picks[axis] for axis in self.axes] or [0]
        row = _row(last, self.padded) if self.padded else bounds(last)[0]
        return read.source, *outer, row - index

    def source(self, first: int, last: int) -> str:
        """Of the rows that are the first sample's own in any field. Windows count from `first`."""
        arguments = [repr(os.fsdecode(self.path))]
        if self.axes != [0]:
            axis = self.axes[0] if len(self.axes) == 1 else tuple(self.axes) or None
            arguments.append(f"axis={axis}")
        if set(self.select) - {":"}:
            arguments.append(f"select=np.s_[{', '.join(self.select)}]")
        if self.padded:
            arguments.append(f'window={self.padded}, edge="repeat"')
        elif not isinstance(self.rows, int):
            arguments.append(f"window={_moved(self.rows, first)}")
        if self.ragged:
            arguments.append("ragged=True")
        if self.axes and first != last:
            if self.padded:
                raise ValueError("a span would move the edges")
            row = self.rows if isinstance(self.rows, int) else first
            arguments.append(f"span=slice({row - first}, {row - last or None})")
        return ", ".join(arguments)


def _cut_window(picks: Sequence[Any], lengths: list[int]) -> range:
    """The offsets of which each pick is the part that lies within its axis."""
    inside = [pick for pick, n in zip(picks, lengths, strict=True) if pick.stop < n]
    size = max(len(pick) for pick in inside if pick.start)
    back = size - min(map(len, inside))
    window = range(-back, size - back)
    for pick, length in zip(picks, lengths, strict=True):
        row = _row(pick, window)
        if pick != range(max(0, row + window.start), min(length, row + window.stop)):
            raise ValueError("the reads differ in more than their place")
    return window


def _row(pick: Pick, window: range) -> int:
    start, stop = bounds(pick)
    return start - window.start if start else stop - window.stop


def _source(fields: list[_Field]) -> str:
    picks = [field.rows for field in fields if field.axes] or [0]
    rows = [pick for pick in picks if isinstance(pick, int)] or [min(map(bounds, picks))[0]]
    lines, masks = [], {}
    for field in fields:
        files = "" if field.files == fields[0].files else f", files={os.fsdecode(field.files)!r}"
        call = f"h5prefetch.Field({field.source(min(rows), max(rows))}{files})"
        lines.append(call)
        if field.padded:
            masks[field.padded] = f"h5prefetch.Mask({call})"
    imports = "import h5prefetch\n" + "import numpy as np\n" * any("np.s_" in n for n in lines)
    listed = "".join(f"    {line},\n" for line in (*lines, *masks.values()))
    files = repr(os.fsdecode(fields[0].files))
    return f"{imports}\ndata = h5prefetch.Dataset({files}, (\n{listed}))\n" + _PADDED * bool(masks)


def _agrees(data: Any, fields: list[_Field], samples: dict[int, list[Read]]) -> bool:
    """One sample of each run of consecutive rows stands for the run."""
    runs = {
        tuple(field.piece(read, index) for field, read in zip(fields, reads, strict=True)): index
        for index, reads in sorted(samples.items())
    }
    windows = dict.fromkeys(field.padded for field in fields if field.padded)
    deadline = time.monotonic() + _CHECK_SECONDS
    for index in sorted(runs.values(), reverse=True):
        arrays = data[index]
        masks = dict(zip(windows, arrays[len(fields) :], strict=True))
        for field, values, (source, picks) in zip(fields, arrays, samples[index], strict=False):
            with h5py.File(source.file) as file:
                plain = tuple(p if isinstance(p, int) else as_index(p, 0) for p in picks)
                wanted = np.asarray(file[source.path][plain])
            given = np.asarray(values[masks[field.padded]] if field.padded else values)
            given = given.astype(wanted.dtype, casting="equiv")
            if (given.shape, given.tobytes()) != (wanted.shape, wanted.tobytes()):
                return False
        if time.monotonic() > deadline:
            return False
    return True


def _moved(pick: Pick, origin: int) -> Pick:
    if isinstance(pick, range):
        return range(pick.start - origin, pick.stop - origin, pick.step)
    return pick - origin if isinstance(pick, int) else tuple(each - origin for each in pick)


def _spelled(pick: Pick) -> str:
    if isinstance(pick, range):
        return f"{pick.start}:{pick.stop}" + f":{pick.step}" * (pick.step > 1)
    return str(pick if isinstance(pick, int) else list(pick))
