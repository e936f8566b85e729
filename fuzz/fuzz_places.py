"""`place`, `list_runs` and the casts, against NumPy's indexing of the whole dataset."""

from collections.abc import Callable
from itertools import product
from math import prod
from random import Random
from typing import Any

import numpy as np
from buffers import damage, exact, int64s

ROWS, BOXES, REPEATING_BOXES, BAND, SLAB, FROM_SLAB = range(6)
TYPES = ["b1", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
Line = list[int]


def random_cast(kernel: Any, chance: Random) -> tuple[int, np.dtype[Any], np.dtype[Any]]:
    while True:
        code = chance.randrange(1, 2 * len(TYPES) ** 2)
        swapped, stored, wanted = np.unravel_index(code, (2, len(TYPES), len(TYPES)))
        if kernel.can_cast(code):
            return code, np.dtype("<>"[swapped] + TYPES[stored]), np.dtype(TYPES[wanted])


def random_values(chance: Random, count: int, dtype: np.dtype[Any]) -> Any:
    """Any bits but NaN's, whose payloads are not promised."""
    values = np.frombuffer(bytearray(chance.randbytes(count * dtype.itemsize)), dtype)
    if dtype.kind == "b":
        return values.view("u1") > 127
    if dtype.kind == "f":
        values[np.isnan(values)] = np.inf
    return values


def cast(values: Any, dtype: np.dtype[Any]) -> Any:
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def steps(shape: Line, size: int) -> Line:
    return [size * prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Scene:
    """A chunked dataset, a selection of it, and what one destination wants."""

    def __init__(self, kernel: Any, chance: Random, mode: int, in_file: bool = False) -> None:
        self.code, self.stored = 0, np.dtype(chance.choice(["u1", "u2", "S3", "u4", "u8", "S16"]))
        self.dtype, self.mode = self.stored, mode
        if not in_file and chance.random() < 0.5:
            self.code, self.stored, self.dtype = random_cast(kernel, chance)
        shape = self.shape = [chance.randint(1, 5) for _ in range(chance.randint(1, 4))]
        self.block = [n if in_file else chance.choice([n, chance.randint(1, 6)]) for n in shape]
        self.grid = [-(-n // step) for n, step in zip(shape, self.block, strict=True)]
        boxes = mode in (BOXES, REPEATING_BOXES)
        self.axes = chance.sample(range(len(shape)), chance.randint(boxes, min(2, len(shape))))
        self.rest = [axis for axis in range(len(shape)) if axis not in self.axes]
        self.picks = [self._pick(chance, shape[axis]) for axis in self.rest]
        padded = [n * step for n, step in zip(self.grid, self.block, strict=True)]
        self.padded = random_values(chance, prod(padded), self.stored).reshape(padded)
        values = cast(self.padded[tuple(map(slice, shape))], self.dtype)
        for axis, (positions, _) in zip(self.rest, self.picks, strict=True):
            values = values.take(positions, axis)
        self.values = values
        self.chunks = [
            self.padded[tuple(slice(i * n, i * n + n) for i, n in zip(at, self.block, strict=True))]
            for at in product(*map(range, self.grid))
        ]
        self.links: list[Line] = []
        self.positions: Line = []
        self.places: Line = []
        self.right = b""
        (self._want_boxes if boxes else self._want_band)(chance)

    @staticmethod
    def _pick(chance: Random, length: int) -> tuple[Line, Line]:
        """Its positions, and those as stretches."""
        if chance.random() < 0.3:
            listed = chance.choices(range(length), k=chance.randint(1, 4))
            pairs = sorted(zip(listed, range(len(listed)), strict=True))
            return listed, [n for position, place in pairs for n in (position, 1, 1, place, 1)]
        along = range(
            chance.choice([0, chance.randrange(length)]), length, chance.choice([1, 1, 2])
        )
        if chance.random() < 0.2:
            return [*along][::-1], [along.start, len(along), along.step, len(along) - 1, -1]
        return [*along], [along.start, len(along), along.step, 0, 1]

    @property
    def form(self) -> Line:
        sizes = self.stored.itemsize, self.dtype.itemsize
        columns = self.shape, self.block, steps(self.grid, 1), steps(self.block, sizes[0])
        form, stretches = [len(self.shape), len(self.axes), *sizes, self.code], []
        for axis, (positions, own) in zip(
            self.axes + self.rest, [([], [])] * len(self.axes) + self.picks, strict=True
        ):
            first, stretches = len(stretches) // 5, stretches + own
            form += *(each[axis] for each in columns), len(positions), axis
            form += first, len(stretches) // 5
        return form + stretches

    def _link(self, number: int, stop: int, width: int = 0) -> None:
        at = number * self.chunks[0].nbytes
        self.links.append([number, at, 0, number, self.mode, 0, stop, 0, width, 0])

    def _want_boxes(self, chance: Random) -> None:
        for _ in range(count := chance.randint(1, 3)):
            starts = [chance.randint(-3, self.shape[axis] + 1) for axis in self.axes]
            stops = [start + chance.randint(1, 6) for start in starts]
            box = self.values
            for axis, wanted in zip(self.axes, map(np.arange, starts, stops), strict=True):
                box = box.take(wanted, axis, mode="clip")
                if self.mode == BOXES:
                    outside = (wanted < 0) | (wanted >= self.shape[axis])
                    np.moveaxis(box, axis, 0)[outside] = np.zeros((), box.dtype)
            self.positions += starts + stops
            self.places.append(len(self.right))
            self.right += box.tobytes()
        for number in range(len(self.chunks)):
            self._link(number, count)

    def _want_band(self, chance: Random) -> None:
        """The first: some of its rows, or all."""
        extents = [min(self.block[axis], self.shape[axis]) for axis in self.axes]
        band = self.values.transpose(self.axes + self.rest)[(*map(slice, extents), ...)]
        rows = band.reshape(prod(extents), -1)
        if self.mode == ROWS:
            self.positions = chance.choices(range(len(rows)), k=chance.choice([1, 3, 20]))
            self.places = [rows[0].nbytes * i for i in range(len(self.positions))]
            rows = rows[self.positions]
        self.right, self.rows = rows.tobytes(), rows
        for number, at in enumerate(product(*map(range, self.grid))):
            if not any(at[axis] for axis in self.axes):
                self._link(number, len(self.places), rows[0].nbytes)

    @property
    def source(self) -> bytes:
        return b"".join(chunk.tobytes() for chunk in self.chunks)

    def attempt(self, chance: Random, call: Callable[..., None]) -> str:
        """`call` gets the first five arguments of `place`."""
        links = [number for link in self.links for number in link]
        lists, size = [self.form, links, self.positions, self.places], len(self.right)
        if not (sound := chance.random() < 0.5):
            damage(chance, *lists)
            size -= chance.random() < 0.1
        out = exact(b"\x55" * size)
        try:
            call(*map(int64s, lists), out)
        except ValueError:
            assert not sound, "sound arguments were refused"
            return "refused"
        assert not sound or out.raw == self.right, "the values differ"
        return "equal" if sound else "stayed in its buffers"


def try_place(kernel: Any, chance: Random) -> str:
    scene = Scene(kernel, chance, chance.choice([ROWS, BOXES, REPEATING_BOXES, BAND, SLAB]))
    source = scene.source
    if scene.mode == SLAB:
        source = _by_way_of_slabs(kernel, scene)
    return scene.attempt(chance, lambda *arguments: kernel.place(*arguments, exact(source)))


def _by_way_of_slabs(kernel: Any, scene: Scene) -> bytes:
    """Makes the slab, and turns the scene into the way back."""
    count, width, at = len(scene.rows), scene.rows[0].nbytes, 0
    for link in scene.links:
        origin, link[7] = np.unravel_index(link[3], scene.grid), at
        taken = (
            sum(position // scene.block[axis] == origin[axis] for position in positions)
            for axis, (positions, _) in zip(scene.rest, scene.picks, strict=True)
        )
        at += int(prod(taken)) * scene.dtype.itemsize
    slab, links = exact(bytes(count * width)), [n for link in scene.links for n in link]
    kernel.place(*map(int64s, (scene.form, links, [], [])), slab, exact(scene.source))
    scene.links = [[0, link[7], 0, link[3], FROM_SLAB, 0, count, 0, 0, 0] for link in scene.links]
    scene.positions, scene.places = ([*range(0, count * width, width)] for _ in range(2))
    return slab.raw


def try_list_runs(kernel: Any, chance: Random) -> str:
    scene = Scene(kernel, chance, chance.choice([BOXES, REPEATING_BOXES]), in_file=True)
    source, room = scene.source, chance.choice([1, 3, 100])
    lines = exact(bytes(32 * room))

    def call(*arguments: Any) -> None:
        def flush(count: int) -> None:
            out, runs = arguments[-1], np.frombuffer(lines.raw, np.int64).reshape(4, room)
            for _, start, size, place in runs[:, :count].T.tolist():
                if not 0 <= start <= start + size <= len(source) or place + size > len(out):
                    raise ValueError("no reader would take it")
                out[place : place + size] = source[start : start + size]

        kernel.list_runs(*arguments, lines, flush)

    return scene.attempt(chance, call)


def try_can_cast(kernel: Any, chance: Random) -> str:
    """A long run, which takes the vector code. Small numbers try the rounding of halves."""
    assert not kernel.can_cast(chance.choice([-1, 2 * len(TYPES) ** 2, 1 << 62]))
    (code, stored, wanted), count = random_cast(kernel, chance), chance.randint(1, 2000)
    values = random_values(chance, count, stored)
    if stored.kind != "b" and chance.random() < 0.5:
        scale = 2.0 ** chance.randint(-36, 6) if stored.kind == "f" else 1
        values = cast(random_values(chance, count, np.dtype("i2")) * scale, stored)
    form = [1, 0, stored.itemsize, wanted.itemsize, code, count, count, 1, stored.itemsize]
    form += [count, 0, 0, 1, 0, count, 1, 0, 1]
    out, link = exact(bytes(count * wanted.itemsize)), [0, 0, 0, 0, BAND, 0, 0, 0, 0, 0]
    kernel.place(*map(int64s, (form, link, [], [])), out, exact(values.tobytes()))
    assert out.raw == cast(values, wanted).tobytes(), f"{stored} to {wanted} differs"
    return "equal"


CASES = [try_can_cast, try_list_runs, try_place]
