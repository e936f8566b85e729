"""What a field's stored numbers become, so that a value means the same in every part."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from h5prefetch.conventions import labels
from h5prefetch.conventions.netcdf import same_units
from h5prefetch.dataset.casts import cast
from h5prefetch.dataset.fields import Field
from h5prefetch.dataset.sorts import Agreement, Description, Sort, Sorts
from h5prefetch.errors import UnsupportedError, UsageError
from h5prefetch.model import dtypes
from h5prefetch.model.arrays import Array, Type
from h5prefetch.model.conversion import Conversion

_AS_STORED = "unpack=False if the stored values are meant"


@dataclass(frozen=True)
class Unpacking:
    dtype: Type | None
    """What the field is to be delivered as. None leaves that to its parts."""
    unpack: bool = False
    categories: list[Any] | None = None
    tables: dict[Sort, bytes] = field(default_factory=dict)


def decide(field: Field, every: Sorts, sorts: list[Sort], agreement: Agreement) -> Unpacking:
    """`sorts` are those whose rows are read."""
    found = every.found
    if field.unpack is False:
        return Unpacking(field.dtype)
    for sort in sorts:
        _check_stand_ins(field, sort)
    # Codes have been named by their column, or by the dataset within it that holds them.
    columns = [s for s in every.all if s.meaning.codes and s.meaning.member == found.member]
    if columns:
        return _categories(field, found, [*dict.fromkeys(columns + sorts)], agreement)
    if field.categories is not None:
        raise UsageError(f"{sorts[0].name} is no categorical column; leave out categories=")
    for sort in sorts:
        _check_codes(field, sort, agreement)
        if field.unpack:
            _check_unpackable(sort)
        else:
            _check_packing(field, sort, agreement)
        _check_units(field, sort, agreement)
    return _unpacked(field, sorts, agreement) if field.unpack else Unpacking(field.dtype)


def _check_stand_ins(field: Field, sort: Sort) -> None:
    if sort.notes.stand_in:
        raise UsageError(
            f"{sort.name} holds {sort.notes.stand_in}, and not its values; save those as a plain "
            f"array, or give {_AS_STORED}"
        )
    if sort.meaning.stand_ins:
        raise UsageError(
            f"of the values of {sort.name}, {sort.meaning.stand_ins}, and stand-ins are stored "
            "for them; read that mask as another field, and give this one unpack=False"
        )
    if sort.meaning.by_column and field.offsets is not None:
        raise by_column(sort, f"; or give {_AS_STORED}, a column for each sample")


def by_column(sort: Sort, other_way: str = "") -> UsageError:
    return UsageError(
        f"{sort.name} is stored by column (CSC), so a row lies all over it; write it again by row, "
        f"as after `adata.X = adata.X.tocsr()`{other_way}"
    )


def _check_codes(field: Field, sort: Sort, agreement: Agreement) -> None:
    if (codes := sort.meaning.codes) is None:
        return
    own = codes.digest, sort.meaning.matrix and sort.meaning.matrix[1]
    name, first = agreement.first("codes", (sort.name, own))
    if first != own:
        noun = "columns" if sort.meaning.matrix else "categories"
        group = field.patterns[0].rpartition(b"/")[0].decode(errors="replace")
        raise UsageError(
            f"{name} and {sort.name} hold positions among {noun} that differ, so one number "
            f"means two things; read Field({group!r}), which matches them by name, or give "
            f"{_AS_STORED}"
        )


def _check_unpackable(sort: Sort) -> None:
    if fault := sort.packing.fault or sort.meaning.unpack_fault:
        raise UnsupportedError(
            f"{sort.name} cannot be unpacked, as {fault}; unpack=False gives the stored values"
        )


def _check_packing(field: Field, sort: Sort, agreement: Agreement) -> None:
    packing, factor = sort.packing, sort.meaning.factor
    packed = packing.changes_values or _by_channel(sort)
    if packed and field.dtype is not None and field.dtype.kind in "fc":
        raise UsageError(
            f"packed data would be cast as it is stored: {sort.name} has {_packed(sort)}. Give "
            f"{field} unpack=True for the values that those stand for, or {_AS_STORED}"
        )
    scale = (1 if packing.scale is None else packing.scale) * factor
    own = scale, packing.offset or 0, packing.kind, set(packing.missing), packing.clock
    first, theirs = agreement.first("packing", (sort, own))
    if theirs != own:
        raise UsageError(
            f"a stored number means one thing in {first.name}, which has {_packed(first)}, and "
            f"another in {sort.name}, which has {_packed(sort)}. Give {field} unpack=True to "
            f"translate them, or {_AS_STORED}"
        )


def _by_channel(sort: Sort) -> bool:
    meaning = sort.meaning
    return meaning.factor != 1 or bool(meaning.unpack_fault and not meaning.bounds_of)


def _packed(sort: Sort) -> str:
    said = [str(sort.packing), sort.notes.units and f"the units {sort.notes.units!r}"]
    said.append("a channel_conversion" * _by_channel(sort))
    return ", ".join(filter(None, said)) or "no packing"


def _check_units(field: Field, sort: Sort, agreement: Agreement) -> None:
    """Times are the only units that are translated."""
    marks: Any = dtypes.decode(sort.kind.dtype).metadata or {}
    pairs = sorted((number, str(name)) for name, number in marks.get("enum", {}).items())
    units = sort.notes.units or ", ".join(f"{number} for {name}" for number, name in pairs)
    if field.by_position or not units:
        return
    first, theirs = agreement.first("units", (sort, units))
    if not (same_units(units, theirs) or (first.packing.clock and sort.packing.clock)):
        remedy = "by_position=True if they mean the same" if field.unpack else _AS_STORED
        raise UsageError(
            f"units differ: {first.name} is in {theirs!r:.300}, and {sort.name} in {units!r:.300}. "
            f"Convert one of them, or give {field} {remedy}"
        )


def _unpacked(field: Field, sorts: list[Sort], agreement: Agreement) -> Unpacking:
    wanted, times = field.dtype, [sort for sort in sorts if sort.packing.clock]
    if times or (wanted is not None and wanted.kind == "M"):
        if other := next((sort for sort in sorts if not sort.packing.clock), None):
            raise UsageError(
                f"{other.name} has no units such as 'days since 2000-01-01', so it cannot be "
                f"unpacked to times{f', as {times[0].name} is' if times else ''}; give {_AS_STORED}"
            )
        if wanted is not None and wanted.kind != "M":
            for sort in times:
                if agreement.first("clock", sort.packing.clock) != sort.packing.clock:
                    raise UsageError(
                        f"{sort.name} counts time in other units than earlier parts, so they "
                        f"unpack to datetime64 and not to {wanted}; leave out dtype, or give "
                        f"{_AS_STORED}"
                    )
            return Unpacking(wanted, True)
        sized = wanted is not None and np.datetime_data(wanted)[0] != "generic"
        return Unpacking(wanted if sized else np.dtype("M8[ns]"), True)
    if wanted is not None:
        return Unpacking(wanted, True)
    real = [sort.packing.real_type(_stored(field, sort)) for sort in sorts]
    whole = [
        dtype.kind in "iu" and not sort.packing.scales and sort.meaning.factor == 1
        for sort, dtype in zip(sorts, real, strict=True)
    ]
    if all(whole) and not any(sort.packing.missing for sort in sorts):
        return Unpacking(np.result_type(*real), any(sort.packing.kind for sort in sorts))
    # NaN needs a float, and float32 would make neighbouring identifiers equal.
    wide = any(exact and dtype.itemsize > 2 for exact, dtype in zip(whole, real, strict=True))
    return Unpacking(np.dtype(np.float64 if wide else np.float32), True)


def _stored(field: Field, sort: Sort) -> Type:
    stored = dtypes.native(dtypes.decode(sort.kind.dtype))
    return Conversion.of(stored, field.member, False, None, sort.name).dtype


def _categories(
    field: Field, found: Description, sorts: list[Sort], agreement: Agreement
) -> Unpacking:
    own: dict[Sort, Array] = {}
    for sort in sorts:
        if (codes := sort.meaning.codes) is None or not codes.digest:
            raise UsageError(
                f"{sort.name} has no categories that can be read, as other parts of {field} have; "
                f"give {_AS_STORED}"
            )
        if codes.digest not in agreement.categories:
            agreement.categories[codes.digest] = found.labels(codes)
        own[sort] = agreement.categories[codes.digest]
    lists = [each for each in agreement.categories.values() if len(each)]
    if len({each.dtype.kind == "S" for each in lists}) > 1:
        raise UsageError(
            f"the categories of {field} are names in some parts and numbers in others, such as "
            f"{labels.listed(lists[0])}; make them alike, or give {_AS_STORED}"
        )
    union = np.unique(np.concatenate(lists)) if lists else np.empty(0, "S1")
    # Codes that the field names as a dataset stay as stored, while all parts have one list.
    if agreement.first("stored codes", not found.member) and len(lists) == 1:
        union = lists[0]
    if field.categories is not None:
        union = field.categories
    names = cast(union, np.dtype(str)) if union.dtype.kind == "S" else union
    if field.dtype is not None and field.dtype.kind == "U":
        choices = np.append(names.astype(str), "")
        choices = choices.astype(field.dtype) if field.dtype.itemsize else choices
    else:
        choices = np.append(np.arange(len(union)), -1)
        choices = choices.astype(_code_type(field, found, sorts, len(union)))
    tables = {}
    for sort, each in own.items():
        remedy = f". {sort.name} has it, so add it"
        places = labels.positions(union, each, f"categories= of {field}", remedy)
        tables[sort] = choices[np.append(places, -1)].tobytes()
    return Unpacking(choices.dtype, True, names.tolist(), tables)


def _code_type(field: Field, found: Description, sorts: list[Sort], count: int) -> Type:
    least = np.min_scalar_type(-max(1, count))
    if field.dtype is None:
        stored = (_stored(field, sort) for sort in sorts)
        return np.dtype(np.int64) if found.member else np.result_type(least, *stored)
    if field.dtype.kind not in "if" or not np.can_cast(least, field.dtype):
        raise UsageError(
            f"{field} has {count:,} categories, and -1 for none, which {field.dtype} cannot hold; "
            "leave out dtype for their codes, or give dtype=str for their names"
        )
    return field.dtype
