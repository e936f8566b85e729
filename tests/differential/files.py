"""Random files, and what h5py reads from them."""

import os
import shutil
from dataclasses import dataclass
from math import prod

import h5py
import hdf5plugin
import numpy as np
import scipy.sparse
from daemons import FALLBACK

NUMBERS = ["u1", "i2", ">i2", "i4", ">u4", "i8", "f2", "f4", ">f8", "c8", "?"]
TYPES = [
    *NUMBERS * 2,
    "S5",
    [("a", "i2"), ("b", "f8")],
    *[h5py.string_dtype(), h5py.vlen_dtype("i4"), h5py.vlen_dtype("u1")] * 2,
    h5py.vlen_dtype("f2"),
]
TABLE = [("a", "i2"), ("skipped", "S3"), ("b", ">f8"), ("c", "f4")]
FILL = 3
LEVELS, GENES, KINDS = [250, 500, 850, 1000], [f"gene{n}" for n in range(9)], [*"BNTx"]
TICKS = {"days": "D", "hours": "h", "seconds": "s"}
FILTERS = [
    {},
    {"compression": "gzip", "compression_opts": 1},
    {"compression": "gzip", "compression_opts": 1, "shuffle": True, "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    {**hdf5plugin.Zstd()},
    {**hdf5plugin.LZ4()},
    {**hdf5plugin.Blosc()},
    {**hdf5plugin.Bitshuffle()},
]
SAMPLE_SHAPES = [(), (1,), (7,), (3, 8), (2, 5, 3), (1000,), (3, 40, 33), (9000,)]
MOST_BYTES = 6 << 20
MOST_CHUNKS = 1500
"""Both are for one array, through all its parts."""
CHECKED_ROWS = 4
"""In a chunk of `checked`, an array with checksums that every part has and that may be damaged."""


@dataclass
class Array:
    """A dataset that every part has."""

    name: str
    dtype: np.dtype
    sample: tuple
    axis: int

    def shape(self, rows):
        return (*self.sample[: self.axis], rows, *self.sample[self.axis :])


@dataclass
class Part:
    file: int
    group: str
    rows: int


@dataclass(eq=False)
class Contents:
    """What h5py reads from one part: arrays with their rows first, and the rows that it refuses."""

    arrays: dict
    label: int
    damaged: set


class Files:
    """Files of groups that all hold the same arrays. `contents` has an entry for each part."""

    def __init__(self, chance, folder):
        self.chance, self.folder = chance, folder
        self.names = [f"f{n}.h5" for n in range(chance.choice([1, 1, 2, 3, 12]))]
        most = chance.choice([30, 300, 1200]) // len(self.names) + 1
        self.parts = [
            Part(file, f"g{group}", chance.choice([0, 1, *chance.indices(most, 6)]))
            for file in range(len(self.names))
            for group in (1, 9, 10)[: chance.randint(1, 3)]
        ]
        chance.choice(self.parts).rows += 12
        self.rows = [(n, row) for n, part in enumerate(self.parts) for row in range(part.rows)]
        self.arrays = [self._array("a0", NUMBERS)]
        self.arrays += [self._array(f"a{n}", TYPES) for n in range(1, chance.randint(2, 4))]
        self.table = Array("table", np.dtype(TABLE), chance.choice([(), (), (4,)]), 0)
        self.packed = self._array("packed", ["i2", ">i2", "u1"])
        self.longer = Array("longer", np.dtype("i4"), (5,), chance.randint(0, 1))
        """It has two more rows than its part."""
        self.damage = chance.one_in(4)
        self.contents = (None,) * len(self.parts)
        for file in range(len(self.names)):
            self.write(file, os.replace)
        self.first_contents = self.contents

    def __str__(self):
        return f"{len(self.rows)} rows, {len(self.parts)} parts, {self.damage=}, {self.arrays}"

    def write(self, file, put):
        """New values, stored in a new way but with the same shapes. `put` is one of `REWRITES`."""
        draft, path = self.folder / "draft", self.folder / self.names[file]
        own = {n: part for n, part in enumerate(self.parts) if part.file == file}
        options = {"libver": self.chance.choice(["earliest", "latest"])}
        with h5py.File(draft, "w", userblock_size=self.chance.choice([0, 512]), **options) as out:
            for part in own.values():
                self._fill(out.create_group(part.group), part.rows)
        put(draft, path)
        with h5py.File(path, locking=False) as written:
            new = {n: self._read(written[part.group]) for n, part in own.items()}
        self.contents = tuple(new.get(n, old) for n, old in enumerate(self.contents))

    def _array(self, name, types):
        dtype = np.dtype(self.chance.choice(types))
        most = MOST_BYTES // (len(self.rows) * dtype.itemsize)
        shapes = [()] if dtype.hasobject else [s for s in SAMPLE_SHAPES if prod(s) <= most]
        sample = self.chance.choice([*shapes, shapes[-1], shapes[-1]])
        return Array(
            name, dtype, sample, self.chance.choice([0, self.chance.randint(0, len(sample))])
        )

    def _fill(self, group, rows):
        chance = self.chance
        group.attrs["label"] = chance.getrandbits(40)
        group["whole"] = _values(chance, np.dtype("i2"), (3, 8))
        for array in self.arrays:
            shape = array.shape(rows)
            storage = self._storage(array, shape) if rows else {}
            virtual = rows and chance.one_in(5)
            name = f"/sources{group.name}/{array.name}" if virtual else array.name
            dataset = group.create_dataset(name, shape, array.dtype, **storage)
            written = chance.randint(0, rows) if chance.one_in(8) else rows
            values = _values(chance, array.dtype, array.shape(written))
            if array.dtype.hasobject:
                for row, value in enumerate(values):
                    dataset[row] = value
            elif written:
                dataset[(*[slice(None)] * array.axis, slice(written))] = values
            if virtual:
                self._map(group, array, dataset)
        self._fill_special(group, rows)
        self._fill_conventions(group, rows)
        checked = group.create_dataset(
            "checked",
            data=_values(chance, np.dtype("i4"), (rows, 50)),
            chunks=(CHECKED_ROWS, 50),
            maxshape=(None, 50),
            fletcher32=True,
        )
        for row in range(0, rows if self.damage else 0, CHECKED_ROWS):
            if chance.one_in(12):
                _, stored = checked.id.read_direct_chunk((row, 0))
                checked.id.write_direct_chunk((row, 0), bytes([stored[0] ^ 1]) + stored[1:])

    def _map(self, group, array, stored):
        """A virtual dataset of all of `stored`, or of two stretches of it that may leave a gap."""
        layout, rows = h5py.VirtualLayout(stored.shape, array.dtype), stored.shape[array.axis]
        source = h5py.VirtualSource(".", stored.name, stored.shape)
        cut = self.chance.choice([0, self.chance.randint(0, rows)])
        gap = cut and not array.dtype.hasobject and self.chance.randint(0, 2)
        for a, b, shift in ((0, cut - gap, rows - cut), (cut, rows, -cut)):
            if a < b:
                before = (slice(None),) * array.axis
                layout[(*before, slice(a, b))] = source[(*before, slice(a + shift, b + shift))]
        group.create_virtual_dataset(array.name, layout)

    def _fill_special(self, group, rows):
        """What `member`, `unpack`, `span` and `offsets` read."""
        chance = self.chance
        group["edges"] = edges = np.cumsum(chance.indices(6, rows + 1))
        entries = Array("entries", np.dtype("f4"), (2,), 0)
        counts = rows, rows, rows + 2, int(edges[-1]) + 1
        for array, count in zip(
            (self.table, self.packed, self.longer, entries), counts, strict=True
        ):
            values = _values(chance, array.dtype, array.shape(count))
            if array is self.table:
                values["b"], values["c"] = -values["b"], values["c"] / 4
            storage = self._storage(array, values.shape) if count else {}
            group.create_dataset(array.name, data=values, **storage)
        scale, offset = chance.random() + 0.5, chance.random()
        group["packed"].attrs.update(scale_factor=scale, add_offset=offset, _FillValue=FILL)

    def _fill_conventions(self, group, rows):
        """Levels, genes, categories and time units, which each part has in its own way."""
        chance = self.chance

        def store(name, values):
            array = Array(name, values.dtype, values.shape[1:], 0)
            storage = self._storage(array, values.shape) if len(values) else {}
            return group.create_dataset(name, data=values, **storage)

        group["level"] = chance.sample(LEVELS, len(LEVELS))
        group["level"].make_scale("level")
        layered = store("layered", _values(chance, np.dtype("i2"), (rows, len(LEVELS), 3)))
        layered.dims[1].attach_scale(group["level"])
        since = f"{chance.choice([*TICKS])} since {chance.randint(1950, 2050)}-01-01"
        store("when", _values(chance, np.dtype("i4"), (rows,))).attrs["units"] = since
        group["obs/kind/categories"] = own = chance.sample(KINDS, chance.randint(1, len(KINDS)))
        store("obs/kind/codes", (_values(chance, np.dtype("i2"), (rows,)) % (len(own) + 1)) - 1)
        group["var/names"] = chance.sample(GENES, len(GENES))
        group["var"].attrs["_index"] = "names"
        matrix = scipy.sparse.csr_array(_values(chance, np.dtype("f4"), (rows, len(GENES))) % 3)
        for name in "data", "indices", "indptr":
            store(f"X/{name}", getattr(matrix, name))
        group["X"].attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})

    def _storage(self, array, shape):
        chance, rows = self.chance, shape[array.axis]
        if chance.one_in(4):
            return {}
        chunks = [chance.choice([size, size, chance.randint(1, size)]) for size in shape]
        chunks[array.axis] = min(rows, chance.choice([1, 3, 16, 100]))
        count = prod(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
        if count * len(self.parts) > MOST_CHUNKS:
            chunks = array.shape(chunks[array.axis])
        storage = {"chunks": tuple(chunks)}
        if chance.one_in(4):
            storage["maxshape"] = tuple(chance.choice([size, None]) for size in shape)
        if array.dtype.kind in "iuf" and chance.one_in(3):
            storage["fillvalue"] = 7
        if array.dtype.kind in "iu" and chance.one_in(6):
            return storage | chance.choice([{"scaleoffset": 0}, FALLBACK])
        return storage | chance.choice(FILTERS[:2] if array.dtype.hasobject else FILTERS)

    def _read(self, group):
        every = *self.arrays, self.table, self.packed, self.longer
        arrays = {a.name: np.moveaxis(group[a.name][()], a.axis, 0) for a in every}
        arrays |= {name: group[name][()] for name in ("edges", "entries")}
        packed, said = arrays["packed"], group["packed"].attrs
        unpacked = packed * said["scale_factor"] + said["add_offset"]
        arrays["packed"] = np.where(packed == FILL, np.nan, unpacked).astype("f4")
        arrays |= _translated(group)
        checked, damaged = group["checked"], set()
        arrays |= {"whole": group["whole"][()], "checked": np.zeros(checked.shape, checked.dtype)}
        for row in range(0, len(checked), CHECKED_ROWS):
            try:
                arrays["checked"][row : row + CHECKED_ROWS] = checked[row : row + CHECKED_ROWS]
            except OSError:
                damaged.update(range(row, row + CHECKED_ROWS))
        return Contents(arrays, group.attrs["label"], damaged)


def _translated(group):
    """With levels and genes in the order of their tables, and names in place of codes."""
    tick, _, start = group["when"].attrs["units"].split()
    stored = tuple(group[f"X/{name}"][()] for name in ("data", "indices", "indptr"))
    matrix = scipy.sparse.csr_array(stored, shape=tuple(group["X"].attrs["shape"])).toarray()
    categories = group["obs/kind/categories"].asstr()[()].tolist()
    return {
        "layered": group["layered"][()][:, group["level"][()].argsort()],
        "when": np.datetime64(start, "ns") + group["when"][()].astype(f"m8[{TICKS[tick]}]"),
        "X": matrix[:, group["var/names"][()].argsort()],
        "kind": np.array([*categories, ""])[group["obs/kind/codes"][()]],
    }


def _values(chance, dtype, shape):
    rng = chance.numpy()
    if dtype.hasobject:
        base, sizes = h5py.check_vlen_dtype(dtype), rng.integers(0, chance.choice([4, 3000]), shape)
        if base is str:
            return [rng.integers(97, 123, size, "u1").tobytes() for size in sizes]
        return [rng.integers(0, 256, size).astype(base) for size in sizes]
    return rng.integers(0, 2 if dtype.kind == "b" else chance.choice([50, 30000]), shape).astype(
        dtype
    )


def _copy_over(draft, path):
    shutil.copyfile(draft, path)
    draft.unlink()


def _remove_first(draft, path):
    path.unlink()
    _copy_over(draft, path)


REWRITES = [os.replace, _copy_over, _remove_first]
