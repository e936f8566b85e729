"""Where samples lie in the files: what `Dataset.parts` and `Dataset.locate` answer."""

from typing import NamedTuple

import numpy as np

from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.boxes import ChosenBoxField
from h5prefetch.dataset.parts import Parts
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array


class Part(NamedTuple):
    """One HDF5 dataset, or one episode of it."""

    file: str
    path: str
    first_sample: int
    shape: tuple[int, ...]


class Locator:
    """The parts are the first stored field's. If it has boxes, a field beside it gives the rows."""

    def __init__(self, binding: Binding) -> None:
        if not binding.stored:
            raise UsageError("this Dataset has no field that reads an HDF5 dataset")
        self._binding, self._first = binding, binding.stored[0]
        count = len(self._cut(self._first.parts)[1])
        with_rows = (
            each.parts for each in binding.stored if each.field in binding.alignment.row_maps
        )
        self._rows = next((each for each in with_rows if len(self._cut(each)[1]) == count), None)

    def parts(self) -> list[Part]:
        binding, parts = self._binding, self._first.parts
        owners, lengths = self._cut(parts)[1], np.diff(self._stored_starts(parts))
        firsts = np.zeros_like(owners)
        if (rows := self._rows) is not None:
            common = binding.alignment.row_maps[rows.field].first_common_rows(
                self._cut(rows)[0][:-1]
            )
            firsts = binding.samples.before(common)
        result = []
        for part, first, length in zip(owners.tolist(), firsts.tolist(), lengths, strict=True):
            kind = parts.kind[part]
            shape, axes = list(parts.kinds[kind].shape), parts.cuts[kind].axes
            if parts.columns is not None:
                shape = [int(length), int(parts.columns.shapes[kind, 1])]
            if len(axes) == 1 and parts.offsets is None:
                shape[axes[0]] = int(length)
            result.append(
                Part(parts.found.file_name(part), parts.found.path(part), first, tuple(shape))
            )
        return result

    def locate(self, samples: Array) -> tuple[Array, Array]:
        if (parts := self._rows) is None:
            assert isinstance(self._first, ChosenBoxField)
            return _locate_boxes(self._first, samples)
        rows = self._binding.alignment.row_maps[parts.field](self._binding.samples.rows(samples))
        part = self._cut(parts)[0].searchsorted(rows, "right") - 1
        return part, parts.spans.stored(rows) - self._stored_starts(parts)[part]

    def _cut(self, parts: Parts) -> tuple[Array, Array]:
        return parts.cut_at(self._binding.alignment.episodes.get(parts.field))

    def _stored_starts(self, parts: Parts) -> Array:
        return parts.stored_cut_at(self._binding.alignment.episodes.get(parts.field))


def _locate_boxes(field: ChosenBoxField, samples: Array) -> tuple[Array, Array]:
    """Where each box starts along its first axis. Two draws show whether that is left to chance."""
    if not len(samples):
        return samples, samples
    # A few samples could fall alike by luck, so they are asked for many times over.
    many = np.resize(samples.astype(np.int64), max(len(samples), 64))
    (part, start, _), (again, _, _) = (
        field.call(many.copy(), np.random.default_rng(seed)) for seed in (0, 1)
    )
    if not np.array_equal(part, again):
        raise UsageError(
            f"the boxes of {field.field} draw each sample's part at random, so a sample lies in "
            "none; have them work it out from the sample's number"
        )
    return part[: len(samples)], start[: len(samples), 0]
