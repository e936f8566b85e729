"""Random fields, each with a reference that works one sample at a time on what h5py read.

A kind of field is a function of `(chance, files, stretches)` that returns a list of `Column`s.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from differential.files import GENES, LEVELS
from h5prefetch import Attr, Dataset, Field, Index, Mask

WINDOWS = [[0], range(-1, 3), [2, -2, 2], [1, 4]]


class Damaged(Exception):
    """h5py refuses a row that the sample needs."""


@dataclass
class Column:
    field: object
    value: Callable
    """From the files' contents, a row and its sample's number to that sample's value."""
    form: bool | str = False
    """How a batch holds its samples, in the words of `ragged`."""
    keeps: Callable = lambda row: True


def _select(chance, shape):
    """Perhaps a `select` for those axes, and a function that applies it to an array's last axes."""
    if not shape or chance.one_in(2):
        return None, lambda values: values
    select = []
    for size in shape:
        start = chance.randrange(size)
        cut = slice(start, chance.randint(start + 1, size), chance.choice([1, 1, 2, 3]))
        whole, backwards = slice(None), slice(None, None, -1)
        select.append(chance.choice([whole, backwards, cut, cut, start, chance.indices(size, 3)]))

    def apply(values):
        for axis, each in enumerate(select, -len(shape)):
            values = values.take(np.arange(values.shape[axis])[each], axis)
        return values

    return tuple(select), apply


def _reader(chance, files, array):
    """Options for a field of `array`, and a function that reads one row as it would."""
    select, apply = _select(chance, array.sample)
    dtype = chance.choice([None, None, "f8"]) if array.dtype.kind in "iufb" else None

    def read(contents, row):
        part, position = files.rows[row]
        values = contents[part].arrays[array.name]
        if array.dtype.hasobject:
            return values[position]
        return np.asarray(apply(values[position, ...]), dtype or array.dtype.newbyteorder("="))

    return {"path": f"g*/{array.name}", "axis": array.axis, "select": select, "dtype": dtype}, read


def _member_reader(chance, files):
    member = chance.choice(["a", "b", ["c", "a"], ["b", "c", "b"]])

    def read(contents, row):
        part, position = files.rows[row]
        records = contents[part].arrays["table"][position, ...]
        if isinstance(member, str):
            return records[member].astype(records.dtype[member].newbyteorder("="))
        return np.stack([records[name] for name in member], -1).astype("f4")

    dtype = None if isinstance(member, str) else "f4"
    return {"path": "g*/table", "member": member, "dtype": dtype}, read


def _packed_reader(chance, files):
    select, apply = _select(chance, files.packed.sample)

    def read(contents, row):
        part, position = files.rows[row]
        return np.asarray(apply(contents[part].arrays["packed"][position, ...]))

    return {"path": "g*/packed", "axis": files.packed.axis, "select": select, "unpack": True}, read


def _span_reader(chance, files):
    select, apply = _select(chance, files.longer.sample)
    span = chance.choice([np.s_[:-2], np.s_[1:-1], np.s_[2:]])

    def read(contents, row):
        part, position = files.rows[row]
        return np.asarray(apply(contents[part].arrays["longer"][span][position]))

    return {"path": "g*/longer", "axis": files.longer.axis, "select": select, "span": span}, read


def _translated_reader(chance, files):
    """By label, where parts differ in their order or their units."""
    name, options, at = chance.choice(["layered", "when", "X"]), {"unpack": True}, ...
    if name != "when":
        dimension, labels = ("var", GENES) if name == "X" else ("level", LEVELS)
        at = chance.sample(range(len(labels)), chance.randint(1, len(labels)))
        options = {"select": {dimension: [labels[n] for n in at]}}

    def read(contents, row):
        part, position = files.rows[row]
        return contents[part].arrays[name][position, ...][at]

    return {"path": f"g*/{name}", **options}, read


def _any_reader(chance, files, array):
    if chance.one_in(2):
        return _reader(chance, files, array)
    return chance.choice(READERS)(chance, files)


READERS = [_member_reader, _packed_reader, _span_reader, _translated_reader, _translated_reader]


