"""A section on compound tables. Its docstring is printed above its table."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.daemon import running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.timing import time_epoch
from benchmarks.workloads import SEED, Array, make_once
from h5prefetch import Dataset, Field, Loader

_TYPE = np.dtype([(f"m{n}", "f4") for n in range(30)])
_WANTED = ["m3", "m4", "m11", "m27"]
_ROWS, _BATCH, _EPOCHS = 2_000_000, 4096, 2
_STORAGE = {
    "contiguous": {},
    "gzip": {"chunks": (8192,), "compression": "gzip", "compression_opts": 1, "shuffle": True},
}


def members(options: Options) -> Iterator[Row]:
    """Four members of a table of thirty

    Samples a second over two epochs of a uniform shuffle, from an empty cache, as one float32
    array. `by hand` takes whole rows and picks in a transform, and `member` names the four in one
    field. `fields` gives each a field of its own, and stacks them. The budget is a share of the
    whole table, of which the four are 13%.
    """
    rows = max(4 * _BATCH, round(_ROWS * options.scale))
    for name, storage in _STORAGE.items():
        path = options.folder / f"table-{name}-{rows}.h5"
        make_once(path, partial(_write, rows=rows, storage=storage))
        with h5py.File(path) as file:  # This also brings it into the page cache.
            expected = _pick(file["table"][:])[0]
        for share in 0.25, 2:
            rate = partial(_rate, path, max(8 * MIB, int(share * rows * _TYPE.itemsize)), expected)
            by_hand = rate(Field("table"), _pick)
            member = rate((Field("table", member=_WANTED),), None)
            fields = rate([Field("table", member=each) for each in _WANTED], _stack)
            yield {
                "storage": name,
                "budget": f"{share:.0%}",
                "by hand": by_hand,
                "member": member,
                "fields": fields,
                "ratio": member / by_hand,
            }


def _rate(
    path: Path, budget: int, expected: Array, fields: Any, transform: Callable[..., Any] | None
) -> float:
    with running(budget) as daemon:
        start = time.perf_counter()
        data = Dataset(path, fields, socket=daemon.socket)
        with Loader(data, _BATCH, shuffle=True, seed=SEED, transform=transform) as loader:
            for _ in range(_EPOCHS):
                time_epoch(loader, len(data))
            seconds = time.perf_counter() - start
        some = np.random.default_rng(SEED).integers(len(data), size=64)
        if not np.array_equal((transform or tuple)(data[some])[0], expected[some]):
            raise SystemExit(f"{fields} misread {path}")
    return _EPOCHS * len(data) / seconds


def _pick(records: Array) -> tuple[Array]:
    return _stack([records[name] for name in _WANTED])


def _stack(columns: list[Array]) -> tuple[Array]:
    return (np.stack(columns, axis=-1),)


def _write(path: Path, rows: int, storage: dict[str, Any]) -> None:
    values = np.random.default_rng(SEED).standard_normal((rows, len(_TYPE)), np.float32).round(2)
    with h5py.File(path, "w") as file:
        file.create_dataset("table", data=values.view(_TYPE)[:, 0], **storage)
