"""Warnings about fields that are allowed, but that very likely do not give what was meant."""

import os
import re
from collections.abc import Iterator

import numpy as np

from h5prefetch.dataset import alignment
from h5prefetch.dataset.alignment import RowMap
from h5prefetch.dataset.fields import Attr, Field
from h5prefetch.dataset.parts import Parts
from h5prefetch.model.arrays import Array
from h5prefetch.wire import protocol

_MOST_VARIABLES = 32
"""More datasets than this side by side are episodes or classes, whatever their names."""
_SETS_OF_SAMPLES = re.compile(rb"train|test|val(?:id|\b|_)|dev\b|^[0-9a-f-]{8,}$", re.IGNORECASE)


def packed_cast(parts: Parts, found: protocol.Described) -> Iterator[str]:
    field = parts.field
    if found.packed and not field.unpack and field.dtype is not None and field.dtype.kind in "fc":
        part, packing = found.packed
        yield (
            f"packed data is cast as it is stored: {parts.name(part)} has {packing}. Give {field} "
            "unpack=True for the values that those stand for, or filter this warning"
        )


def joined_variables(parts: Parts) -> Iterator[str]:
    """Datasets of one group and one length, whose names differ in more than a number."""
    field = parts.field
    if not field.axes or field.rows is not None or field.boxes or field.continuous:
        return
    group = os.path.dirname(parts.names[0])
    in_first_file = parts.names[: parts.file.searchsorted(parts.file[0], "right")]
    at = [n for n, name in enumerate(in_first_file) if os.path.dirname(name) == group]
    if not 1 < len(at) <= _MOST_VARIABLES or np.ptp(np.diff(parts.stored_starts)[at]):
        return
    names = [os.path.basename(parts.names[n]) for n in at]
    words = {re.sub(rb"\d+", b"", name) for name in names}
    if len(words) > 1 and not any(map(_SETS_OF_SAMPLES.search, names)):
        first, second = (os.fsdecode(name) for name in names[:2])
        paths = [_in_every_group(field.patterns[0], name) for name in names[:2]]
        yield (
            f"datasets are joined along their rows: {field} gives the samples of {first!r}, and "
            f"then those of {second!r}. To have both in each sample, give a dict of fields, as "
            f"{ {first: paths[0], second: paths[1]} }. If joining is meant, filter this warning"
        )


def _in_every_group(pattern: bytes, name: bytes) -> str:
    return os.fsdecode(os.path.join(os.path.dirname(pattern), name))


def stray_attribute(
    attr: Attr,
    lookup: protocol.Lookup,
    found: protocol.Attributes,
    row_map: RowMap,
    fields: list[Parts],
    episodes: dict[Field, Array],
) -> Iterator[str]:
    """An attribute without `rows`, beside a field whose samples take rows of other parts."""
    if len(set(found.packed)) == 1:
        return
    for parts in (each for each in fields if each.lookup.files == lookup.files):
        field, file = parts.field, np.array(found.file)
        if field.continuous and field.window is not None and field.patterns == attr.patterns:
            yield (
                f"an attribute may be that of another part: a window of {field} may cross into the "
                f"next part, while {attr} is that of the sample's own row. For a scale or an "
                "offset, give the field unpack=True; if this is meant, give the Attr rows="
            )
        starts = alignment.owner_starts(parts, episodes.get(field), lookup.files, file)
        if field.rows is None or starts is None:
            continue
        ours = row_map(np.arange(len(field.rows)))
        theirs = starts.searchsorted(field.rows, "right") - 1
        for row in np.flatnonzero(ours != theirs)[:1].tolist():
            own = os.fsdecode(found.name[ours[row]]), os.fsdecode(lookup.files[file[ours[row]]])
            yield (
                f"an attribute may be that of another part: in row {row}, {attr} is that of "
                f"{own[0]!r} of {own[1]}, while {field} reads "
                f"{parts.name(int(parts.part_of(field.rows[row])))}. Give the Attr the rows= of "
                "the field that it belongs to"
            )