def _numbers(chance, files):
    return chance.choice([array for array in files.arrays if array.dtype.kind in "iufcb"])


def rows(chance, files, stretches):
    array, count = chance.choice(files.arrays), len(files.rows)
    options, read = _any_reader(chance, files, array)
    own = chance.indices(count, count) if chance.one_in(5) else None
    field = Field(**options, rows=own)

    def value(contents, row, _):
        return read(contents, row if own is None else own[row])

    return [Column(field, value, array.dtype.hasobject and field.path == f"g*/{array.name}")]


def siblings(chance, files, stretches):
    """Several fields over the same chunks."""
    array = _numbers(chance, files)
    reader = chance.choice(
        [_member_reader, _packed_reader, functools.partial(_reader, array=array)]
    )
    readers = [reader(chance, files) for _ in range(chance.randint(2, 3))]
    return [
        Column(Field(**options), lambda contents, row, _, read=read: read(contents, row))
        for options, read in readers
    ]


def ranges(chance, files, stretches):
    form, (select, apply) = chance.choice([True, "concat"]), _select(chance, (2,))

    def value(contents, row, _):
        part, position = files.rows[row]
        arrays = contents[part].arrays
        return apply(arrays["entries"][slice(*arrays["edges"][position : position + 2])])

    field = Field("**/entries", offsets="**/edges", ragged=form, select=select)
    return [Column(field, value, form)]


def window(chance, files, stretches):
    options, read = _any_reader(chance, files, _numbers(chance, files))
    offsets, edge = chance.choice(WINDOWS), chance.choice(["drop", "repeat", "zero"])
    field = Field(**options, window=offsets, edge=edge, continuous=chance.one_in(3))
    if field.continuous and field.span is None:  # Those spans leave a gap after each part.
        stretches = stretches.in_series

    def real(row):
        return np.array([row + offset in stretches[row] for offset in offsets])

    def value(contents, row, _):
        first, last = stretches[row][0], stretches[row][-1]
        values = np.stack([read(contents, min(max(row + k, first), last)) for k in offsets])
        if edge == "zero":
            values[~real(row)] = 0
        return values

    return [
        Column(field, value, keeps=lambda row: edge != "drop" or real(row).all()),
        Column(Mask(field), lambda _, row, __: real(row)),
    ]


def boxes(chance, files, stretches):
    """Runs of rows of unequal lengths, from anywhere in the files."""
    array = _numbers(chance, files)
    dtype = chance.choice([array.dtype.newbyteorder("="), "c16"])
    if len(set(stretches)) > sum(part.rows > 0 for part in files.parts):
        return []  # With episodes, a box's `part` is not one of the files' parts.
    starts = chance.indices(len(files.rows), len(files.rows))
    table = np.array(
        [(*files.rows[r], min(chance.randint(1, 4), stretches[r].stop - r)) for r in starts]
    )
    form = True if array.axis else chance.choice([True, "concat"])

    def choose(samples, rng):
        part, start, length = table[samples].T
        return part, start[:, None], (start + length)[:, None]

    def value(contents, _, sample):
        part, start, length = table[sample]
        values = np.moveaxis(
            contents[part].arrays[array.name][start : start + length], 0, array.axis
        )
        return values.astype(dtype)

    field = Field(f"g*/{array.name}", axis=array.axis, boxes=choose, ragged=form, dtype=dtype)
    return [Column(field, value, form)]


def whole_parts(chance, files, stretches):
    select, apply = _select(chance, (3, 8))

    def value(contents, row, _):
        return apply(contents[files.rows[row][0]].arrays["whole"])

    return [Column(Field("g*/whole", axis=None, select=select), value)]


def attribute(chance, files, stretches):
    count = len(files.rows)
    own = [*chance.indices(count, count - 1), count - 1]
    own = own if chance.one_in(2) else list(range(count))
    if count <= len(files.parts):
        return []  # So few rows would name parts.

    def value(contents, row, _):
        return contents[files.rows[own[row]][0]].label

    return [Column(Attr("g*", "label", rows=own), value)]


