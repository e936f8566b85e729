"""Random sets of fields over random parts, against a model that works one sample at a time."""

import h5py
import numpy as np
import pytest
from daemons import FALLBACK

from h5prefetch import Attr, Dataset, Field, Index, Loader, Mask

STORAGE = [{}, {"chunks": True, "compression": "lzf"}, FALLBACK]
SELECTS = [None, np.s_[[2, 0, 2]], np.s_[1, ::3], np.s_[..., -5:], np.s_[::-1, 7]]
WINDOWS = [None, None, [0], range(-1, 3), [2, -2, 2], [1, 4]]


class World:
    """Files of episodes. `a` has its rows along axis 0, and `b` along axis 1."""

    def __init__(self, folder, rng):
        self.rng, self.files = rng, str(folder / "f*.h5")
        self.parts = {"a": [], "b": [], "whole": []}
        self.file_of_part = []
        for number in (2, 10, 11)[: rng.integers(1, 4)]:
            with h5py.File(folder / f"f{number}.h5", "w") as file:
                file.attrs["number"] = number
                for group in (1, 9, 10)[: rng.integers(1, 4)]:
                    self._add_part(file.create_group(f"g{group}"))
                    self.file_of_part.append(number)
        self.places = [(p, r) for p, a in enumerate(self.parts["a"]) for r in range(len(a))]
        count = len(self.places)
        self.episodes = np.unique(rng.integers(0, count + 1, 3)) if rng.random() < 0.4 else None

    def _add_part(self, group):
        rows = self.pick([0, 1, 3, 9, 20, 45])
        for name, shape in ("a", (rows, 3, 2000)), ("b", (3, rows, 8)), ("whole", (3, 8)):
            values = self.rng.integers(1, 30000, shape).astype("i4")
            group.create_dataset(name, data=values, **(self.pick(STORAGE) if rows else {}))
            self.parts[name].append(np.moveaxis(values, 1, 0) if name == "b" else values)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def stretch(self, row):
        episode = 0 if self.episodes is None else (self.episodes <= row).sum()
        return self.places[row][0], episode

    def row_field(self):
        """A field, its mask, and a function from a common row to both values, or None to drop."""
        name, select, window = self.pick("ab"), self.pick(SELECTS), self.pick(WINDOWS)
        edge, dtype = self.pick(["drop", "repeat", "zero"]), self.pick([None, None, "f4", "u1"])
        count = len(self.places)
        rows = self.rng.integers(0, count, count) if count and self.rng.random() < 0.3 else None
        field = Field(
            f"g*/{name}",
            axis=int(name == "b"),
            select=select,
            window=window,
            edge=edge,
            rows=rows,
            dtype=dtype,
        )

        def read(row):
            part, position = self.places[row]
            return self.parts[name][part][position][select or ...].astype(dtype or "i4")

        def sample(common):
            row = common if rows is None else rows[common]
            if window is None:
                return read(row), None
            inside = [r for r in range(count) if self.stretch(r) == self.stretch(row)]
            real = np.array([row + offset in inside for offset in window])
            if edge == "drop" and not real.all():
                return None
            values = np.stack([read(np.clip(row + k, inside[0], inside[-1])) for k in window])
            if edge == "zero":
                values[~real] = 0
            return values, real

        return field, sample


@pytest.mark.parametrize("seed", range(16))
def test_any_mix_of_fields_equals_the_model(socket, same, tmp_path, seed):
    rng = np.random.default_rng(seed)
    world = World(tmp_path, rng)
    made = [world.row_field() for _ in range(rng.integers(1, 4))]
    fields = {
        "rows": tuple((f,) if f.window is None else (f, Mask(f)) for f, _ in made),
        "plain": Field("g*/b", axis=-2, select=(0, 0)),
        "whole": Field("g*/whole", axis=None, select=np.s_[1:]),
        "number": Attr("/", "number", rows=np.arange(len(world.places))),
        "index": Index(),
    }
    expected = []
    for row, (part, position) in enumerate(world.places):
        values = [sample(row) for _, sample in made]
        if all(each is not None for each in values):
            expected.append(
                {
                    "rows": tuple((v,) if mask is None else (v, mask) for v, mask in values),
                    "plain": world.parts["b"][part][position][0, 0],
                    "whole": world.parts["whole"][part][1:],
                    "number": np.int64(world.file_of_part[part]),
                    "index": np.int64(len(expected)),
                }
            )
    data = Dataset(world.files, fields, episodes=world.episodes, socket=socket)
    assert len(data) == len(expected)
    if expected and rng.random() < 0.3:
        chosen = rng.integers(0, len(expected), 2 * len(expected))
        data, expected = data.subset(chosen), [expected[i] for i in chosen]

    order = rng.permutation(len(data))
    with Loader(data, 2, sampler=order) as loader:
        for _ in range(2):
            for start, batch in zip(range(0, len(data), 2), loader, strict=True):
                same(batch, _stack([expected[i] for i in order[start : start + 2]]))
    same(data.__getitems__(order[:2].tolist()), [expected[i] for i in order[:2]])


def _stack(samples):
    if isinstance(samples[0], dict):
        return {key: _stack([sample[key] for sample in samples]) for key in samples[0]}
    if isinstance(samples[0], tuple):
        return tuple(map(_stack, zip(*samples, strict=True)))
    return np.stack(samples)
