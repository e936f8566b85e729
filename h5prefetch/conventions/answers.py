"""Puts each question about a dataset to the convention that its file follows."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator

from h5prefetch.conventions import anndata, matlab, netcdf, nwb, pandas
from h5prefetch.conventions.meaning import (
    Axis,
    Condition,
    Dimension,
    Item,
    Meaning,
    Question,
    name_of,
    said,
)
from h5prefetch.errors import Error, UnsupportedError
from h5prefetch.model import dtypes, values
from h5prefetch.model.layout import Notes
from h5prefetch.model.packing import Packing

OWN = frozenset({*netcdf.OWN, *nwb.OWN, *matlab.OWN})
"""The attributes whose values `notes` and `packing` follow from."""
LINKS = frozenset({*netcdf.LINKS, *anndata.LINKS})
"""Those of which they ask only whether they are there."""

_SHORT_BYTES = 1024


def packing(item: Item) -> Packing | None:
    """None if the values mean what they say."""
    if item.dtype.kind not in "iuf":
        return None
    try:
        if nwb.is_series(item.attributes):
            found = nwb.packing(item.attributes)
        else:
            found = netcdf.packing(item.attributes, dtypes.native(item.dtype))
    except ValueError as error:
        # Only a field that unpacks has any need of them.
        return Packing(fault=f"its attributes cannot be used: {error!s:.200}")
    return None if found == Packing() else found


def notes(item: Item) -> Notes | None:
    attributes = item.attributes
    if nwb.is_series(attributes):
        return Notes(said(item, "unit"), labelled=True)
    labelled = not LINKS.isdisjoint(attributes) or netcdf.is_scale(attributes)
    units, bare = netcdf.units(attributes)[:_SHORT_BYTES], netcdf.is_bare_dimension(attributes)
    found = matlab.notes(item) or Notes(units, labelled, bare)
    return None if found == Notes() else found


def meaning(item: Item, question: Question) -> Meaning:
    if item.shape is None:
        return Meaning(member=anndata.values_member(item))
    if nwb.is_series(item.attributes):
        factor, fault = nwb.channel_factor(item)
        dimensions = _dimensions(nwb.axes(item), item.shape, question)
        compared = _conditions(nwb.conditions, item, dimensions, question)
        return Meaning(
            dimensions, factor=factor, unpack_fault=fault, conditions=compared, rate=nwb.rate(item)
        )
    if found := netcdf.axes(item):
        dimensions = _dimensions(found, item.shape, question)
        if (scale := netcdf.bounded(item)) is None:
            compared = _conditions(netcdf.conditions, item, dimensions, question)
            return Meaning(
                dimensions, is_coordinate=netcdf.is_scale(item.attributes), conditions=compared
            )
        theirs = packing(scale) or Packing()
        inherited = netcdf.units(scale.attributes), theirs.clock
        return Meaning(dimensions, bounds_of=inherited, unpack_fault=theirs.fault)
    return _of_element(item, item.shape, question)


def _of_element(item: Item, shape: tuple[int, ...], question: Question) -> Meaning:
    group = anndata.owner(item)
    element, member = group or item, name_of(item) if group else ""
    if group and (form := anndata.sparse_form(group)):
        matrix = anndata.matrix_shape(group)
        dimensions = _dimensions(anndata.axes(group), matrix, question) if matrix else ()
        columns = dimensions[1] if matrix and member == anndata.COLUMNS else None
        return Meaning(dimensions, member, matrix, form == "csc", columns)
    categories = anndata.categories(element)
    masked = anndata.masked(element) if member == anndata.UNMASKED else 0
    return Meaning(
        _dimensions(anndata.axes(element), shape, question),
        member,
        codes=categories and _dimension(categories, None, question.long),
        stand_ins=f"{masked:,} are missing, as '{element.path[1:]}/mask' says" if masked else "",
    )


def _conditions(
    find: Callable[[Item, set[int]], Iterator[Condition]],
    item: Item,
    dimensions: tuple[Dimension, ...],
    question: Question,
) -> tuple[Condition, ...]:
    rows = {
        axis
        for axis, each in enumerate(dimensions)
        if {axis, axis - len(dimensions), *each.names}.intersection(question.axes)
    }
    found: list[Condition] = []
    # What cannot be read is no evidence: a link may lead nowhere, and an object be no text.
    with contextlib.suppress(Error, TypeError, ValueError):
        found.extend(find(item, rows) if question.rest else ())
    return tuple(found)


def _dimensions(
    axes: list[Axis], shape: tuple[int, ...], question: Question
) -> tuple[Dimension, ...]:
    found = []
    for number, axis in enumerate((axes + [Axis()] * len(shape))[: len(shape)]):
        aliases = {number, number - len(shape), *axis.names}
        if aliases.isdisjoint(question.axes):
            wanted, long = question.rest, question.long
        else:
            wanted, long = question.rows and question.axes[-1] in aliases, True
        found.append(_dimension(axis if wanted else Axis(axis.names), shape[number], long))
    return tuple(found)


def _dimension(axis: Axis, length: int | None, long: bool) -> Dimension:
    if axis.coordinate is None:
        return Dimension(axis.names)
    try:
        labels, units, is_time, fault = axis.coordinate()
    except UnsupportedError as error:
        return Dimension(axis.names, fault=str(error))
    # Along a dimension that grows, the coordinate may be ahead of the variable.
    if labels.ndim != 1 or len(labels) < (length or 0):
        return Dimension(axis.names, fault=f"its coordinate has the shape {labels.shape}")
    packed = values.pack(labels[:length])
    digest = hashlib.blake2b(packed, digest_size=16).digest()
    sent = packed if long or len(packed) <= _SHORT_BYTES else b""
    return Dimension(axis.names, digest, sent, units, is_time, fault)


def group_hint(group: Item, name: str) -> str:
    """What a group stands for, and how to read it. Empty for an ordinary one."""
    return pandas.hint(group, name, None) or anndata.hint(group, name) or matlab.hint(group)


def word_hint(item: Item, name: str, word: str) -> str:
    """What a word is within a dataset or a group, where it is no dataset."""
    if item.shape is not None and word in (item.dtype.names or ()):
        return (
            f"{word!r} is a member of the compound dataset {name!r}; read it with "
            f"Field({name!r}, member={word!r})"
        )
    if item.shape is None and (hint := pandas.hint(item, name.rstrip("/"), word)):
        return hint
    if word in item.attributes:
        return f"{word!r} is an attribute of {name!r}; read it with Attr({name!r}, {word!r})"
    return ""