def sparse_rows(chance, files, stretches):
    at = chance.sample(range(len(GENES)), chance.randint(1, len(GENES)))

    def value(contents, row, _):
        part, position = files.rows[row]
        return contents[part].arrays["X"][position, at]

    field = Field("g*/X", sparse=True, select={"var": [GENES[n] for n in at]})
    return [Column(field, value, "sparse")]


def categories(chance, files, stretches):
    def value(contents, row, _):
        part, position = files.rows[row]
        return contents[part].arrays["kind"][position, ...]

    return [Column(Field("g*/obs/kind", dtype=str), value)]


def checked(chance, files, stretches):
    def value(contents, row, _):
        part, position = files.rows[row]
        if position in contents[part].damaged:
            raise Damaged
        return contents[part].arrays["checked"][position]

    return [Column(Field("g*/checked"), value)]


KINDS = [rows, rows, rows, window, window, siblings, ranges, boxes, whole_parts, attribute]
KINDS += [sparse_rows, categories]


class Samples:
    """A random `Dataset` as `data`, and what it should give. Its first field is an `Index`."""

    def __init__(self, chance, files, address, socket):
        count = len(files.rows)
        episodes = sorted({0, *chance.indices(count, 3)}) if chance.one_in(4) else None
        stretches = Stretches(files, episodes or [])
        kinds = [checked, rows, *chance.choices(KINDS, k=chance.randint(0, 3))]
        self.columns = [Column(Index(), lambda _, __, sample: np.int64(sample))]
        self.columns += [column for kind in kinds for column in kind(chance, files, stretches)]
        self._rows = [r for r in range(count) if all(each.keeps(r) for each in self.columns)]
        self.numbers = list(range(len(self._rows)))
        """What `Index` gives for each sample."""

        self._sample = functools.lru_cache(2000)(
            lambda contents, n: [each.value(contents, self._rows[n], n) for each in self.columns]
        )
        names = address("f*.h5") if chance.one_in(2) else [address(name) for name in files.names]
        fields = [column.field for column in self.columns]
        self.data = Dataset(names, fields, episodes=episodes, socket=socket)
        if self.numbers and chance.one_in(4):
            self.numbers = chance.indices(len(self.numbers), len(self.numbers))
            self.data = self.data.subset(self.numbers)
        assert len(self.data) == len(self.numbers), (len(self.data), len(self.numbers))

    def expected(self, contents, numbers):
        """For each column, the values of those samples."""
        return list(zip(*(self._sample(contents, n) for n in numbers), strict=True))

    def compare(self, batch, expected):
        """Returns how many values were compared."""
        count = 0
        for column, got, right in zip(self.columns, batch, expected, strict=True):
            if column.form == "concat":
                values, offsets = got
                assert (offsets[0], offsets[-1]) == (0, len(values)), offsets
                got = np.split(values, offsets[1:-1])
            elif column.form == "sparse":
                got = list(got.toarray())
            else:
                assert isinstance(got, list if column.form else np.ndarray), (column.field, got)
            pairs = zip(got, right, strict=True) if column.form else [(got, np.stack(right))]
            count += sum(same(column.field, *pair) for pair in pairs)
        return count


def same(field, got, right):
    if isinstance(right, bytes):
        assert got == right, f"{field} gave {got!r:.200}, and h5py {right!r:.200}"
        return 1
    assert (got.dtype, got.shape) == (right.dtype, right.shape), (field, got, right)
    equal = np.array_equal(got, right, equal_nan=right.dtype.kind == "f")
    assert equal, f"{field} gave\n{got}\nand h5py\n{right}"
    return right.size


class Stretches(list):
    """For each row, the rows that share its part and its episode. `in_series` ignores parts."""

    def __init__(self, files, episodes):
        numbers = [sum(e <= row for e in episodes) for row in range(len(files.rows))]
        super().__init__(_runs(zip((part for part, _ in files.rows), numbers, strict=True)))
        self.in_series = _runs(numbers)


def _runs(keys):
    runs = []
    for _, members in groupby(keys):
        size = len(list(members))
        runs += [range(len(runs), len(runs) + size)] * size
    return runs
